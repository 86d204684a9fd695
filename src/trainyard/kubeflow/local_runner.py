"""Runs a compiled pipeline through kfp.local, and shows each task's progress instead of KFP's log."""

import copy
import io
import json
import secrets
import shlex
import tempfile
import threading
import time
import warnings
from contextlib import redirect_stdout
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TextIO

from kfp import components, local
from rich.console import Console
from rich.status import Status
from rich.text import Text

from trainyard.errors import InputError, TrainyardError, TransientError
from trainyard.kubeflow.invocation import PipelineInvocation
from trainyard.kubeflow.task_reporting import RERUN_COMMAND_PREFIX, RESULT_PREFIX, TASK_RESULT_VARIABLE, TaskResult
from trainyard.models.checkpoints.layout import RUN_IDENTITY_FILE
from trainyard.runtime.process import forward_sigterm_to_descendants, terminate_descendants
from trainyard.runtime.progress import ERROR_PREFIX, LOG_PREFIX
from trainyard.steps.registry import STEPS
from trainyard.storage import parse_storage_path
from trainyard.storage.reader import ArtifactReader

_MAX_ERROR_CONTEXT_LINES = 12
#: Wraps the command of every task, including custom components, and prints a marker line before and after it.
_WRAPPER_SCRIPT = f"""
marker=$1 name=$2; export {TASK_RESULT_VARIABLE}="$3/$$"; shift 3
echo "$marker start $name"; "$@"; code=$?
echo; echo "$marker end $code ${TASK_RESULT_VARIABLE}"; exit $code
"""


@dataclass
class LocalRunResult:
    """The final report and the first error of a run. A run that fails at the gate has both."""

    report: ArtifactReader[Any] | None = None
    #: The result lines of the steps that conclude the run.
    summary: list[str] = field(default_factory=list)
    error: TrainyardError | None = None


def run_pipeline_locally(invocation: PipelineInvocation, output_directory: Path) -> LocalRunResult:
    """Run each task in a subprocess, writing the artifacts and the full log under `output_directory`."""
    if ":/" in str(output_directory):
        raise InputError("--out must be a local directory; use publish_to to copy the results to an object store")
    parameters = invocation.resolve_parameters(image="local")
    pipeline_root = output_directory.absolute()
    console = Console(stderr=True, highlight=False, markup=False, soft_wrap=True)
    spinner = "line" if console.options.ascii_only else "dots"
    with tempfile.TemporaryDirectory() as result_directory, console.status("", spinner=spinner) as status:
        marker = secrets.token_hex(8)
        spec = _adapt_spec_for_local_run(invocation.documents[0], marker, result_directory)
        pipeline = components.load_component_from_text(json.dumps(spec))
        log_path = pipeline_root / f"{pipeline.name}-{time.strftime('%Y-%m-%d-%H-%M-%S')}.log"
        parse_storage_path(log_path).write(b"")
        existing_paths = set(pipeline_root.iterdir())
        local.init(local.SubprocessRunner(use_venv=False), pipeline_root=str(pipeline_root))
        with (
            log_path.open("a", encoding="utf-8") as log_file,
            warnings.catch_warnings(action="ignore"),
            forward_sigterm_to_descendants() as stop_requested,
        ):
            parser = _TaskOutputParser(marker, log_file, invocation.url_redactions, console, status, stop_requested)
            result = parser.run_result
            try:
                with redirect_stdout(parser):
                    pipeline(**parameters)
            except RuntimeError as error:
                result.error = result.error or TrainyardError(str(error))
            else:  # The pipeline succeeded, so its graph has handled any task failure.
                result.error = _detect_skipped_gate(result.report, spec)
            finally:
                if not result.report:
                    _print_output_paths(set(pipeline_root.glob(f"{pipeline.name}-*")) - existing_paths, console)
    if stop_requested.is_set():
        result.error = TransientError("stopped by SIGTERM")
    return result


def _adapt_spec_for_local_run(spec: dict[str, Any], marker: str, result_directory: str) -> dict[str, Any]:
    """Return a copy of `spec` with wrapped commands, no retries and sequential loops.

    Retries exist for evicted pods, and would only repeat a local error. Parallel iterations would compete for cores.
    """
    spec = copy.deepcopy(spec)
    executors = spec["deploymentSpec"]["executors"]
    for graph in (spec["root"], *spec["components"].values()):
        for name, task in graph.get("dag", {}).get("tasks", {}).items():
            task.pop("retryPolicy", None)
            if "parameterIterator" in task:
                task["iteratorPolicy"] = {"parallelismLimit": 1}
            label = spec["components"][task["componentRef"]["name"]].get("executorLabel")
            if container := executors.get(label, {}).get("container"):  # Subgraphs and importers have no container.
                display_name = task.get("taskInfo", {}).get("name", name)
                wrapper = ["sh", "-c", _WRAPPER_SCRIPT, "sh", marker, display_name, result_directory]
                container["command"] = [*wrapper, *container.get("command", [])]
    return spec


def _detect_skipped_gate(report: ArtifactReader[Any] | None, spec: dict[str, Any]) -> TrainyardError | None:
    """Return an error if a built-in pipeline succeeded although its model failed.

    kfp.local skips a task whose condition it cannot evaluate, and skipping the gate must never let a model pass.
    """
    has_conditional_gate = {"preflight", "gate"} <= spec["root"]["dag"]["tasks"].keys()
    if has_conditional_gate and report and not report.result.passed:
        return TrainyardError("the model did not pass the report's checks, but this version of kfp skipped the gate")
    return None


def _print_output_paths(run_paths: set[Path], console: Console) -> None:
    """Print the output locations of a run that failed, was interrupted or has no report task."""
    for directory in filter(Path.is_dir, run_paths):
        if any(directory.glob("*/executor_output.json")):
            console.print(f"the outputs are in {directory}")
        for identity_path in directory.glob(f"*/*/{RUN_IDENTITY_FILE}"):
            console.print(
                f"to resume from this run's checkpoints: {shlex.quote(f'resume_from={identity_path.parent}')}"
            )


@dataclass
class _RunningTask:
    name: str
    start_time: float = field(default_factory=time.monotonic)
    recent_lines: list[str] = field(default_factory=list)


class _ThreadState(threading.local):
    """The parser state of one thread. kfp.local runs parallel tasks on separate threads."""

    partial_line = ""
    task: _RunningTask | None = None


class _TaskOutputParser(io.TextIOBase):
    """A replacement for stdout, where kfp.local interleaves the output of the tasks with its log."""

    def __init__(
        self,
        marker: str,
        log_file: TextIO,
        redactions: dict[str, str],
        console: Console,
        status: Status,
        stop_requested: threading.Event,
    ) -> None:
        self.run_result = LocalRunResult()
        self._marker = marker
        self._log_file = log_file
        self._redactions = redactions
        self._console = console
        self._status = status
        self._stop_requested = stop_requested
        self._state = _ThreadState()

    def write(self, text: str) -> int:
        *lines, self._state.partial_line = (self._state.partial_line + text).split("\n")
        for line in lines:
            match line.strip().split(" ", 2):
                case [self._marker, "start", name]:
                    if self._stop_requested.is_set():  # SIGTERM arrived before this task started
                        terminate_descendants()
                    self._state.task = _RunningTask(name)
                    self._status.update(Text(name))
                case [self._marker, "end", details]:
                    exit_code, _, result_path = details.partition(" ")
                    self._handle_task_exit(int(exit_code), Path(result_path))
                case _:
                    for secret, replacement in self._redactions.items():  # kfp.local logs the inputs of every task.
                        line = line.replace(secret, replacement)
                    print(line, file=self._log_file, flush=True)
                    self._handle_log_line(line.removeprefix("    "))
        return len(text)

    def _handle_log_line(self, line: str) -> None:
        if not (task := self._state.task):
            return
        if line.strip():
            task.recent_lines = [*task.recent_lines, line][-_MAX_ERROR_CONTEXT_LINES:]
        if not line.lstrip().startswith(LOG_PREFIX):
            return
        message = line.lstrip().removeprefix(LOG_PREFIX)
        if message.startswith((ERROR_PREFIX, RERUN_COMMAND_PREFIX, RESULT_PREFIX)):
            return
        is_progress_line = "%" in message.partition("  ")[0]
        if is_progress_line and self._console.is_terminal:
            self._status.update(Text(message))
        else:
            self._console.print(f"  {message}")

    def _handle_task_exit(self, exit_code: int, result_path: Path) -> None:
        task = self._state.task or _RunningTask("a task")
        self._state.task = None
        result = TaskResult.model_validate_json(result_path.read_bytes()) if result_path.exists() else TaskResult()
        success_mark, failure_mark = ("+ ", "x ") if self._console.options.ascii_only else ("✓ ", "✗ ")
        if exit_code:
            self._console.print(Text.assemble((failure_mark, "red"), task.name))
            self.run_result.error = self.run_result.error or self._build_error(task, exit_code, result)
            return
        elapsed_seconds = time.monotonic() - task.start_time
        self._console.print(Text.assemble((success_mark, "green"), f"{task.name:10}{elapsed_seconds:6.1f} s"))
        if result.step and STEPS[result.step].concludes_run:
            self.run_result.summary += result.summary
        if result.step and (report_class := STEPS[result.step].final_report_class):
            self.run_result.report = ArtifactReader.open(parse_storage_path(result.output), report_class)

    def _build_error(self, task: _RunningTask, exit_code: int, result: TaskResult) -> TrainyardError:
        log_hint = f"the full log is in {self._log_file.name}"
        if not result.error:
            heading = f"{task.name} failed with exit code {exit_code}:"
            return TrainyardError("\n".join([heading, *task.recent_lines, log_hint]))
        if exit_code == InputError.exit_code:
            return InputError(f"{result.error}\n{RERUN_COMMAND_PREFIX}{result.command}")
        return TrainyardError(f"{result.error}\n{log_hint}\n{RERUN_COMMAND_PREFIX}{result.command}")
