"""`trainyard submit` and `trainyard pipeline`, with the real kfp client and a mock KFP API server."""

import json
import logging
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.fakes.http_server import serve_http
from tests.fixtures.commands import REPOSITORY_ROOT
from trainyard.errors import InputError, TrainyardError
from trainyard.kubeflow import run_monitor, task_reporting
from trainyard.runtime.process import PERMANENT_FAILURE_PREFIX

CREATED_AT_FIELD = {"created_at": "2027-01-01T00:00:00Z"}
PERMANENT_FAILURE_MESSAGE = f"main: Error (exit code 1): {PERMANENT_FAILURE_PREFIX}"


def build_pod_node(path, phase="Succeeded", message="", log="", log_tail=None):
    """Build an Argo pod node, named as in a real run. `log_tail` is the JSON of its log annotation."""
    return {
        "name": f"wf.root(0).{path}",
        "type": "Pod",
        "phase": phase,
        "message": message,
        "log": log,
        "log_tail": log_tail,
    }


def format_log(*lines):
    return "".join(f"[trainyard] {line}\n" for line in lines)


REPORT_NODE = build_pod_node(
    "report(0).executor(0)", log=format_log("result: 93.00% test accuracy", "result: report: s3://b/report.html")
)
SUCCESSFUL_RUN_NODES = [
    build_pod_node("train-driver(0)"),
    build_pod_node("train(0).executor(0)", "Error", "pod deleted"),
    build_pod_node("train(0).executor(1)", log="I0104 launcher_v2.go noise\n" + format_log("train  50%  step 1/2")),
    REPORT_NODE,
]


class MockPipelinesApi:
    """A mock KFP API server. As on the real one, a run lists no tasks, and only terminated pods have logs.

    Each poll of the run consumes one `(state or HTTP status, nodes)` entry of `responses`. The last entry repeats.
    """

    def __init__(self):
        self.responses, self.posted_bodies, self.nodes = [("PENDING", [])], {}, []

    def __call__(self, request):
        version, _, path = request.path.removeprefix("/apis/").partition("?")[0].partition("/")
        if request.command == "POST":
            self.posted_bodies[path] = request.read_json_body()
            return request.send_reply(
                200, {"experiment_id": "e", "run_id": "run-1", "display_name": "x"} | CREATED_AT_FIELD
            )
        if not path.startswith("runs/"):
            return request.send_reply(200, {})
        if version == "v1alpha1":
            index = re.fullmatch(r"runs/run-1/nodes/wf-impl-(\d+)/log", path)[1]  # The pod name, not the node ID.
            node = self.nodes[int(index)]
            return request.send_reply(
                200, {"error_message": "no archive"} if node["phase"] == "Running" else node["log"].encode()
            )
        if version == "v1beta1":
            return request.send_reply(
                200, {"pipeline_runtime": {"workflow_manifest": json.dumps(self._build_workflow())}}
            )
        state, self.nodes = self.responses.pop(0) if len(self.responses) > 1 else self.responses[0]
        if isinstance(state, int):
            return request.send_reply(state, {})
        return request.send_reply(
            200, {"run_id": "run-1", "state": state, "pipeline_version_id": "v"} | CREATED_AT_FIELD
        )

    def _build_workflow(self):
        nodes = {
            f"wf-{index}": node | {"id": f"wf-{index}", "templateName": "impl", "startedAt": f"{index:02}"}
            for index, node in enumerate(self.nodes)
        }
        annotations = {
            f"trainyard/log-{index}": node["log_tail"] for index, node in enumerate(self.nodes) if node["log_tail"]
        }
        return {
            "metadata": {"name": "wf", "namespace": "kubeflow", "annotations": annotations},
            "status": {"nodes": nodes},
        }


@pytest.fixture
def api(monkeypatch):
    monkeypatch.setattr(run_monitor, "POLL_INTERVAL_SECONDS", 0.01)
    with serve_http(mock := MockPipelinesApi()) as mock.address:
        yield mock


def test_submit_uses_declared_types_and_survives_transient_api_error(cli, api, capsys):
    api.responses = [("RUNNING", []), (503, []), ("SUCCEEDED", SUCCESSFUL_RUN_NODES)]
    cli("submit", "image=me/ty:1.10", "store_secret=007", "gpus=2", "epochs=3", endpoint=api.address, wait=True)
    assert api.posted_bodies["runs"]["runtime_config"]["parameters"] == {
        "image": "me/ty:1.10",
        "store_secret": "007",
        "gpus": 2,
        "overrides": "epochs=3",
    }
    assert capsys.readouterr().out == "run-1\n"


def test_log_shows_progress_and_pending_reason_and_ends_with_report(cli, api, capsys):
    loop_path = "condition-1(0).for-loop-2(0).iteration-iterations(1:1)(0).iteration-item(0)"
    pending_node = build_pod_node(f"{loop_path}.train(0).executor(0)", "Pending", "Unschedulable: 1 Insufficient cpu")
    cached_node = build_pod_node("prepare(0).executor") | {"type": "Skipped", "phase": "Skipped"}
    api.responses = [("RUNNING", [cached_node, pending_node]), ("SUCCEEDED", SUCCESSFUL_RUN_NODES)]
    cli("submit", endpoint=api.address, run_id="run-1")
    assert capsys.readouterr().err == format_log(
        "prepare: cached",
        "train (2): waiting: Unschedulable: 1 Insufficient cpu",
        "train: failed: pod deleted",
        "train | train  50%  step 1/2",
        "train, attempt 2: succeeded",
        "report: succeeded",
        "run run-1 succeeded",
        "93.00% test accuracy",
        "report: s3://b/report.html",
    )


def test_running_task_lines_are_logged_immediately_and_once(cli, api, capsys, monkeypatch):
    monkeypatch.setattr(task_reporting, "_MAX_TAIL_LINES", 2)
    monkeypatch.setattr(task_reporting.atexit, "register", (exit_callbacks := []).append)
    sent_tails = []
    handler = task_reporting.LogForwardingHandler(sent_tails.append)
    lines = [f"step {index}" for index in range(5)]
    poll_responses = []
    for line in lines[:4]:
        handler.emit(logging.makeLogRecord({"msg": line, "levelno": logging.INFO}))
        exit_callbacks[0]()
        poll_responses.append(("RUNNING", [build_pod_node("train(0).executor(0)", "Running", log_tail=sent_tails[-1])]))
    api.responses = [*poll_responses, ("RUNNING", poll_responses[-1][1]), ("CANCELED", poll_responses[-1][1])]
    with pytest.raises(TrainyardError):
        cli("submit", endpoint=api.address, run_id="run-1")
    assert re.findall(r"train \| (.*)", capsys.readouterr().err) == lines[:4]
    api.responses = [
        poll_responses[1],
        ("SUCCEEDED", [build_pod_node("train(0).executor(0)", log=format_log(*lines), log_tail=sent_tails[-1])]),
    ]
    cli("submit", endpoint=api.address, run_id="run-1")
    assert re.findall(r"train \| (.*)", capsys.readouterr().err) == lines


def test_pod_restarted_under_same_name_is_logged_from_first_line(cli, api, capsys):
    log_tails = [
        task_reporting.LogTail(stream_id=stream_id, lines=[f"from {stream_id}"]).model_dump_json() for stream_id in "ab"
    ]
    api.responses = [
        *(
            ("RUNNING", [build_pod_node("train(0).executor(0)", "Running", log_tail=log_tail)])
            for log_tail in log_tails
        ),
        ("SUCCEEDED", []),
    ]
    cli("submit", endpoint=api.address, run_id="run-1")
    assert re.findall(r"train \| (.*)", capsys.readouterr().err) == ["from a", "from b"]


def test_custom_pipeline_succeeds_without_report(cli, api, capsys):
    api.responses = [("SUCCEEDED", [build_pod_node("custom(0).executor(0)")])]
    cli("submit", endpoint=api.address, run_id="run-1")
    assert capsys.readouterr().err.endswith("run run-1 succeeded\n")


GATE_FAILURE_LOG = (
    format_log("error: below the threshold")
    + "of 95%\n"
    + format_log("to repeat this step from a shell: trainyard gate")
)
OOM_KILLED_NODE = build_pod_node("train(0).executor(0)", "Failed", "main: OOMKilled (exit code 137)")


@pytest.mark.parametrize(
    ("state", "nodes", "message"),
    [
        (
            "FAILED",
            [
                REPORT_NODE,
                build_pod_node(
                    "gate(0).executor(0)", "Failed", f"{PERMANENT_FAILURE_MESSAGE}below the threshold", GATE_FAILURE_LOG
                ),
            ],
            "ended as FAILED\ngate failed: below the threshold\nof 95%\n"
            "to repeat this step from a shell: trainyard gate$",
        ),
        (
            "FAILED",
            [build_pod_node("custom(0).executor(0)", "Failed", "exit code 1", "KeyError: 7\n")],
            "custom failed: .*\nKeyError: 7$",
        ),
        (
            "FAILED",
            [build_pod_node("train-driver(0)", "Failed", "exit code 1", "no such input\n")],
            "train failed: .*\nno such input",
        ),
        ("CANCELED", [], "ended as CANCELED"),
        ("SUCCEEDED", [OOM_KILLED_NODE, build_pod_node("exit-task(0).executor(0)")], "train failed: main: OOMKilled"),
    ],
)
def test_unsuccessful_run_raises_with_task_error_message(cli, api, state, nodes, message):
    api.responses = [(state, nodes)]
    with pytest.raises(TrainyardError, match=message):
        cli("submit", endpoint=api.address, run_id="run-1")


def test_timeout_terminates_run(cli, api):
    api.responses = [("RUNNING", [])]
    with pytest.raises(TrainyardError, match="was terminated"):
        cli("submit", "image=me/ty", endpoint=api.address, wait=True, timeout=0.05)
    assert "runs/run-1:terminate" in api.posted_bodies


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "needs image="),
        (["image=i", "recipe=resnet23"], "did you mean 'resnet32'"),
        (["image=i", "attack.epsilon=8"], "write 8/255"),
        (["image=i", "min_workers=3"], "MIN <= MAX"),
        (["image=i", "threat=none", "min_robust_accuracy=0.1"], "needs an attack"),
        (["image=i", "publish_to=models/mine"], "must be an s3:// or minio://"),
        (["image=i", "publish_to=gs://bucket/mine"], "not supported"),
        (["image=i", "launch.dry_run=true"], "only for `trainyard train`"),
        (["audit", "image=i", "model="], "the model is empty"),
        (["audit", "image=i", "model=s3://bucket/run", "epochs=3"], "no train step, so it cannot apply 'epochs'"),
        (["compare", "image=i", "report.min_accuracy=0.9"], "no report step"),
        (["compare", "image=i", 'recipes=["quick","robsut"]'], "did you mean 'robust'"),
    ],
)
def test_invalid_parameters_are_rejected_before_submission(cli, api, arguments, message):
    with pytest.raises(InputError, match=message):
        cli("submit", *arguments, endpoint=api.address)
    assert not api.posted_bodies


@pytest.mark.parametrize(
    "list_syntax", ['["quick","robust"]', "['quick', 'robust']", "[quick, robust]", "quick,robust"]
)
def test_list_parameter_accepts_every_syntax(cli, api, list_syntax):
    cli("submit", "compare", "image=i", f"recipes={list_syntax}", endpoint=api.address)
    assert api.posted_bodies["runs"]["runtime_config"]["parameters"]["recipes"] == ["quick", "robust"]


def test_pipeline_with_custom_defaults_needs_no_arguments(cli, api, tmp_path):
    cli("pipeline", "image=me/ty:1.10", "gpus=1", "epochs=3", out=(pipeline_path := tmp_path / "configured.yaml"))
    cli("submit", pipeline_path, endpoint=api.address)
    definitions = api.posted_bodies["runs"]["pipeline_spec"]["pipeline_spec"]["root"]["inputDefinitions"]["parameters"]
    assert [definitions[name]["defaultValue"] for name in ("image", "gpus", "overrides")] == [
        "me/ty:1.10",
        1,
        "epochs=3",
    ]
    assert all(spec["isOptional"] for spec in definitions.values())
    assert len(list(yaml.safe_load_all(pipeline_path.read_text()))) == 2


def test_pipeline_command_rejects_credentials_and_does_not_overwrite_other_files(cli, tmp_path):
    (unrelated_file := tmp_path / "notes.yaml").write_text("unrelated")
    with pytest.raises(InputError, match="is not a compiled pipeline"):
        cli("pipeline", "image=i", out=unrelated_file)
    with pytest.raises(InputError, match="credentials"):
        cli("pipeline", "source=https://127.0.0.1/cifar.tar.gz?signature=s", out=tmp_path / "configured.yaml")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["unrelated"]


def test_documented_kfp_command_submits_run(api):
    pipeline_path = REPOSITORY_ROOT / "pipelines/train_and_audit.yaml"
    command = [f"--endpoint={api.address}", "run", "submit", "-e", "ci", "-f", pipeline_path]
    arguments = ["image=me/ty:1", "gpus=1", "min_accuracy=0.93", "threat=l2:0.5", "overrides=epochs=3 attack.limit=10"]
    process = subprocess.run(
        [Path(sys.executable).with_name("kfp"), *command, *arguments], capture_output=True, text=True, check=False
    )
    assert process.returncode == 0, process.stderr
    assert re.findall(r"/runs/details/(.*)", process.stdout) == ["run-1"]
    assert api.posted_bodies["runs"]["runtime_config"]["parameters"] == {
        "image": "me/ty:1",
        "gpus": 1,
        "min_accuracy": 0.93,
        "threat": "l2:0.5",
        "overrides": "epochs=3 attack.limit=10",
    }
