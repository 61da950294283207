"""A folder of images as a command's data."""

import os
import pathlib

import keras
import numpy as np
import tensorflow as tf
from keras import layers
from PIL import Image, ImageCms

from tests import helpers
from tests.cli.support import CommandTestCase
from weightbook.cli import _inputs


class ImagesTest(CommandTestCase):
    def setUp(self):
        super().setUp()
        self.pixels = np.random.default_rng(0).integers(256, size=(8, 6, 3), dtype="uint8")
        self.model = helpers.sequential((8, 6, 3), layers.Rescaling(1 / 255), layers.Conv2D(40, 3))
        pathlib.Path("images/cats").mkdir(parents=True)

    def read(self, *others):
        return _inputs.read("images", self.model, *others)[0][0]

    @helpers.quick
    def test_an_image_saved_in_any_way_gives_the_same_pixels(self):
        image, exif = Image.fromarray(self.pixels), Image.Exif()
        exif[0x0112] = 6  # The camera was held on its side.
        image.save("images/a.png")
        image.save("images/cats/B.BMP")
        image.convert("RGBA").save("images/c.png")
        image.transpose(Image.Transpose.ROTATE_90).save("images/d.png", exif=exif)
        image.convert("CMYK").save("images/e.tif")
        image.quantize(256).save("images/f.gif")
        image.save("images/g.tga")
        image.save("images/download", "PNG")
        for name in "notes.txt", "._a.png":
            pathlib.Path("images", name).write_text("BMW is not an image.")
        self.assertAllEqual(self.read(), [self.pixels] * 8)
        self.assertAllClose(self.read([-1, 1])[0], self.pixels / 127.5 - 1)

    @helpers.quick
    def test_more_bits_do_not_turn_it_white(self):
        grey = self.pixels[..., 0]
        for suffix in "png", "tif":
            Image.fromarray(grey.astype("uint16") * 257).save(f"images/a.{suffix}")
        Image.fromarray(np.float32(grey / 255)).save("images/b.tif")
        self.assertAllEqual(self.read(), [np.dstack([grey] * 3)] * 3)

    @helpers.quick
    def test_what_is_clear_is_white(self):
        ink = self.pixels[..., 0] < 100
        drawing = Image.new("RGBA", (6, 8))
        drawing.putalpha(Image.fromarray(ink))
        drawing.save("images/a.png")
        drawing.convert("LA").save("images/b.png")
        palette = Image.fromarray(ink.astype("uint8"))
        palette.putpalette([0] * 6)
        palette.save("images/c.png", transparency=0)
        self.assertAllEqual(self.read(), [np.dstack([255 * ~ink] * 3)] * 3)

    @helpers.quick
    def test_a_colour_profile_is_followed(self):
        profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
        # In this profile, the first channel is blue and the last is red.
        swapped = profile.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ")
        Image.fromarray(self.pixels[..., ::-1]).save(
            "images/a.png", icc_profile=swapped.replace(b"?XYZ", b"bXYZ")
        )
        Image.fromarray(self.pixels).save("images/b.png", icc_profile=b"damaged")
        self.assertAllClose(self.read(), [self.pixels] * 2, atol=1)

    @helpers.quick
    def test_links_are_followed_but_not_in_circles(self):
        os.mkdir("elsewhere")
        for folder in "images/cats", "elsewhere":
            Image.fromarray(self.pixels).save(f"{folder}/a.png")
        os.symlink("../elsewhere", "images/dogs")
        os.symlink("..", "images/cats/up")
        self.assertLen(self.read(), 2)
        os.symlink("../unmounted", "images/birds")
        with self.assertRaisesRegex(ValueError, "birds is a link to nothing"):
            self.read()

    @helpers.quick
    def test_what_could_go_wrong_is_named(self):
        with self.assertRaisesRegex(ValueError, "has no image"):
            self.read()
        Image.fromarray(self.pixels[..., 0]).resize((50, 20)).save("images/grey.jpg")
        self.assertEqual(self.read().shape, (1, 8, 6, 3))
        start = pathlib.Path("images/grey.jpg").read_bytes()[:99]
        for name, content in ("cut.jpg", start), ("phone.HEIC", b"\0\0\0\x18ftypheic"):
            (path := pathlib.Path("images", name)).write_bytes(content)
            with self.assertRaisesRegex(ValueError, f"Cannot read images/{name}"):
                self.read()
            path.unlink()

    @helpers.quick
    def test_the_range_of_pixels_is_shown_by_the_model_or_asked_for(self):
        Image.fromarray(self.pixels).save("images/a.png")
        for stack in [
            [layers.RandomFlip(), layers.Resizing(4, 4), layers.Rescaling(1 / 127.5, -1)],
            [keras.Sequential([layers.Flatten(), layers.Lambda(lambda x: x / 255)])],
            [layers.Normalization(mean=[124, 116, 104], variance=[58**2] * 3)],
        ]:
            self.model = helpers.sequential((8, 6, 3), *stack)
            self.assertAllEqual(self.read()[0], self.pixels)
        self.model = helpers.sequential((8, 6, 3), layers.Flatten(), dtype="uint8")
        self.assertAllEqual(self.read()[0], self.pixels)
        for stack in [
            [layers.Dense(2)],
            [layers.Dense(2), layers.Rescaling(1 / 255)],
            [layers.Rescaling(2, -1)],
            [layers.Rescaling(255), layers.Rescaling(1 / 255)],
            [layers.Normalization(mean=0.45, variance=0.05, axis=None)],
        ]:
            self.model = helpers.sequential((8, 6, 3), *stack)
            with self.assertRaisesRegex(ValueError, "--pixel-range 0 1"):
                self.read()
            self.assertAllClose(self.read([0, 1])[0], self.pixels / 255)

    def test_compress_takes_a_folder(self):
        self.model.save("model.keras")
        for i in range(3):
            Image.fromarray(np.roll(self.pixels, i)).save(f"images/{i}.png")
        printed = self.run_command("compress model.keras --bits 4 --calibration images -o m.tflite")
        self.assertIn("m.tflite beside model.keras, on images", printed)


if __name__ == "__main__":
    tf.test.main()
