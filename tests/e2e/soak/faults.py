"""Fault injectors. Each runs the step in a `FaultContext` under one fault, and returns its processes' exit codes."""

import itertools
import os
import signal
import socket
import threading
import time
from contextlib import contextmanager, suppress

from tests.e2e.soak.processes import ForkedCommand
from tests.fakes.s3_proxy import create_error_response, create_success_response, run_s3_proxy
from trainyard.storage import parse_storage_path


def kill_at_random_mutation(context):
    return [
        ForkedCommand(context.arguments, signal_at=(signal.SIGKILL, context.sample_mutation_index())).wait_for_exit()
    ]


def kill_at_random_time(context):
    command = ForkedCommand(context.arguments)
    time.sleep(context.rng.uniform(0, context.duration_seconds))
    command.kill()
    return [command.wait_for_exit()]


def simulate_full_disk(context):
    """Limit the file size, so that a write fails partway as it would on a full disk."""
    return [ForkedCommand(context.arguments, max_file_size=context.sample_byte_count()).wait_for_exit()]


def truncate_input(context):
    """Truncate the last input file that the step reads, and restore it afterwards."""
    content = context.required_input.read()
    context.required_input.write(content[: context.rng.randrange(len(content) // 2)])
    try:
        return [ForkedCommand(context.arguments).wait_for_exit()]
    finally:
        context.required_input.write(content)


def run_concurrent_writers(context):
    first = ForkedCommand(context.arguments)
    time.sleep(context.rng.uniform(0, context.duration_seconds) ** 2 / context.duration_seconds)
    second = ForkedCommand(context.competing_arguments)
    return [first.wait_for_exit(), second.wait_for_exit()]


def suspend_writer(context):
    """Suspend one writer with SIGSTOP, run a competing writer to completion, and then resume the first."""
    first = ForkedCommand(context.arguments, signal_at=(signal.SIGSTOP, context.sample_mutation_index()))
    first.wait_until_stopped()
    second_exit_code = ForkedCommand(context.competing_arguments).wait_for_exit()
    with suppress(ProcessLookupError):
        os.kill(first.pid, signal.SIGCONT)
    return [first.wait_for_exit(), second_exit_code]


def interrupt_transfer(context):
    with _run_unreliable_proxy(context.sample_byte_count(), outage_seconds=0) as endpoint_url:
        return [ForkedCommand(context.arguments, AWS_ENDPOINT_URL=endpoint_url).wait_for_exit()]


def simulate_store_outage(context):
    with _run_unreliable_proxy(context.sample_byte_count(), context.rng.uniform(0.1, 0.6)) as endpoint_url:
        return [ForkedCommand(context.arguments, AWS_ENDPOINT_URL=endpoint_url).wait_for_exit()]


def inject_error_responses(context):
    """Respond to some writes with a retryable S3 error, including errors with HTTP status 200."""
    errors = [("InternalError", 200), ("SlowDown", 200), ("SlowDown", 503), ("ConditionalRequestConflict", 409)]
    return _run_with_failing_writes(context, lambda _request: create_error_response(*context.rng.choice(errors)))


def drop_some_writes(context):
    """Acknowledge some writes without storing them."""
    return _run_with_failing_writes(context, create_success_response)


def drop_all_writes(context):
    """Acknowledge every write without storing it, starting at a random write."""
    write_indices, first_dropped_index = itertools.count(), context.rng.randrange(12)

    def intercept(request):
        return (
            create_success_response(request)
            if request.creates_object and next(write_indices) >= first_dropped_index
            else None
        )

    with run_s3_proxy(intercept) as endpoint_url:
        return [ForkedCommand(context.arguments, AWS_ENDPOINT_URL=endpoint_url).wait_for_exit()]


def _run_with_failing_writes(context, create_response):
    """Fail a third of the writes, but never two consecutive writes to the same key."""
    failed_paths = set()

    def intercept(request):
        if not request.creates_object:
            return None
        if request.path in failed_paths or context.rng.random() > 1 / 3:
            failed_paths.discard(request.path)
            return None
        failed_paths.add(request.path)
        return create_response(request)

    with run_s3_proxy(intercept) as endpoint_url:
        return [ForkedCommand(context.arguments, AWS_ENDPOINT_URL=endpoint_url).wait_for_exit()]


def corrupt_checkpoint(context):
    assert ForkedCommand(context.arguments).wait_for_exit() == 0
    run_directory = parse_storage_path(context.output_uri)
    latest_checkpoint = run_directory / max(
        name for name in run_directory.list_files() if name.startswith("checkpoints/")
    )
    content = bytearray(latest_checkpoint.read())
    offset = int(len(content) ** context.rng.random())
    content[offset:] = context.rng.choice([b"", bytes([content[offset] ^ 1]) + content[offset + 1 :]])
    latest_checkpoint.write(bytes(content))
    return [ForkedCommand(context.arguments).wait_for_exit()]


@contextmanager
def _run_unreliable_proxy(remaining_bytes, outage_seconds):
    """Yield the URL of a TCP proxy that forwards `remaining_bytes`, then drops connections for `outage_seconds`."""
    store_address, recovery_time = ("127.0.0.1", int(os.environ["AWS_ENDPOINT_URL"].rpartition(":")[2])), None

    def forward_bytes(source, target):
        nonlocal remaining_bytes, recovery_time
        with suppress(OSError):
            while (chunk := source.recv(65536)) and time.monotonic() >= (recovery_time or 0):
                remaining_bytes -= len(chunk)
                if remaining_bytes < 0 and recovery_time is None:
                    recovery_time = time.monotonic() + outage_seconds
                    target.sendall(chunk[:remaining_bytes])
                    break
                target.sendall(chunk)
        for connection in (source, target):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def accept_connections():
        with suppress(OSError):
            while True:
                connections = listener.accept()[0], socket.create_connection(store_address)
                for pair in (connections, connections[::-1]):
                    threading.Thread(target=forward_bytes, args=pair, daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=accept_connections, daemon=True).start()
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        listener.shutdown(socket.SHUT_RDWR)


#: The exit codes that are acceptable under each fault.
ALLOWED_EXIT_CODES = {
    kill_at_random_mutation: {0, -signal.SIGKILL},
    kill_at_random_time: {0, -signal.SIGKILL},
    simulate_full_disk: {0, 1},
    truncate_input: {2},
    run_concurrent_writers: {0, 1},
    suspend_writer: {0, 1},
    interrupt_transfer: {0},
    simulate_store_outage: {0},
    inject_error_responses: {0},
    drop_some_writes: {0},
    drop_all_writes: {0, 1},
    corrupt_checkpoint: {0},
}
