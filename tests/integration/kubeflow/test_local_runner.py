"""The compiled pipelines, executed through kfp.local."""

import itertools
import json
import re
import shlex
import subprocess
import sys

import psutil
import pytest
from kfp import compiler, components, dsl

from tests.fakes.http_server import serve_http
from tests.fixtures.commands import (
    QUICK_TRAINING_OVERRIDES,
    REPOSITORY_ROOT,
    run_command,
    run_command_in_subprocess,
    start_command,
    wait_for_condition,
)
from trainyard.errors import InputError
from trainyard.storage import parse_storage_path

QUICK_ATTACK_OVERRIDES = ["attack.attack=pgd", "attack.limit=20"]
SEEDED_MODEL = "tests.fixtures.networks:build_seeded_model"


def read_ui_metadata(pipeline_root, task_name):
    executor_output = json.loads(next(pipeline_root.glob(f"*/{task_name}/executor_output.json")).read_text())
    return {name: entry["artifacts"][0]["metadata"] for name, entry in executor_output["artifacts"].items()}


def test_short_cifar_run_meets_accuracy_threshold_and_publishes(cifar_root, tmp_path):
    overrides = ["steps=100", "batch_size=250", "model.widths=32,64,64", "checkpoint_every=50", "evaluate.limit=1000"]
    arguments = [
        f"source={cifar_root}",
        "min_accuracy=0.55",
        f"publish_to={tmp_path}/repository",
        "attack.limit=50",
        *overrides,
    ]
    process = run_command_in_subprocess("run", *arguments, out=tmp_path, json=True)
    assert process.returncode == 0, process.stderr
    result = json.loads(process.stdout)
    assert result["accuracy"] >= 0.55
    assert result["robustness"]["robust_accuracy"] < 0.1
    assert process.stderr.count("✓") == 9
    assert "Executing task" not in process.stderr
    metadata = read_ui_metadata(tmp_path, "evaluate")
    assert metadata["metrics"]["accuracy"] == result["accuracy"]
    matrix = metadata["confusion"]["confusionMatrix"]
    assert matrix["annotationSpecs"][0] == {"displayName": "airplane"}
    assert sum(sum(row["row"]) for row in matrix["rows"]) == 1000
    published_report = tmp_path / "repository/model/1/report.html"
    assert next(tmp_path.glob("*/report/page")).read_bytes() == published_report.read_bytes()


def test_audit_below_threshold_fails_after_report(tmp_path):
    arguments = [
        "dataset=sample",
        f"model={SEEDED_MODEL}",
        "min_accuracy=0.99",
        f"publish_to={tmp_path}/repository",
    ]
    process = run_command_in_subprocess("run", "audit", *arguments, *QUICK_ATTACK_OVERRIDES, out=tmp_path)
    assert process.returncode == 1
    assert "below the threshold" in process.stderr
    assert process.stdout.splitlines()[-1] == f"report: {next(tmp_path.glob('*/report/report/report.html'))}"
    assert not (tmp_path / "repository").exists()


def test_compare_reports_transfer_matrix(tmp_path):
    adversarial_recipe = tmp_path / "defended.yaml"
    adversarial_recipe.write_text("extends: sample\ntitle: Defended\nadversary: {method: nfgsm}")
    process = run_command_in_subprocess(
        "run",
        "compare",
        "dataset=sample",
        f"recipes=sample,{adversarial_recipe}",
        *QUICK_TRAINING_OVERRIDES,
        *QUICK_ATTACK_OVERRIDES,
        out=tmp_path,
        json=True,
    )
    assert process.returncode == 0, process.stderr
    result = json.loads(process.stdout)
    titles = [model["title"] for model in result["contenders"]]
    assert titles == ["Defended", "The sample recipe, with a changed network"]
    assert [model["differences"].get("adversary.method") for model in result["contenders"]] == ["nfgsm", None]
    assert "Defended (adversary.method=nfgsm" in next(tmp_path.glob("*/compare/page")).read_text()
    assert [result["transfer"][index][index] for index in (0, 1)] == [
        model["robustness"]["robust_accuracy"] for model in result["contenders"]
    ]


def test_best_trial_is_published_and_not_replaced_by_worse_model(tmp_path):
    arguments = ["dataset=sample", "recipe=sample", "batch_size=32", "threat=none", f"publish_to={tmp_path}/repository"]
    process = run_command_in_subprocess(
        "run", "tune", *arguments, "steps=80", "search=optimizer.lr=1e-7,1e-6,0.2", out=tmp_path / "first"
    )
    assert process.returncode == 0, process.stderr
    *_, outcome_line, reason_line, _report_line, version_line = process.stdout.splitlines()
    assert (outcome_line, reason_line) == ("decision: promoted", "- It is the first model at this location.")
    assert version_line == f"version 1 is current: {tmp_path}/repository/model/1"
    assert "with optimizer.lr=0.2" in (tmp_path / "repository/model/1/report.html").read_text()
    assert "<code>optimizer.lr=1e-7</code>" in next(tmp_path.glob("first/*/tune/page")).read_text()

    published_result = (tmp_path / "repository/result.json").read_bytes()
    process = run_command_in_subprocess("run", *arguments, "steps=2", out=tmp_path / "second")
    assert process.returncode == 1, process.stderr
    assert "✓ baseline" in process.stderr
    assert "✗ gate" in process.stderr
    assert "worse" in process.stderr
    assert (tmp_path / "repository/result.json").read_bytes() == published_result


def test_invalid_setting_fails_in_preflight(tmp_path):
    process = run_command_in_subprocess("run", "dataset=sample", "overrides=attack.epsilon=8", out=tmp_path)
    assert process.returncode == 2
    assert "write 8/255" in process.stderr
    assert [path.name for path in tmp_path.glob("*/*")] == ["preflight"]


@pytest.mark.parametrize("arguments", [("audit", "model="), ("compare", "recipes=[]")])
def test_empty_model_or_recipe_list_fails_in_preflight(arguments, tmp_path):
    with pytest.raises(InputError, match="nothing to train or evaluate"):
        run_command("run", *arguments, "dataset=sample", out=tmp_path)
    assert [path.name for path in tmp_path.glob("*/*")] == ["preflight"]


def test_components_work_in_custom_pipeline_and_failure_prints_rerun_command(tmp_path):
    prepare, train = (
        components.load_component_from_file(REPOSITORY_ROOT / f"components/{name}/component.yaml")
        for name in ("prepare", "train")
    )

    @dsl.pipeline
    def custom_pipeline():
        train(data=prepare(dataset="sample").outputs["data"], recipe="sample", overrides="title='a b' stpes=1")

    compiler.Compiler().compile(custom_pipeline, str(tmp_path / "custom.yaml"))
    process = run_command_in_subprocess("run", tmp_path / "custom.yaml", out=tmp_path)
    assert (process.returncode, process.stderr.count("✓")) == (2, 1)
    command = shlex.split(process.stderr.partition("from a shell: ")[2].splitlines()[0].replace("stpes", "steps"))
    assert subprocess.run([sys.executable, "-m", *command], capture_output=True, check=False).returncode == 0
    assert next(tmp_path.glob("*/train/run/result.json"))


def test_custom_task_is_reported_by_display_name(tmp_path):
    prepare = components.load_component_from_file(REPOSITORY_ROOT / "components/prepare/component.yaml")

    @dsl.component(install_kfp_package=False, base_image="python")
    def check_data(data: dsl.Input[dsl.Dataset], should_fail: bool):
        assert not should_fail, "not enough cats"

    @dsl.pipeline
    def custom_pipeline():
        data = prepare(dataset="sample").outputs["data"]
        first_check = check_data(data=data, should_fail=False)
        check_data(data=data, should_fail=True).set_display_name("count cats").after(first_check)

    compiler.Compiler().compile(custom_pipeline, str(tmp_path / "custom.yaml"))
    process = run_command_in_subprocess("run", tmp_path / "custom.yaml", out=tmp_path)
    assert process.returncode == 1
    assert re.findall(r"([✓✗] [a-z -]+?)(?: +\d.*)?\n", process.stderr) == ["✓ prepare", "✓ check-data", "✗ count cats"]
    assert re.search(r"(?s)count cats failed with exit code 1:.*not enough cats", process.stderr)


def test_sigterm_stops_the_running_task(tmp_path):
    pid_file = tmp_path / "pid"

    @dsl.component(install_kfp_package=False, base_image="python")
    def wait_forever(pid_path: str):
        import os
        import signal
        from pathlib import Path

        Path(pid_path).write_text(str(os.getpid()))
        signal.pause()

    @dsl.pipeline
    def custom_pipeline():
        wait_forever(pid_path=str(pid_file))

    compiler.Compiler().compile(custom_pipeline, str(tmp_path / "custom.yaml"))
    process = start_command("run", tmp_path / "custom.yaml", out=tmp_path)
    task = psutil.Process(int(wait_for_condition(lambda: pid_file.exists() and pid_file.read_text())))
    process.terminate()
    _, stderr = process.communicate(timeout=60)
    assert (process.returncode, stderr.splitlines()[-1].endswith("stopped by SIGTERM")) == (1, True)
    assert not task.is_running() or task.status() == psutil.STATUS_ZOMBIE


def test_threat_none_produces_report_without_attack_or_gate(tmp_path):
    arguments = ["dataset=sample", f"model={SEEDED_MODEL}", "threat=none", "evaluate.limit=50"]
    process = run_command_in_subprocess("run", "audit", *arguments, out=tmp_path, json=True)
    assert process.returncode == 0, process.stderr
    assert json.loads(process.stdout)["robustness"] is None
    assert "gate" not in process.stderr


def test_signed_url_is_redacted_from_files_and_messages(tmp_path):
    with serve_http(lambda request: request.send_reply(404, b"")) as address:
        url = address.replace("//", "//me:SEKRET@") + "/cifar.tar.gz?signature=SEKRET&b=1"
        process = run_command_in_subprocess("run", f"overrides=prepare.source={url}", "recipe=sample", out=tmp_path)
    assert "✗ prepare" in process.stderr
    assert "SEKRET" not in process.stderr
    assert not [file for file in tmp_path.rglob("*") if file.is_file() and b"SEKRET" in file.read_bytes()]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"dataset": "cifar"}, "did you mean"),
        ({"recipe": "resnet23"}, "did you mean 'resnet32'"),
        ({"overrides": "model.depht=8"}, "unknown key 'model.depht'"),
        ({"overrides": "evaluate.limt=8"}, "did you mean 'evaluate.limit'"),
        ({"overrides": "export.tensors=gamma"}, "matches no tensor"),
        ({"overrides": "evaluate.checkpoints=lastest"}, "no checkpoint matches"),
        ({"recipe": "sample", "overrides": "evaluate.checkpoints=70"}, "no checkpoint matches"),
        ({"overrides": "evaluate.select_by=robustness"}, "needs a validation split"),
        ({"recipe": "sample", "overrides": "model=tests.fixtures.networks:tyni"}, "cannot import"),
        ({"overrides": "model=mlp"}, "such as resnet32, suits any network"),
        ({"overrides": "step=5"}, "did you mean 'steps'"),
        ({"recipe": "sample", "overrides": "model.depth=16"}, "^model: depth must be"),
        ({"overrides": "prepare.source=https://127.0.0.1/c?signature=s"}, "as `source`"),
        ({"overrides": "attack.attack=pgd", "min_robust_accuracy": 0.1}, "cannot be verified"),
        ({"overrides": "pods.attack_memory=8"}, "such as 8Gi"),
        ({"promotion": "best"}, "not-worse"),
        ({"threat": "8/255"}, "NORM:EPSILON"),
        ({"min_workers": 3, "max_workers": 2}, "MIN <= MAX"),
        ({"memory": "8"}, "such as 8Gi"),
        ({"source": "/no/such/directory"}, "does not exist"),
        ({"resume_from": "/no/such/run"}, "there is no run"),
        ({"publish_to": "gs://bucket/model"}, "not supported"),
    ],
)
def test_preflight_rejects_invalid_parameters(flags, message):
    with pytest.raises(InputError, match=message):
        run_command("preflight", **flags)


def test_fingerprints_change_with_file_content(tmp_path, bucket, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    source = parse_storage_path(f"{bucket}/cifar/test_batch.bin")
    recipe = tmp_path / "recipe.yaml"
    network_module = tmp_path / "fingerprinted.py"
    source.write(b"1")
    recipe.write_text("model: fingerprinted:net\nsteps: 1")
    network_module.write_text("net = None")

    def compute_fingerprints(**flags):
        result = run_command("preflight", source=f"{bucket}/cifar", recipe=recipe, **flags)
        return result.data_fingerprint, result.model_fingerprint

    history = [compute_fingerprints()]
    assert compute_fingerprints(threat="l2:1", min_accuracy=0.5) == history[0]
    for modify_file in (
        lambda: source.write(b"2"),
        lambda: recipe.write_text("model: fingerprinted:net\nsteps: 2"),
        lambda: network_module.write_text("net = 1"),
    ):
        modify_file()
        history.append(compute_fingerprints())
    assert [(new[0] != old[0], new[1] != old[1]) for old, new in itertools.pairwise(history)] == [
        (True, False),
        (False, True),
        (False, True),
    ]
