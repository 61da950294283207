"""Language models as generators, beside llama.cpp: their loss, their speed and the command's cost.

It needs the extras `litert-lm` and `onnx-genai`, and for llama.cpp the package `gguf`. Results are
kept in the work folder, so a run that was stopped goes on. Only the speeds are measured each time.
"""

import functools
import os
import pathlib

import _common
import _language_models as language
import _llama_cpp
import _processes
import _timing
from _common import size

# The preset, the megabytes that our files may take, and llama.cpp's recipes.
MODELS = {
    "smollm2": (language.SMOL, (78, 92), ("Q4_0", "--pure IQ4_NL", "IQ4_NL", "Q4_K_M")),
    "distilgpt2": (language.GPT2, (48, 60), ("Q4_0", "--pure IQ4_XS", "--pure Q4_K_S", "Q4_K_M")),
}
FORMATS = {"litert-lm": ".litertlm", "onnx-genai": ""}
LLAMA_1B = {
    "vocabulary_size": 128256,
    "num_layers": 16,
    "num_query_heads": 32,
    "num_key_value_heads": 8,
    "hidden_dim": 2048,
    "intermediate_dim": 8192,
    "tie_word_embeddings": True,
}


def command(*arguments):
    """Runs `weightbook compress`, and gives its seconds and its peak of memory, with children."""
    import _weightbook_main

    watch = _timing.Stopwatch()
    with _common.family_memory() as peak:
        if _weightbook_main.main(["compress", "--force", *arguments]):
            raise RuntimeError("The command failed.")
    return {"seconds": watch.seconds(), "memory": peak()}


def scores(preset, path, text):
    import weightbook as wb
    from weightbook.cli import _models

    found = wb.compare(_models.load(preset, []), path, text)
    return {
        "bytes": found.compressed_bytes,
        "divergence": found.divergence,
        "perplexity": found.metrics["perplexity"],
    }


def speeds(path):
    from weightbook import _isolated

    with _isolated.Child(_isolated.Generator.of(path), path) as generator:
        return generator.call("speeds")


def save_made_up(folder):
    """A preset of Llama-3.2-1B's shape, with random weights and SmolLM2's tokenizer."""
    from keras_hub import models

    backbone = models.Llama3Backbone(**LLAMA_1B)
    smol = models.Llama3Tokenizer.from_preset(language.SMOL)
    special = "begin_of_text", "end_of_text", "start_header_id", "end_header_id", "eot_id"
    ids = {f"<|{name}|>": i for i, name in enumerate(special, smol.vocabulary_size())}
    tokenizer = models.Llama3Tokenizer(smol.vocabulary | ids, smol.merges)
    preprocessor = models.Llama3CausalLMPreprocessor(tokenizer)
    models.Llama3CausalLM(backbone=backbone, preprocessor=preprocessor).save_to_preset(folder)
    for path in pathlib.Path(folder).glob("*.json"):  # keras-hub leaves this out of a config.
        tied = '"tie_word_embeddings": true, "num_query_heads"'
        path.write_text(path.read_text("utf-8").replace('"num_query_heads"', tied), "utf-8")


def ours(preset, wikitext, path, *flags):
    options = *flags, "--calibration", os.path.join(wikitext, "valid.txt"), "-o", str(path)
    cost = path.with_name(f"{path.name}.json")
    return _processes.once(cost, _processes.in_process, command, preset, *options)


def cost_cells(cost):
    return f"{cost['seconds'] / 60:.1f} min", f"{cost['memory'] / 1000:.1f} GB"


def print_model(name, preset, wikitext, folder, options):
    _, sizes, recipes = MODELS[name]
    folder.mkdir(exist_ok=True)
    rows, timed = {}, {}
    if options.llama_cpp:
        anchor = _llama_cpp.Anchor(options.llama_cpp, preset, wikitext, folder)
        for recipe in recipes:
            kept = anchor.path(recipe).with_suffix(".json")
            rows[f"llama.cpp, `{recipe}`"] = _processes.once(kept, anchor.measure, recipe)
            timed[f"llama.cpp, `{recipe}`"] = functools.partial(anchor.speeds, recipe)
    for kind in options.formats:
        for megabytes in options.sizes or sizes:
            path, title = folder / f"{megabytes:g}MB{FORMATS[kind]}", f"{kind}, {megabytes:g} MB"
            cost = ours(preset, wikitext, path, "--format", kind, f"--target-size={megabytes}MB")
            test = preset, str(path), os.path.join(wikitext, "test.txt")
            kept = path.with_name(f"{path.name}.scores.json")
            rows[title] = cost | _processes.once(kept, _processes.in_process, scores, *test)
            timed[title] = functools.partial(_processes.in_process, speeds, str(path))

    results = _timing.take_turns(timed, options.rounds)
    first = list(zip(*next(iter(results.values())), strict=True))
    columns = "size", "KL", "perplexity over float", "prefill", "decode", "time", "memory"
    _common.print_header(name, *columns)
    for title, row in rows.items():
        before, after = row["perplexity"]
        quality = f"{row['bytes'] / 1e6:.1f} MB", f"{row['divergence']:.4f}"
        rates = [
            f"{_timing.median(own):.0f}, x {_timing.ratio(own, reference)}"
            for own, reference in zip(zip(*results[title], strict=True), first, strict=True)
        ]
        cost = cost_cells(row) if "seconds" in row else ("", "")
        _common.print_row(title, *quality, f"{after / before - 1:.1%}", *rates, *cost)


def print_made_up(wikitext, folder, formats):
    if not (preset := folder / "llama-1b").exists():
        _processes.in_process(save_made_up, str(preset))
    _common.print_header("Llama-3.2-1B's shape", "time", "memory")
    for kind in formats:
        cost = ours(str(preset), wikitext, folder / f"1b{FORMATS[kind]}", "--format", kind)
        _common.print_row(kind, *cost_cells(cost))


def main():
    parser = _common.parser(__doc__)
    _common.add_folder(parser, "wikitext", language.WIKITEXT_HELP)
    _common.add_folder(parser, "work", "the folder for the files and the results")
    parser.add_argument("--llama-cpp", metavar="FOLDER", help="the one that has llama-bench")
    models, formats = size([*MODELS], tiny=["distilgpt2"]), size([*FORMATS], tiny=["litert-lm"])
    parser.add_argument("--models", nargs="+", choices=[*MODELS, "llama-1b"], default=models)
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=formats)
    parser.add_argument("--sizes", nargs="+", type=float, default=size(None, tiny=[0.2]))
    parser.add_argument("--rounds", type=int, default=size(5, tiny=1), help="of the speeds")
    options = parser.parse_args()
    _common.print_machine()
    with _common.work_folder(options.work) as work:
        wikitext, tiny_preset = options.wikitext or str(work), None
        if _common.is_tiny():
            _processes.in_process(language.save_tiny_gpt2, tiny_preset := str(work / "preset"))
            for name in "valid", "test":
                pathlib.Path(work, f"{name}.txt").write_text(language.text(None, name))
        for name in options.models:
            if name in MODELS:
                print_model(name, tiny_preset or MODELS[name][0], wikitext, work / name, options)
            else:
                print_made_up(wikitext, work, options.formats)


if __name__ == "__main__":
    main()
