"""Follows a KFP run, logs its progress, and raises if it fails. The kfp command has no exit code for a failed run."""

import logging
import re
import time
from dataclasses import dataclass, field
from typing import Any

from trainyard.distributed.kubernetes.argo_workflow import is_workflow_terminated
from trainyard.errors import TrainyardError
from trainyard.kubeflow.client import PipelinesClient
from trainyard.kubeflow.task_reporting import RERUN_COMMAND_PREFIX, RESULT_PREFIX, LogTail, get_log_annotation_key
from trainyard.runtime.process import PERMANENT_FAILURE_PREFIX
from trainyard.runtime.progress import ERROR_PREFIX, LOG_PREFIX
from trainyard.steps.registry import STEPS

log = logging.getLogger(__name__)

POLL_INTERVAL_SECONDS = 2.0
_TERMINAL_RUN_STATES = {"SUCCEEDED", "FAILED", "CANCELED", "SKIPPED"}
_FAILED_NODE_PHASES = ("Failed", "Error")
_NORMAL_STARTUP_MESSAGES = ("", "PodInitializing", "ContainerCreating")
_MAX_ERROR_CONTEXT_LINES = 20


@dataclass(frozen=True)
class TaskAttempt:
    """One attempt at a task, or KFP's decision to skip the task."""

    task: str
    #: 0 for the first attempt.
    retry_index: int
    #: One of waiting, running, succeeded, failed, cached and skipped.
    state: str
    reason: str = ""
    pod_name: str = ""


def list_task_attempts(workflow: dict[str, Any]) -> list[TaskAttempt]:
    """List the task attempts in the nodes of an Argo Workflow, ordered by start time."""
    nodes = workflow.get("status", {}).get("nodes", {}).values()
    sorted_nodes = sorted(nodes, key=lambda node: (node.get("startedAt") or "", node["name"]))
    return [attempt for node in sorted_nodes if (attempt := _parse_node(workflow["metadata"]["name"], node))]


def select_latest_attempts(attempts: list[TaskAttempt]) -> list[TaskAttempt]:
    return list({attempt.task: attempt for attempt in attempts}.values())


def _parse_node(workflow_name: str, node: dict[str, Any]) -> TaskAttempt | None:
    """Return the attempt that `node` represents, if any.

    A node name is a path, such as `RUN.root.for-loop-2.iteration-iterations(1:1).train(0).executor(0)`.
    """
    retry_match = re.fullmatch(r".*\((\d+)\)", node["name"])
    retry_index = int(retry_match[1]) if retry_match else 0
    *parents, name = re.sub(r"\(\d+\)", "", node["name"]).split(".")
    is_executor = name == "executor"
    task = parents[-1] if is_executor else name.removesuffix("-driver")
    task += "".join(f" ({int(index) + 1})" for index in re.findall(r"\((\d+):", node["name"]))

    # A node that is omitted after a failure also has the type Skipped, but a different phase.
    if node["type"] == "Skipped" and node.get("phase") == "Skipped":
        return TaskAttempt(task, 0, "cached" if is_executor else "skipped")
    if node["type"] != "Pod":
        return None
    phase = node.get("phase", "Pending")
    message = node.get("message", "")
    is_blocked = message not in _NORMAL_STARTUP_MESSAGES
    if name.endswith("-driver") and phase not in _FAILED_NODE_PHASES and not is_blocked:
        return None  # KFP's driver pod, which precedes each task, is reported only if it fails or is blocked.
    if phase == "Pending":
        return TaskAttempt(task, retry_index, "waiting" if is_blocked else "running", message if is_blocked else "")
    pod_name = f"{workflow_name}-{node['templateName']}-{node['id'].rpartition('-')[2]}"
    if phase in _FAILED_NODE_PHASES:
        reason = message.partition(PERMANENT_FAILURE_PREFIX)[2] or message
        return TaskAttempt(task, retry_index, "failed", reason, pod_name)
    return TaskAttempt(task, retry_index, phase.lower(), pod_name=pod_name)


@dataclass
class _PodLog:
    stream_id: str = ""
    #: The number of trainyard's log lines that have been processed.
    processed_line_count: int = 0
    #: The result lines of a step that concludes the run. They are deferred, so that the run's log ends with them.
    deferred_lines: list[str] = field(default_factory=list)
    #: The complete log, which is available once the pod has terminated.
    archived_lines: list[str] | None = None


class RunMonitor:
    """Polls one run, and logs the state changes and the output of its tasks."""

    def __init__(self, client: PipelinesClient, run_id: str) -> None:
        self._client = client
        self._run_id = run_id
        self._logged_statuses: dict[tuple[str, int], tuple[str, str]] = {}
        self._pod_logs: dict[str, _PodLog] = {}

    def wait_for_run_completion(self, timeout_seconds: float, *, terminate_on_timeout: bool) -> None:
        """Block until the run ends. Raises `TrainyardError` unless it succeeds within `timeout_seconds`."""
        deadline = time.monotonic() + timeout_seconds
        while True:
            # Read the state first, so that the workflow is at least as recent.
            state = self._client.get_run_state(self._run_id)
            workflow = self._client.get_workflow(self._run_id)
            attempts = list_task_attempts(workflow)
            for attempt in attempts:
                self._log_attempt(attempt, workflow["metadata"])
            if state in _TERMINAL_RUN_STATES:
                if state != "SUCCEEDED" and is_workflow_terminated(workflow):
                    raise TrainyardError(f"run {self._run_id} was terminated")
                return self._report_completion(state, select_latest_attempts(attempts))
            if time.monotonic() > deadline:
                message = f"run {self._run_id} did not end within --timeout={timeout_seconds:g} seconds"
                if terminate_on_timeout:
                    self._client.terminate_run(self._run_id)
                    message += ", and was terminated"
                raise TrainyardError(message)
            time.sleep(POLL_INTERVAL_SECONDS)

    def _log_attempt(self, attempt: TaskAttempt, workflow_metadata: dict[str, Any]) -> None:
        """Log the attempt's new output. The state "running" is logged before that output, and any other after it."""
        if attempt.state == "running":
            self._log_status_change(attempt)
        if attempt.pod_name:
            self._read_task_logs(attempt, workflow_metadata)
        self._log_status_change(attempt)

    def _log_status_change(self, attempt: TaskAttempt) -> None:
        status = (attempt.state, attempt.reason)
        if self._logged_statuses.get((attempt.task, attempt.retry_index)) == status:
            return
        self._logged_statuses[attempt.task, attempt.retry_index] = status
        name = f"{attempt.task}, attempt {attempt.retry_index + 1}" if attempt.retry_index else attempt.task
        log.info("%s: %s", name, ": ".join(filter(None, status)).splitlines()[0])

    def _read_task_logs(self, attempt: TaskAttempt, workflow_metadata: dict[str, Any]) -> None:
        annotations = workflow_metadata.get("annotations", {})
        tail = LogTail.model_validate_json(annotations.get(get_log_annotation_key(attempt.pod_name), "{}"))
        pod_log = self._pod_logs.setdefault(attempt.pod_name, _PodLog())
        if pod_log.stream_id not in ("", tail.stream_id):
            pod_log = self._pod_logs[attempt.pod_name] = _PodLog()
        pod_log.stream_id = tail.stream_id
        if attempt.state in ("succeeded", "failed") and pod_log.archived_lines is None:
            text = self._client.get_pod_log(self._run_id, workflow_metadata.get("namespace", ""), attempt.pod_name)
            # The text after the last newline is either empty or an error message from the server.
            pod_log.archived_lines = text.split("\n")[:-1]
            lines = [line.removeprefix(LOG_PREFIX) for line in pod_log.archived_lines if line.startswith(LOG_PREFIX)]
            self._log_new_lines(attempt.task, pod_log, LogTail(lines=lines))
        self._log_new_lines(attempt.task, pod_log, tail)

    def _log_new_lines(self, task: str, pod_log: _PodLog, tail: LogTail) -> None:
        concludes_run = task in STEPS and STEPS[task].concludes_run
        for line in tail.lines[max(pod_log.processed_line_count - tail.start_index, 0) :]:
            if concludes_run and line.startswith(RESULT_PREFIX):
                pod_log.deferred_lines.append(line.removeprefix(RESULT_PREFIX))
            elif not line.startswith((ERROR_PREFIX, RERUN_COMMAND_PREFIX)):
                log.info("%s | %s", task, line.removeprefix(RESULT_PREFIX))
        pod_log.processed_line_count = max(pod_log.processed_line_count, tail.start_index + len(tail.lines))

    def _report_completion(self, state: str, attempts: list[TaskAttempt]) -> None:
        failures = [attempt for attempt in attempts if attempt.state == "failed"]
        # KFP can report a failed run as successful if its exit task succeeds, so the task states are checked too.
        has_succeeded = state == "SUCCEEDED" and not failures
        if has_succeeded:
            log.info("run %s succeeded", self._run_id)
        pod_logs = [self._pod_logs.get(attempt.pod_name, _PodLog()) for attempt in attempts]
        # Publish repeats the report's decision.
        for line in dict.fromkeys(line for pod_log in pod_logs for line in pod_log.deferred_lines):
            log.info("%s", line)
        if not has_succeeded:
            heading = f"run {self._run_id} ended as {state}"
            raise TrainyardError("\n".join([heading, *map(self._format_failure, failures)]))

    def _format_failure(self, attempt: TaskAttempt) -> str:
        """Return trainyard's error message and rerun command from the pod's log, or else the end of that log."""
        lines = self._pod_logs.get(attempt.pod_name, _PodLog()).archived_lines or []
        error_index = _find_last_line(lines, LOG_PREFIX + ERROR_PREFIX)
        command_index = _find_last_line(lines, LOG_PREFIX + RERUN_COMMAND_PREFIX)
        if error_index is not None and command_index is not None:
            message = "\n".join(line.removeprefix(LOG_PREFIX) for line in lines[error_index : command_index + 1])
            return f"{attempt.task} failed: {message.removeprefix(ERROR_PREFIX)}"
        context_lines = _strip_launcher_output(lines)[-_MAX_ERROR_CONTEXT_LINES:]
        return "\n".join([f"{attempt.task} failed: {attempt.reason}", *context_lines])


def _find_last_line(lines: list[str], prefix: str) -> int | None:
    return max((index for index, line in enumerate(lines) if line.startswith(prefix)), default=None)


def _strip_launcher_output(lines: list[str]) -> list[str]:
    """Remove the lines that KFP's launcher and Argo write after the task's command has failed."""
    for index, line in enumerate(lines):
        if "Component failed to execute successfully" in line:
            return lines[:index]
    return lines
