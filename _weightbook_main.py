"""The `weightbook` command.

It lives outside the package because `import weightbook` loads TensorFlow, to register
the layers with Keras. Here `--help` can answer at once, and TensorFlow's logging can be
turned down before it loads, without the package touching anyone's environment.
"""

import argparse
import contextlib
import decimal
import importlib
import os
import re
import sys
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

VERSION = "0.1.0"

# `import weightbook` reads this. While it is true, a subpackage is imported only when it is used,
# so that a command that needs no TensorFlow does not wait for it to load.
DEFER_IMPORTS = False

_FORMATS = (
    "packed",
    "litert",
    "litert-dense",
    "litert-int8",
    "litert-micro",
    "litert-lm",
    "onnx",
    "onnx-dense",
    "onnx-int8",
    "onnx-genai",
    "saved-model",
    "checkpoint",
    "keras",
)
_DATA = ".npy, .npz, .csv, .txt with one on each line, or a folder of images"
# These are about the user's input or setup, and are shown as one line with no traceback.
_EXPECTED_ERRORS = ValueError, OSError, ImportError


def main(argv: Sequence[str] | None = None) -> int:
    global DEFER_IMPORTS
    arguments = vars(_parser().parse_args(argv))
    command, verbose = arguments.pop("command"), arguments.pop("verbose")
    os.environ["KERAS_BACKEND"] = "tensorflow"
    try:
        if command == "launch":  # It is outside the package too, and passes on its workers' logs.
            return importlib.import_module("_weightbook_launch").run(verbose=verbose, **arguments)
        with contextlib.nullcontext() if verbose else _without_log_noise():
            DEFER_IMPORTS = True
            module = importlib.import_module(f"weightbook.cli._{command}")
            with warnings.catch_warnings(record=not verbose) as caught:
                module.run(**arguments)
        for warning in caught or []:
            if warning.category is UserWarning and _is_ours(warning.filename):
                _print_error(f"warning: {warning.message}")
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        # Otherwise Python would fail again when it flushes stdout at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except _EXPECTED_ERRORS as error:
        if verbose:
            raise
        _print_error(f"weightbook {command}: {error}")
        return 1
    except KeyboardInterrupt:
        return 130  # As a shell reports SIGINT.
    return 0


def _is_ours(filename: str) -> bool:
    """Whether a warning comes from weightbook. Those of other libraries count as log noise."""
    return Path(sys.modules["weightbook"].__path__[0]) in Path(filename).parents


def _print_error(message: str) -> None:
    # A message may quote a file, which must not be able to drive the terminal.
    print("".join(c if c.isprintable() else " " for c in message), file=sys.stderr)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="weightbook", description="Makes Keras models smaller by weight clustering."
    )
    parser.add_argument("--version", action="version", version=f"weightbook {VERSION}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="command")

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        sentence = f"{summary[0].upper()}{summary[1:]}."
        added = commands.add_parser(name, help=summary, description=sentence)
        added.add_argument("--verbose", action="store_true", help="show logs and tracebacks")
        return added

    demo = command("demo", "train, cluster, fine-tune and save a small image classifier")
    demo.add_argument(
        "--data",
        type=Path,
        metavar="DIR",
        help="a folder with Fashion-MNIST's four IDX files (default: a sample in the package)",
    )
    demo.add_argument(
        "-o",
        "--output",
        type=Path,
        metavar="DIR",
        help="a new or empty folder for the models (default: weightbook-demo, numbered if taken)",
    )

    compress = command("compress", "cluster a model without training, and write it")
    _add_input(compress)
    _add_preset_options(compress)
    _add_goal(compress)
    compress.add_argument(
        "--runtime",
        choices=["litert", "onnx", "micro"],
        help="use the codebooks that this runtime's own kernels take, so that it runs fast there",
    )
    compress.add_argument(
        "--fixed-width",
        action="store_true",
        help="with --target-size, do not entropy-code, so that a later export is as small",
    )
    compress.add_argument("--per-channel", action="store_true", help="a codebook for each channel")
    compress.add_argument(
        "--flops",
        type=float,
        metavar="SHARE",
        help="first remove filters, neurons and heads, down to this share of the multiplications",
    )
    compress.add_argument(
        "--sparsity", type=_sparsity, help="also prune, to a share such as 0.5 or a pattern as 2:4"
    )
    compress.add_argument(
        "--preserve-sparsity", action="store_true", help="keep the zeros, however few they are"
    )
    compress.add_argument(
        "--min-size", type=int, default=0, metavar="N", help="skip weights with fewer values"
    )
    compress.add_argument(
        "--skip",
        action="append",
        default=[],
        metavar="PATTERN",
        help="leave alone the weights whose keys match; may be repeated",
    )
    compress.add_argument(
        "--no-tuning", action="store_true", help="skip the last step, which is often the longest"
    )
    _add_kind_of_outputs(compress)
    compress.add_argument("--save-plan", metavar="FILE", help="write each weight's bits as JSON")
    compress.add_argument("--html", metavar="FILE", help="also write a page with charts")
    _add_output(compress, f"typical inputs, whose outputs are to stay close: {_DATA}")

    export = command("export", "write a clustered, stripped or packed model in another format")
    _add_input(export)
    _add_output(export, f"LiteRT and ONNX: typical inputs of the file: {_DATA}")

    compare = command("compare", "run an exported file beside its model, and measure it")
    _add_input(compare)
    _add_preset_options(compare)
    compare.add_argument("file", help="any file or folder that `compress` or `export` wrote")
    compare.add_argument("--data", metavar="FILE", help=f"inputs: {_DATA} (default: made up)")
    _add_pixel_range(compare)
    compare.add_argument(
        "--labels",
        metavar="FILE",
        help="their labels, as .npy, .npz or .csv (default: a folder's subfolders)",
    )
    compare.add_argument(
        "--classes", metavar="FILE", help="the classes' names in the model's order, one on a line"
    )
    _add_kind_of_outputs(compare)

    generate = command("generate", "continue a text with a generator that `compress` wrote")
    generate.add_argument("file", help="a .litertlm file, or a folder for onnxruntime-genai")
    generate.add_argument("prompt", help="the text to continue")
    generate.add_argument("--chat", action="store_true", help="answer it, by the chat template")
    generate.add_argument(
        "--max-tokens", type=_positive_integer, default=256, metavar="N", help="(default: 256)"
    )
    generate.add_argument(
        "--temperature", type=float, default=0.0, help="(default: 0, the likeliest token each time)"
    )
    generate.add_argument("--threads", type=_positive_integer, metavar="N")

    inspect = command("inspect", "list a model's weights with their bits, bytes and error")
    _add_input(
        inspect, "; a .tflite or .onnx file; or a checkpoint or SavedModel with dynamic tables"
    )
    inspect.add_argument("--json", dest="as_json", action="store_true", help="print JSON")
    inspect.add_argument("--html", metavar="FILE", help="also write a page with charts")
    inspect.add_argument("--force", action="store_true", help="replace an existing page")

    kernels = command("kernels", "say whether the kernels run in Triton or in XLA, and why")
    kernels.add_argument("--check", action="store_true", help="compare each with NumPy")
    kernels.add_argument("--benchmark", action="store_true", help="time each beside a copy")
    kernels.add_argument(
        "--search", action="store_true", help="in the benchmark, also try other tile sizes on a GPU"
    )
    kernels.add_argument(
        "--size",
        type=_positive_integer,
        metavar="N",
        help="weights in the benchmark (default: 2^26 on a GPU, 2^22 on a CPU)",
    )

    launch = command("launch", "run a script as several workers on this machine")
    launch.add_argument("-n", "--workers", type=_positive_integer, required=True, help="how many")
    launch.add_argument(
        "--timeout",
        type=_positive_integer,
        metavar="SECONDS",
        help="how long a worker waits for the others (default: 600)",
    )
    launch.add_argument("script", help="a Python file")
    launch.add_argument("arguments", nargs=argparse.REMAINDER, help="the script's arguments")

    reshard = command("reshard", "copy a checkpoint, with another number of shards in its tables")
    reshard.add_argument("checkpoint", help="its prefix, or a folder for the latest in it")
    reshard.add_argument("-n", "--shards", type=_positive_integer, required=True, help="how many")
    reshard.add_argument(
        "-o", "--output", dest="path", required=True, metavar="DIR", help="a new or empty folder"
    )
    reshard.add_argument(
        "--table",
        dest="tables",
        action="append",
        default=[],
        metavar="NAME",
        help="change only this table; may be repeated",
    )
    return parser


def _sparsity(text: str) -> float | tuple[int, int]:
    if found := re.fullmatch(r"(\d+):(\d+)", text):
        return int(found[1]), int(found[2])
    if not re.fullmatch(r"0?\.\d+", text):
        raise argparse.ArgumentTypeError(f"give a share such as 0.5, or 2:4; got {text!r}")
    return float(text)


def _positive_integer(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def _size(text: str) -> int:
    found = re.fullmatch(r"(\d+\.?\d*|\.\d+) ?(?:([kmg])(i?))?b?", text.strip().lower())
    if found:
        power = " kmg".index(found[2] or " ")
        if size := int(decimal.Decimal(found[1]) * (1024 if found[3] else 1000) ** power):
            return size
    raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 40MB, 1.5MiB or 250000")


def _share(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < (share := float(text.removesuffix("%")) / (100 if "%" in text else 1)) < 1:
            return share
    raise argparse.ArgumentTypeError(f"{text!r} is not a share such as 0.02 or 2%")


def _add_goal(parser: argparse.ArgumentParser) -> None:
    goal = parser.add_mutually_exclusive_group()
    goal.add_argument(
        "--bits",
        type=int,
        choices=range(1, 17),
        metavar="N",
        help="bits for each weight, from 1 to 8 (default: 4)",
    )
    goal.add_argument(
        "--target-size", type=_size, metavar="SIZE", help="the most for the file, as 40MB"
    )
    goal.add_argument(
        "--max-error", type=_share, metavar="SHARE", help="the most that outputs may change, as 2%%"
    )
    goal.add_argument("--plan", metavar="FILE", help="follow a file from --save-plan")


def _add_kind_of_outputs(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--outputs",
        choices=["auto", "values", "logits", "probabilities"],
        default="auto",
        help="what the model's outputs are",
    )


def _add_input(parser: argparse.ArgumentParser, more: str = "") -> None:
    parser.add_argument(
        "model",
        help="a .keras, .h5 or packed .safetensors file, a Keras 2 SavedModel, or a keras-hub "
        f"preset{more}",
    )
    parser.add_argument(
        "--import",
        dest="imports",
        action="append",
        default=[],
        metavar="MODULE",
        help="a module or .py file that defines the model's custom layers; may be repeated",
    )


def _add_preset_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--task", metavar="CLASS", help="for a preset, its class in keras_hub.models, as MaskedLM"
    )
    parser.add_argument(
        "--sequence-length",
        type=_positive_integer,
        metavar="N",
        help="the tokens that the model's preprocessor pads or cuts each text to",
    )


def _add_pixel_range(parser: Any) -> None:
    parser.add_argument(
        "--pixel-range",
        type=float,
        nargs=2,
        metavar=("BLACK", "WHITE"),
        help="for a folder of images, the values that the model takes, unless it shows them",
    )


def _add_output(parser: argparse.ArgumentParser, calibration: str) -> None:
    group = parser.add_argument_group("output")
    group.add_argument("-o", "--output", dest="path", required=True, help="where to write")
    group.add_argument(
        "--format",
        choices=_FORMATS,
        metavar="FORMAT",
        help=f"{', '.join(_FORMATS)} (default: from the name)",
    )
    group.add_argument(
        "--activations",
        choices=["dynamic", "int8", "int16", "float"],
        help="LiteRT and ONNX: how they are computed (default: int8 for the formats of that name, "
        "for Micro and for a quantized model; otherwise dynamic)",
    )
    group.add_argument("--force", action="store_true", help="replace an existing output")
    group.add_argument(
        "--codebook-dtype", choices=["float32", "float16", "int8"], help="packed: centroids' type"
    )
    group.add_argument("--entropy-coding", action="store_true", help="packed: code the indices")
    group.add_argument("--calibration", metavar="FILE", help=calibration)
    _add_pixel_range(group)
    group.add_argument(
        "--max-length",
        type=_positive_integer,
        metavar="N",
        help="generator: the most tokens of a prompt and its continuation (default: 1024)",
    )
    group.add_argument(
        "--preset",
        help="generator: the hf:// address or folder with its chat template (default: the model's)",
    )
    group.add_argument("--c-array", metavar="FILE", help="LiteRT: also write the file as C source")
    group.add_argument(
        "--no-check", dest="check", action="store_false", help="do not run the file that is written"
    )


@contextlib.contextmanager
def _without_log_noise() -> Iterator[None]:
    """Hides what libraries write to stderr, and shows it only after an unforeseen error.

    No setting silences TensorFlow's first messages, so this redirects the file descriptor.
    """
    sys.stderr.flush()
    terminal = os.dup(2)
    with tempfile.TemporaryFile() as log:
        os.dup2(log.fileno(), 2)
        try:
            yield
        except _EXPECTED_ERRORS:
            raise
        except Exception:
            log.seek(0)
            os.write(terminal, log.read())
            raise
        finally:
            sys.stderr.flush()
            os.dup2(terminal, 2)
            os.close(terminal)


if __name__ == "__main__":
    sys.modules["_weightbook_main"] = sys.modules[__name__]  # Where DEFER_IMPORTS is looked for.
    sys.exit(main())
