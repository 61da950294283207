"""Takes real models through the README's command, and runs each file beside the peers' files.

It needs the extra `hub`, onnx-ir, scikit-image and scikit-learn. litert-quantizer needs an
environment of its own, whose Python is given with --peer. The files, their errors and the waits are
kept in the work folder. Time and memory are measured anew in each run.
"""

import functools
import itertools
import subprocess
import sys

import _common
import _language_models as language
import _peers
import _processes
import _shipped_models as models
import _timing
import numpy as np
from _common import size

ROUNDS = 5
# Within a round the files take this many short turns, so that a slow moment falls on all of them.
TURNS, TURN_SECONDS = 12, 0.03
# Rows for the language model are judged on this many sequences, unless --full names them.
SEQUENCES = 8
SUFFIXES = {"litert": "tflite", "onnx": "onnx"}
# A peer's 4-bit file competes only if it takes at most this share of its int8 file's size.
SMALLER = 0.95


def prepare(folder, name, data):
    """Writes the model, its inputs and outputs, and the stock converter's files."""
    subject = models.SUBJECTS[name]
    model, calibration, test = models.load(name, data)
    model.save(f"{folder}/model.keras")
    np.savez(f"{folder}/calibration.npz", **calibration)
    np.savez(f"{folder}/test.npz", **test)
    if subject.quality != "perplexity":
        np.save(f"{folder}/expected.npy", model.predict(models.as_input(model, test), verbose=0))
    # Fixed sizes give a converter's best graph. Only the language model's length must stay open.
    shapes = {key: [1, *x.shape[1:]] for key, x in test.items()}
    shapes = dict.fromkeys(test, (1, None)) if subject.quality == "perplexity" else shapes
    inputs = {key: (shapes[key], x.dtype) for key, x in test.items()}
    _peers.convert(lambda x: model(models.as_input(model, x)), inputs, folder)


def compress(folder, name, runtime):
    """Runs the command. Gives its seconds, those of the processor, and its longest silence."""
    command = [*_processes.WEIGHTBOOK, "compress", folder / "model.keras"]
    command += ["--runtime", runtime, "--calibration", folder / "calibration.npz", "--force"]
    command += ["-o", folder / f"weightbook.{SUFFIXES[runtime]}"]
    if goal := models.SUBJECTS[name].target_bytes:
        command += ["--target-size", str(goal)]
    watch = _timing.Stopwatch()
    with (
        open(folder / f"{runtime}.log", "w") as log,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True) as process,
    ):
        for line in process.stdout:
            watch.lap()
            print(f"{watch.seconds():6.1f} {line}", end="", file=log, flush=True)
    if process.returncode:
        end = (folder / f"{runtime}.log").read_text()[-3000:]
        sys.exit(f"The command failed. This is the end of {log.name}:\n{end}")
    watch.lap()
    return watch.seconds(), watch.processor_seconds(), max(watch.laps)


def quantize(folder, runtime, recipe):
    _peers.quantize(folder, runtime, recipe, f"{folder}/{recipe}.{SUFFIXES[runtime]}")


def load(path):
    """Returns a function from inputs to the output, on one thread, and the memory before it."""

    def named(x, names):  # Each converter has its own name for a lone input.
        return dict(zip(names, x.values(), strict=True)) if len(x) == 1 else x

    if path.endswith(".onnx"):
        import onnxruntime

        before, options = _common.memory_mb("VmRSS"), onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        session = onnxruntime.InferenceSession(path, options)
        names = [each.name for each in session.get_inputs()]
        return lambda x: session.run(None, named(x, names))[0], before
    from ai_edge_litert.interpreter import Interpreter

    before = _common.memory_mb("VmRSS")
    serve = Interpreter(path, num_threads=1).get_signature_runner()
    names = list(serve.get_input_details())
    return lambda x: next(iter(serve(**named(x, names)).values())), before


def one_input(folder):
    x = {name: each[:1].copy() for name, each in np.load(f"{folder}/test.npz").items()}
    if "segment_ids" not in x and "token_ids" in x:
        x = {name: each[:, : models.SHORT_INPUT].copy() for name, each in x.items()}
    return x


def milliseconds(folder, files):
    """Each file's median time for one input."""
    x = one_input(folder)

    def turn(run):
        run(x)  # The other files have pushed this one out of the caches.
        watch, times = _timing.Stopwatch(), []
        while not times or watch.seconds() < TURN_SECONDS:
            times.append(_timing.seconds(run, x))
        return 1000 * _timing.median(times)

    contenders = {file: functools.partial(turn, load(f"{folder}/{file}")[0]) for file in files}
    turns = _timing.take_turns(contenders, size(TURNS, tiny=2))
    return {file: _timing.median(own) for file, own in turns.items()}


def megabytes(folder, file):
    """The memory that loading the file and running it add."""
    x = one_input(folder)
    _common.release_free_memory()
    _common.reset_peak_memory()
    run, before = load(f"{folder}/{file}")
    for _ in range(5):
        run(x)
    return _common.memory_mb() - before


def quality(folder, name, file, count):
    kind, test = models.SUBJECTS[name].quality, dict(np.load(f"{folder}/test.npz"))
    expected = None if kind == "perplexity" else np.load(f"{folder}/expected.npy")
    run, scores = load(f"{folder}/{file}")[0], []
    for i in range(len(next(iter(test.values()))))[:count]:
        x = {key: each[i : i + 1] for key, each in test.items()}
        scores.append(models.score(kind, run(x), x, None if expected is None else expected[i]))
    return float(np.exp(np.mean(scores)) if kind == "perplexity" else np.mean(scores))


def main():
    parser = _common.parser(__doc__)
    _common.add_folder(parser, "work", "a folder for the files")
    is_full = not _common.is_tiny()
    parser.add_argument("--peer", required=is_full, help="a Python that has litert-quantizer")
    parser.add_argument("--wikitext", help=language.WIKITEXT_HELP)
    parser.add_argument("--mlperf-tiny", help="the folder of its models and their samples")
    names, runtimes = size((models.SUBJECTS, SUFFIXES), tiny=(["resnet18"], ["litert"]))
    parser.add_argument("--models", nargs="*", choices=models.SUBJECTS, default=names)
    parser.add_argument("--runtimes", nargs="*", choices=SUFFIXES, default=runtimes)
    parser.add_argument("--full", action="store_true", help="also judge on all of test.txt")
    arguments = parser.parse_args()
    for name in arguments.models if is_full else ():
        if (option := models.SUBJECTS[name].data) and not getattr(arguments, option):
            parser.error(f"{name} needs --{option.replace('_', '-')}")
    _common.print_machine()
    print("Each cell has a file's size, its error, its time over the float file's, and its memory.")
    peers = "dynamic int8", "static int8", "most accurate int4"
    _common.print_header(
        "model", "runtime", "float", "weightbook", *(f"peer, {each}" for each in peers), "wait"
    )
    with _common.work_folder(arguments.work) as work:
        for name, runtime in itertools.product(arguments.models, arguments.runtimes):
            Row(name, runtime, work, arguments).print()


class Row:
    """One model in one runtime."""

    def __init__(self, name, runtime, work, arguments):
        self.name, self.runtime, self.arguments = name, runtime, arguments
        self.subject, self.folder = models.SUBJECTS[name], work / name
        self.folder.mkdir(exist_ok=True)

    def once(self, label, function, *given, **options):
        """Runs a step, unless the work folder has its result already."""
        return _processes.once(self.folder / f"{label}.json", function, *given, **options)

    def apart(self, function, *given, **options):
        return _processes.in_process(function, str(self.folder), *given, **options)

    def file(self, kind):
        return f"{kind}.{SUFFIXES[self.runtime]}"

    def size(self, file):
        return (self.folder / file).stat().st_size

    def error(self, file, count=SEQUENCES):
        count = count if self.subject.quality == "perplexity" else None
        return self.once(f"{file}-{count}", self.apart, quality, self.name, file, count)

    def peer(self, recipe):
        """Its file, or None if the peer cannot make one that runs."""
        if not self.arguments.peer:  # Only a tiny run may be without.
            return None
        python = self.arguments.peer if self.runtime == "litert" else sys.executable

        def make():
            try:
                self.apart(quantize, self.runtime, recipe, python=python)
                self.error(self.file(recipe))
            except SystemExit as failure:
                return str(failure)

        return None if self.once(self.file(recipe), make) else self.file(recipe)

    def files(self):
        data = self.subject.data and getattr(self.arguments, self.subject.data)
        self.once("prepare", self.apart, prepare, self.name, data)
        if self.runtime == "onnx":
            self.once("convert", self.apart, _peers.convert_to_onnx)
        dynamic, static, *narrow = map(self.peer, _peers.RECIPES[self.runtime])
        narrow = [f for f in narrow if f and self.size(f) < SMALLER * self.size(dynamic or f)]
        best = (max if self.subject.quality == "cosine" else min)(
            narrow, key=self.error, default=None
        )
        return [self.file("float"), self.file("weightbook"), dynamic, static, best]

    def print(self):
        files = self.files()
        waits = self.once(files[1], compress, self.folder, self.name, self.runtime)
        made = list(filter(None, files))
        times = _timing.repeat(lambda: self.apart(milliseconds, made), size(ROUNDS, tiny=2))
        cells = {None: "none"}
        for file, own in times.items():
            is_float = file == files[0]
            error = f"{self.subject.quality} " * is_float + f"{self.error(file):.4g}"
            speed = (
                f"{_timing.median(own):.3g} ms" if is_float else _timing.ratio(own, times[files[0]])
            )
            memory = self.apart(megabytes, file)
            cells[file] = f"{self.size(file) / 1e6:.3g} MB, {error}, {speed}, {memory:.0f} MB"
        if files[-1]:
            cells[files[-1]] += f" ({files[-1].partition('.')[0]})"
        if self.arguments.full and self.subject.quality == "perplexity":
            cells[files[1]] += f" ({self.error(files[1], None):.2f} on all the text)"
        wait = "{:.0f} s, {:.0f} s of processor, silent for {:.0f} s".format(*waits)
        _common.print_row(self.name, self.runtime, *map(cells.get, files), wait)


if __name__ == "__main__":
    main()
