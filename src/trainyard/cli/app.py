"""The command-line application object, and the output handling that all commands share."""

import io
import os
import sys
from collections.abc import Iterable
from typing import Annotated

from cyclopts import App, Parameter

from trainyard import __version__
from trainyard.steps.registry import STEPS
from trainyard.storage.documents import BaseResult

app = App(
    name="trainyard",
    help="Train, evaluate, attack and export an image classifier. A location is a path, or an s3:// or minio:// URI.",
    version=__version__,
    default_parameter=Parameter(negative_iterable=(), show_default=lambda value: str(value) if value else None),
)

JsonFlag = Annotated[bool, Parameter(negative=(), help="Print the result as JSON, and nothing else, on stdout.")]


def configure_stdout(encoding: str | None = None) -> None:
    """Escape the characters that stdout cannot encode, as stderr does.

    Pass `encoding="utf-8"` before printing the content of a file, which escapes would corrupt.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding=encoding, errors="backslashreplace")


def print_result(step_name: str, result: BaseResult, output_uri: str, as_json: bool) -> None:
    """Print `result` on stdout, as JSON or as the step's human-readable summary."""
    step_class = STEPS[step_name]
    if as_json:
        lines = [result.model_dump_json(indent=1, ensure_ascii=True)]
    else:
        lines = step_class.format_result(result, output_uri)
    if step_class.prints_file_content:
        configure_stdout(encoding="utf-8")
    print_lines(lines)


def print_lines(lines: Iterable[str]) -> None:
    try:
        print(*lines, sep="\n", flush=True)
    except BrokenPipeError:
        # The reader has exited, as `| head` does. Redirect stdout, or Python's flush at exit would fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
