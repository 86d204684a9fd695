"""Writes log messages and progress to stderr: a progress bar on a terminal, and periodic log lines elsewhere."""

import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

log = logging.getLogger("trainyard")

LOG_PREFIX = "[trainyard] "
ERROR_PREFIX = "error: "
_PROGRESS_LOG_INTERVAL_SECONDS = 5

#: Receives the completed fraction, from 0 to 1, and a short status text.
ProgressCallback = Callable[[float, str], None]

_label_prefix = ContextVar("label_prefix", default="")


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # `sys.stderr` is read on each call, because an active progress bar replaces it to print lines above the bar.
        sys.stderr.write(f"{LOG_PREFIX}{format_log_record(record)}\n")


def configure_logging() -> None:
    """Send trainyard's log records of level INFO and above to stderr, and to no other handler."""
    log.handlers = [_StderrHandler()]
    log.setLevel(logging.INFO)
    log.propagate = False


def format_log_record(record: logging.LogRecord) -> str:
    """Return the message of `record`, preceded by its level (for WARNING and above) and by the current label."""
    level_prefix = "" if record.levelno < logging.WARNING else f"{record.levelname.lower()}: "
    return level_prefix + _label_prefix.get() + record.getMessage()


@contextmanager
def use_log_label(label: str) -> Iterator[None]:
    """Prefix this thread's log lines with `label`, to distinguish them from those of concurrent tasks."""
    token = _label_prefix.set(f"{label}: ")
    try:
        yield
    finally:
        _label_prefix.reset(token)


@contextmanager
def track_progress(title: str) -> Iterator[ProgressCallback]:
    """Yield a callback that displays the progress of the task named `title`."""
    # Only one progress bar can be active at a time, so only the main thread gets one.
    if not sys.stderr.isatty() or threading.current_thread() is not threading.main_thread():
        yield _create_progress_logger(title)
        return
    from rich.console import Console
    from rich.progress import Progress, TextColumn

    with Progress(
        *Progress.get_default_columns(),
        TextColumn("{task.fields[status]}", markup=False),
        console=Console(stderr=True),
        transient=True,
        refresh_per_second=4,
        redirect_stdout=False,
    ) as progress_bar:
        task_id = progress_bar.add_task(_label_prefix.get() + title, total=1, status="")
        yield lambda fraction, status: progress_bar.update(task_id, completed=fraction, status=status)


def _create_progress_logger(title: str) -> ProgressCallback:
    next_log_time = time.monotonic() + _PROGRESS_LOG_INTERVAL_SECONDS

    def log_progress(fraction: float, status: str) -> None:
        nonlocal next_log_time
        if time.monotonic() >= next_log_time:
            next_log_time = time.monotonic() + _PROGRESS_LOG_INTERVAL_SECONDS
            log.info("%s %3.0f%%  %s", title, 100 * fraction, status)

    return log_progress
