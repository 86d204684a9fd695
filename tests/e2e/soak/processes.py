"""Runs a trainyard command in a forked process, and signals it at a chosen file system mutation or HTTP request."""

import itertools
import multiprocessing
import os
import resource
import sys
import traceback

from trainyard.cli import invoke_command
from trainyard.errors import TrainyardError

CRASH_EXIT_CODE = 70  # the command raised something other than a TrainyardError
_MUTATION_EVENTS = {"os.link", "os.rename", "os.remove", "os.rmdir", "http.client.send"}
_fork_context = multiprocessing.get_context("fork")


class ForkedCommand(_fork_context.Process):
    """A trainyard command that starts immediately, in a fork that inherits this process's imports.

    `signal_at` is a signal number and the 1-based index of the mutation before which the process receives the signal.
    A nonzero `max_file_size` sets `RLIMIT_FSIZE`, in bytes.
    """

    def __init__(self, arguments, signal_at=(0, 0), max_file_size=0, **environment):
        super().__init__()
        self._arguments, self._signal_at = arguments, signal_at
        self._max_file_size, self._environment = max_file_size, environment
        self.mutation_count = _fork_context.RawValue("i", 0)
        self.start()

    def run(self):
        os.environ.update(self._environment)
        original_stderr = os.fdopen(os.dup(2), "w")
        for descriptor in (1, 2):
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
        if self._max_file_size:
            resource.setrlimit(resource.RLIMIT_FSIZE, (self._max_file_size, self._max_file_size))
        self._mutation_indices = itertools.count(1)
        sys.addaudithook(self._handle_audit_event)
        try:
            invoke_command(self._arguments)
        except TrainyardError as error:
            os._exit(error.exit_code)
        except Exception:
            traceback.print_exc(file=original_stderr)
            original_stderr.flush()
            os._exit(CRASH_EXIT_CODE)
        os._exit(0)

    def _handle_audit_event(self, event, _details):
        if event in _MUTATION_EVENTS:
            self.mutation_count.value = mutation_index = next(self._mutation_indices)
            signal_number, target_index = self._signal_at
            if mutation_index == target_index:
                os.kill(os.getpid(), signal_number)

    def wait_for_exit(self):
        self.join(300)
        return self.exitcode

    def wait_until_stopped(self):
        """Wait until the process is stopped or has exited, without reaping it."""
        os.waitid(os.P_PID, self.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
