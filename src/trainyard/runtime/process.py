"""Process lifecycle: garbage collector tuning, SIGTERM handling, and the Kubernetes termination message."""

import atexit
import gc
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from trainyard.errors import TrainyardError, TransientError

#: The time that the leader has to finish and save its training step. Kubernetes sends SIGKILL 30 s after SIGTERM.
SHUTDOWN_GRACE_SECONDS = 20

#: Starts the termination message of a failure that is not retryable.
PERMANENT_FAILURE_PREFIX = "trainyard gave up: "
#: Argo's `retryStrategy`. It tests the termination message, because KFP's launcher maps every failure to exit code 1.
ARGO_RETRY_STRATEGY = {
    "retryPolicy": "Always",
    "expression": f'!(lastRetry.message contains "{PERMANENT_FAILURE_PREFIX}")',
}
TERMINATION_LOG_PATH = Path("/dev/termination-log")
_MAX_TERMINATION_MESSAGE_BYTES = 2800  # the kubelet divides 12 KiB among a pod's containers

_is_standalone_process = False


def mark_standalone_process() -> None:
    """Declare that this process is a trainyard command or component, which may change process-wide settings.

    When trainyard is a library in a user's program, the garbage collector is not modified.
    """
    global _is_standalone_process
    _is_standalone_process = True
    atexit.register(_suppress_leak_report)


def is_standalone_process() -> bool:
    return _is_standalone_process


@contextmanager
def suspend_gc_for_imports() -> Iterator[None]:
    """In a standalone process, disable garbage collection in the block, and freeze all objects afterward.

    Importing PyTorch creates many long-lived objects, which every full collection would otherwise scan, including the
    collection at exit.
    """
    if not _is_standalone_process:
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def _suppress_leak_report() -> None:
    """Discard stderr during interpreter shutdown if Triton is loaded.

    Triton's bindings report every frozen object as a leak, in 30 lines after the command's last message. Unfreezing
    the objects instead would add a full garbage collection to each exit.
    """
    if "triton" in sys.modules:
        sys.stderr.flush()
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)


@contextmanager
def defer_sigterm() -> Iterator[threading.Event]:
    """Yield an event that SIGTERM sets, so that training can save its current step before it stops."""
    stop_requested = threading.Event()
    with _handle_sigterm(stop_requested.set):
        yield stop_requested


def raise_on_sigterm() -> AbstractContextManager[None]:
    """Return a context in which SIGTERM raises `TransientError`, so that `finally` blocks run."""

    def raise_error() -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a second signal must not interrupt the cleanup
        raise TransientError("stopped by SIGTERM")

    return _handle_sigterm(raise_error)


def terminate_descendants() -> None:
    """Send SIGTERM to every process that this one has started, directly or not."""
    import psutil

    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            process.terminate()


@contextmanager
def forward_sigterm_to_descendants() -> Iterator[threading.Event]:
    """Yield an event that SIGTERM sets. That signal also terminates this process's descendants."""
    stop_requested = threading.Event()

    def forward_signal() -> None:
        stop_requested.set()
        terminate_descendants()

    with _handle_sigterm(forward_signal):
        yield stop_requested


@contextmanager
def _handle_sigterm(handler: Callable[[], None]) -> Iterator[None]:
    """Install `handler` for the block. Only the main thread receives signals, so other threads install nothing."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous_handler = signal.signal(signal.SIGTERM, lambda *_: handler())
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous_handler)


def write_termination_message(error: Exception, text: str) -> None:
    """Write `text` as the pod's termination message, which Argo displays. Do nothing outside Kubernetes.

    If `error` is not retryable, the message starts with `PERMANENT_FAILURE_PREFIX`, which prevents a retry.
    """
    if "KUBERNETES_SERVICE_HOST" not in os.environ or not TERMINATION_LOG_PATH.is_file():
        return
    if isinstance(error, TrainyardError) and not error.retryable:
        text = PERMANENT_FAILURE_PREFIX + text
    truncated_text = text.encode()[:_MAX_TERMINATION_MESSAGE_BYTES].decode(errors="ignore")
    with suppress(OSError):
        TERMINATION_LOG_PATH.write_text(truncated_text, encoding="utf-8")
