"""Tests that metrics exclude training images, and that the gate accepts only reliable metrics."""

import inspect
import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from tests.fixtures.commands import REPOSITORY_ROOT, run_command
from trainyard.errors import InputError, TrainyardError
from trainyard.evaluation.attacks.auto import run_auto_attack
from trainyard.models.checkpoints.layout import CHECKPOINT_FILES
from trainyard.schemas.settings.model_steps import DEFAULT_AUTO_STEPS

FORMAT_1_DIRECTORY = REPOSITORY_ROOT / "tests/fixtures/formats/1"
SMALL_ATTACK_FLAGS = {"epsilon": 1e-5, "limit": 3}


def copy_output(source, destination, **result_changes):
    """Copy a step's output directory, and change fields of the copy's result.json."""
    result_file = shutil.copytree(source, destination) / "result.json"
    result_file.write_text(json.dumps(json.loads(result_file.read_text()) | result_changes))
    return destination


def prepare_noise_data(out, classes="ab", image_size=8, **seeds_by_split):
    """Prepare one image of noise per seed. Equal seeds give identical images."""
    source = out.with_name(f"{out.name}-source")
    for split, seeds in seeds_by_split.items():
        for seed in seeds:
            class_directory = source / split / classes[seed % len(classes)]
            class_directory.mkdir(parents=True, exist_ok=True)
            pixels = np.random.default_rng(seed).integers(0, 256, (image_size, image_size, 3), np.uint8)
            Image.fromarray(pixels).save(class_directory / f"{seed}.png")
    run_command("prepare", dataset="folder", source=source, out=out)
    return out


@pytest.fixture(scope="module")
def auto_attack(cli, sample_data, sample_evaluation, tmp_path_factory):
    """The output of the attack `auto` with its default number of steps."""
    out = tmp_path_factory.mktemp("auto")
    cli("attack", data=sample_data, model=sample_evaluation, out=out, **SMALL_ATTACK_FLAGS)
    return out


@pytest.fixture
def run_robustness_gate(cli, sample_evaluation, tmp_path):
    """A function that runs report with a threshold on the robust accuracy in an attack's output, and then gate."""

    def run_robustness_gate(attack):
        cli("report", evaluation=sample_evaluation, attack=attack, min_robust_accuracy=0.01, out=tmp_path / "report")
        return cli("gate", report=tmp_path / "report")

    return run_robustness_gate


@pytest.mark.parametrize(
    ("flags", "reason"),
    [({"attack": "fgsm"}, "fgsm alone"), ({"steps": 1}, "cut short by steps=1"), ({"replay": True}, "replayed")],
)
def test_gate_rejects_weak_attack(
    cli, run_robustness_gate, auto_attack, sample_data, sample_evaluation, tmp_path, flags, reason
):
    flags = {"replay": auto_attack} if "replay" in flags else SMALL_ATTACK_FLAGS | flags
    cli("attack", data=sample_data, model=sample_evaluation, out=tmp_path / "attack", **flags)
    with pytest.raises(TrainyardError, match=f"is no evidence .* {reason}"):
        run_robustness_gate(tmp_path / "attack")
    assert "Rejected" in (tmp_path / "report/report.html").read_text()


def test_gate_accepts_auto_attack_unless_masking_is_unresolved(run_robustness_gate, auto_attack, tmp_path):
    assert inspect.signature(run_auto_attack).parameters["steps"].default == DEFAULT_AUTO_STEPS
    assert run_robustness_gate(auto_attack).passed
    warnings = ["The logits saturate."]
    resolved_attack = copy_output(auto_attack, tmp_path / "resolved", masking="overcome", warnings=warnings)
    assert run_robustness_gate(resolved_attack).warnings == warnings
    with pytest.raises(TrainyardError, match="masks its gradients"):
        run_robustness_gate(copy_output(auto_attack, tmp_path / "unresolved", masking="unresolved"))


def test_gate_rejects_format_1_report_of_replayed_attack(cli, tmp_path):
    stored_result = json.loads((FORMAT_1_DIRECTORY / "report/result.json").read_text())
    report = copy_output(
        FORMAT_1_DIRECTORY / "report",
        tmp_path / "report",
        checks=[{"name": "robust accuracy", "value": 0.5, "floor": 0.1}],
        robustness=stored_result["robustness"] | {"attack": "replay"},
    )
    with pytest.raises(TrainyardError, match="needs the attack auto"):
        cli("gate", report=report)


def test_gate_does_not_import_torch():
    script = "import sys, trainyard.steps.gate; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0


@pytest.mark.parametrize("relative_path", ["", CHECKPOINT_FILES.format_name(80)], ids=["run", "checkpoint"])
def test_unfinished_run_is_flagged_by_every_step_and_fails_gate(cli, sample_data, sample_run, tmp_path, relative_path):
    run = shutil.copytree(sample_run, tmp_path / "run")
    (run / "result.json").unlink()
    evaluation, attack, report = (tmp_path / name for name in ("evaluation", "attack", "report"))
    results = [
        cli("evaluate", data=sample_data, run=run / relative_path, limit=5, out=evaluation),
        cli("attack", data=sample_data, model=evaluation, attack="fgsm", limit=2, out=attack),
        cli("report", evaluation=evaluation, attack=attack, out=report),
    ]
    for result in results:
        assert "never finished" in result.model.unfinished
        assert result.warnings.count(result.model.unfinished) == 1
    with pytest.raises(TrainyardError, match="never finished"):
        cli("gate", report=report)


def test_evaluate_skips_missing_and_corrupt_checkpoints_with_warnings(cli, sample_data, sample_run, tmp_path):
    run = shutil.copytree(sample_run, tmp_path / "run")
    missing_name, corrupt_name = CHECKPOINT_FILES.format_name(40), CHECKPOINT_FILES.format_name(160)
    (run / missing_name).unlink()
    (run / corrupt_name).write_bytes((run / corrupt_name).read_bytes()[:-10])
    flags = {"data": sample_data, "run": run, "limit": 5, "out": tmp_path / "evaluation"}
    result = cli("evaluate", **flags)
    assert [row.step for row in result.checkpoints] == [80, 120]
    assert [warning.split()[0] for warning in result.warnings] == [missing_name, corrupt_name]
    assert cli("evaluate", checkpoints="latest", **flags).selected_step == 120
    with pytest.raises(InputError, match="is corrupt"):
        cli("evaluate", checkpoints=160, **flags)


def test_evaluate_rejects_checkpoint_flags_for_single_model(cli, sample_data, sample_evaluation, tmp_path):
    for flags in ({"checkpoints": 40}, {"follow": True}):
        with pytest.raises(InputError, match="is for a run with checkpoints"):
            cli("evaluate", data=sample_data, run=sample_evaluation, out=tmp_path, **flags)


def test_evaluating_published_location_reproduces_report(cli, sample_data, sample_evaluation, sample_export, tmp_path):
    report = cli("report", evaluation=sample_evaluation, export=sample_export, out=tmp_path / "report")
    cli("publish", export=sample_export, report=tmp_path / "report", to=tmp_path / "stable")
    evaluation = cli("evaluate", data=sample_data, run=tmp_path / "stable", out=tmp_path / "evaluation")
    assert (evaluation.accuracy, evaluation.find_differences(report)) == (report.accuracy, [])


def test_metrics_exclude_training_images(cli, run_training, tmp_path):
    base_data = prepare_noise_data(tmp_path / "first", train=range(10), validation=range(10, 14), test=range(14, 20))
    tuning_data = prepare_noise_data(
        tmp_path / "second", train=range(20, 30), validation=range(30, 34), test=range(34, 40)
    )
    resplit_data = prepare_noise_data(
        tmp_path / "resplit", train=range(40, 50), validation=range(8, 12), test=[*range(4), *range(14, 22)]
    )
    overrides = ["model=mlp", "steps=2", "batch_size=4"]
    run_training(*overrides, data=base_data, out="base")
    run_training(*overrides, f"init.weights={tmp_path / 'base'}", data=tuning_data, out="tuned")
    cli("export", model=tmp_path / "tuned", out=tmp_path / "export")
    excluded_counts = {"base": 4, "tuned": 6, "export": 6, "export/model.onnx": 6, "export/model.pt2": 6}
    for model, excluded_count in excluded_counts.items():
        result = cli(
            "evaluate", data=resplit_data, run=tmp_path / model, out=tmp_path / "evaluations" / model.replace("/", "-")
        )
        assert (result.count, result.left_out) == (12 - excluded_count, excluded_count)
        assert f"trained on {excluded_count} of the test images" in result.warnings[0]

    evaluations, attacks = (
        [tmp_path / kind / model for model in ("base", "tuned")] for kind in ("evaluations", "attacks")
    )
    for evaluation, attack in zip(evaluations, attacks, strict=True):
        result = cli("attack", data=resplit_data, model=evaluation, attack="fgsm", out=attack)
    assert (result.count, result.left_out) == (6, 6)
    comparison = cli("compare", data=resplit_data, evaluations=evaluations, attacks=attacks, out=tmp_path / "compare")
    assert comparison.left_out == 6

    leaked_data = prepare_noise_data(tmp_path / "leaked", train=range(40, 50), test=range(4))
    with pytest.raises(InputError, match="trained on all 4 test images"):
        cli("evaluate", data=leaked_data, run=tmp_path / "base", out=tmp_path / "rejected")


def test_model_with_unknown_training_images_requires_assume_unseen_on_other_data(cli, tmp_path):
    stored_result = json.loads((FORMAT_1_DIRECTORY / "prepare/result.json").read_text())
    classes, image_size = stored_result["classes"], stored_result["image_shape"][1]
    data = prepare_noise_data(tmp_path / "data", classes, image_size, train=range(9), test=range(9, 15))
    flags = {"data": data, "run": FORMAT_1_DIRECTORY / "export", "out": tmp_path / "evaluation"}
    with pytest.raises(InputError, match="--assume-unseen"):
        cli("evaluate", **flags)
    assert cli("evaluate", assume_unseen=True, **flags).count == 6
