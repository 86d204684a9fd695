"""Entry point of the `trainyard` command."""

import logging
import os
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

import pydantic
from cyclopts import CycloptsError

from trainyard.cli import commands, step_commands  # noqa: F401 - importing these modules registers the commands
from trainyard.cli.app import app, configure_stdout
from trainyard.errors import InputError, TrainyardError
from trainyard.runtime.process import mark_standalone_process, write_termination_message
from trainyard.runtime.progress import configure_logging
from trainyard.schemas.settings.base import format_validation_error

log = logging.getLogger(__name__)


def invoke_command(arguments: Sequence[str]) -> Any:
    """Run one command in this process and return its result. Raises an `InputError` for invalid `arguments`."""
    configure_logging()
    try:
        return app(list(arguments), exit_on_error=False, print_error=False, result_action="return_value")
    except CycloptsError as error:
        cause = error.__cause__
        message = format_validation_error(cause) if isinstance(cause, pydantic.ValidationError) else str(error)
        raise InputError(message) from None


def _restart_in_utf8_mode() -> None:
    """Re-execute the interpreter in UTF-8 mode if the locale is ASCII.

    In such a locale, Python decodes non-ASCII arguments to surrogates, which are invalid in results and object keys.
    """
    if sys.getfilesystemencoding() == "ascii" and os.environ.get("PYTHONUTF8") != "1":
        os.execve(sys.executable, sys.orig_argv, {"PYTHONIOENCODING": "ascii", **os.environ, "PYTHONUTF8": "1"})


def main() -> NoReturn:
    """Run the command in `sys.argv`, and exit with 0 on success, 2 for invalid input, or 1 for any other failure."""
    _restart_in_utf8_mode()
    mark_standalone_process()
    configure_stdout()
    try:
        invoke_command(sys.argv[1:])
    except TrainyardError as error:
        log.error("%s", error)
        write_termination_message(error, str(error))
        sys.exit(error.exit_code)
    sys.exit(0)
