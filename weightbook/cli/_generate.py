"""`weightbook generate`. It needs only the generator's runtime, and no TensorFlow."""

from weightbook import _isolated
from weightbook._base import arguments, files, terminal


def run(
    file: str, prompt: str, chat: bool, max_tokens: int, temperature: float, threads: int | None
) -> None:
    if temperature:
        arguments.positive("--temperature", temperature)
    if not files.exists(file):
        raise FileNotFoundError(f"{file} does not exist.")
    if not (runner := _isolated.Generator.of(file)):
        raise ValueError(
            f"{file} is no generator. Write one with `weightbook compress -o NAME.litertlm`, or "
            "with --format onnx-genai."
        )
    runner.check_installed()
    try:
        pieces = runner(file, threads).stream(prompt, chat, max_tokens, temperature)
        print("" if chat else _harmless(prompt), end="", flush=True)
        for piece in pieces:
            print(_harmless(piece), end="", flush=True)
    except (ValueError, OSError):
        raise
    except Exception as error:  # Each runtime has its own classes of error.
        raise ValueError(f"{runner.NAME} cannot run {file}: {error}") from error
    print()


def _harmless(text: str) -> str:
    """A model's text must not be able to drive the terminal."""
    is_control = (c < " " or "\x7f" <= c <= "\x9f" for c in text)
    return "".join(
        terminal.printable(c) if control and c not in "\n\t" else c
        for c, control in zip(text, is_control, strict=True)
    )
