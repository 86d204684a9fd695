"""Reports a task's progress and result to its log, to Argo, to `trainyard run` and to `trainyard submit --wait`."""

import atexit
import json
import logging
import os
import secrets
import shlex
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pydantic import ConfigDict, Field

from trainyard.errors import TrainyardError
from trainyard.runtime.process import mark_standalone_process, write_termination_message
from trainyard.runtime.progress import configure_logging, format_log_record
from trainyard.schemas.settings.parsing import flatten_settings, redact_credentials
from trainyard.storage.documents import FrozenModel
from trainyard.storage.redaction import redact_settings
from trainyard.storage.uri import redact_uri

log = logging.getLogger(__name__)

#: The environment variable with the path from which `trainyard run` reads the `TaskResult`.
TASK_RESULT_VARIABLE = "TRAINYARD_OUTCOME"
#: The prefix of the log lines that summarize a step's result. `trainyard submit` can read only a task's log.
RESULT_PREFIX = "result: "
RERUN_COMMAND_PREFIX = "to repeat this step from a shell: "

# Kubernetes limits the total size of an object's annotations to 256 KiB.
_MAX_TAIL_LINES = 20
_MAX_LINE_LENGTH = 500
# KFP writes each annotation change to its database, so the interval grows with the task's running time.
_MIN_FLUSH_INTERVAL_SECONDS = 2
_MAX_FLUSH_INTERVAL_SECONDS = 30


class TaskResult(FrozenModel):
    step: str = ""
    #: The URI of the step's output, on success.
    output: str = ""
    #: The human-readable summary of the step's result, on success.
    summary: list[str] = Field(default_factory=list)
    error: str = ""
    #: The shell command that reruns the step, on failure.
    command: str = ""


def write_task_result(result: TaskResult) -> None:
    """Write `result` for `trainyard run`. Does nothing under any other runner."""
    if path := os.environ.get(TASK_RESULT_VARIABLE):
        Path(path).write_text(result.model_dump_json(), encoding="utf-8")


@contextmanager
def report_task_errors(step_name: str, settings: Mapping[str, Any]) -> Iterator[None]:
    """On any exception, report it with a rerun command and exit the process.

    The command is built from the content of `settings` at the time of the exception.
    """
    mark_standalone_process()
    configure_logging()
    try:
        yield
    except Exception as error:
        message = str(error) if isinstance(error, TrainyardError) else traceback.format_exc().rstrip()
        command = format_rerun_command(step_name, settings)
        log.error("%s", message)
        log.info("%s%s", RERUN_COMMAND_PREFIX, command)
        write_termination_message(error, f"{message}\n{RERUN_COMMAND_PREFIX}{command}")
        write_task_result(TaskResult(step=step_name, error=message, command=command))
        sys.exit(error.exit_code if isinstance(error, TrainyardError) else 1)


def format_rerun_command(step_name: str, settings: Mapping[str, Any]) -> str:
    """Return the shell command that runs the step with `settings`. Credentials in URLs are redacted."""
    flags = []
    for name, setting in settings.items():
        value = setting if name == "overrides" else redact_settings(setting)
        if isinstance(value, Mapping):
            texts = [f"{key}={_format_flag_value(item)}" for key, item in flatten_settings(value).items()]
        elif name == "overrides":
            texts = [redact_credentials(value)]
        else:
            items = value if isinstance(value, list) else [value]
            texts = [_format_flag_value(item) for item in items if item is not None]
        flags += [f"--{name.replace('_', '-')}={text}" for text in texts]
    return shlex.join(["trainyard", step_name, *flags])


def _format_flag_value(value: object) -> str:
    return redact_uri(value) if isinstance(value, str) else json.dumps(value)


class LogTail(FrozenModel):
    """The most recent log lines of a task, as stored in an annotation of the run's Argo Workflow."""

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    #: A random ID of the logging process. Argo may restart a deleted pod under the same name.
    stream_id: str = Field(default="", alias="origin")
    #: The index of `lines[0]` in the complete log.
    start_index: int = Field(default=0, alias="first")
    lines: list[str] = Field(default_factory=list)


def get_log_annotation_key(pod_name: str) -> str:
    return f"trainyard/log-{pod_name.rpartition('-')[2]}"


class LogForwardingHandler(logging.Handler):
    """Passes the JSON of a `LogTail` to `send`, periodically from a background thread and once more at exit.

    The API server of a single-user KFP deployment can read a pod's log only after Argo has archived the finished pod.
    """

    def __init__(self, send: Callable[[str], None]) -> None:
        super().__init__()
        self._send = send
        self._send_lock = threading.Lock()
        self._tail = self._sent_tail = LogTail(stream_id=secrets.token_hex(4))
        threading.Thread(target=self._send_periodically, daemon=True).start()
        atexit.register(self._send_if_changed)

    def emit(self, record: logging.LogRecord) -> None:
        lines = [*self._tail.lines, format_log_record(record).partition("\n")[0][:_MAX_LINE_LENGTH]]
        dropped_count = max(len(lines) - _MAX_TAIL_LINES, 0)
        start_index = self._tail.start_index + dropped_count
        self._tail = self._tail.model_copy(update={"start_index": start_index, "lines": lines[dropped_count:]})

    def _send_periodically(self) -> None:
        start_time = time.monotonic()
        while True:
            interval_seconds = (time.monotonic() - start_time) / 60
            time.sleep(min(max(interval_seconds, _MIN_FLUSH_INTERVAL_SECONDS), _MAX_FLUSH_INTERVAL_SECONDS))
            self._send_if_changed()

    def _send_if_changed(self) -> None:
        with self._send_lock:
            if (tail := self._tail) is not self._sent_tail:
                self._send(tail.model_dump_json())
                self._sent_tail = tail
