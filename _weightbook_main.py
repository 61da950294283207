"""The `weightbook` command.

It lives outside the package because `import weightbook` loads TensorFlow, to register
the layers with Keras. Here `--help` can answer at once, and TensorFlow's logging can be
turned down before it loads, without the package touching anyone's environment.
"""

import argparse
import contextlib
import importlib
import os
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

VERSION = "0.1.0"


def main(argv: Sequence[str] | None = None) -> int:
    arguments = vars(_parser().parse_args(argv))
    command, verbose = arguments.pop("command"), arguments.pop("verbose")
    os.environ["KERAS_BACKEND"] = "tensorflow"
    try:
        with contextlib.nullcontext() if verbose else _without_log_noise():
            importlib.import_module(f"weightbook.cli._{command}").run(**arguments)
    except (ValueError, OSError) as error:
        if verbose:
            raise
        print(f"weightbook {command}: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="weightbook", description="Makes Keras models smaller by weight clustering."
    )
    parser.add_argument("--version", action="version", version=f"weightbook {VERSION}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="command")

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=summary, description=f"{summary.capitalize()}.")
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
    return parser


@contextlib.contextmanager
def _without_log_noise() -> Iterator[None]:
    """Holds back what libraries write to stderr, and shows it only after an unforeseen error.

    No setting silences TensorFlow's first messages, so this moves the file descriptor.
    """
    sys.stderr.flush()
    terminal = os.dup(2)
    with tempfile.TemporaryFile() as log:
        os.dup2(log.fileno(), 2)
        try:
            yield
        except (ValueError, OSError):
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
    sys.exit(main())
