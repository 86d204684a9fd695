"""Artifacts as release 0.2.0 stored them. They are never regenerated, because every later release must read them.

The source is `images.tar.gz`, which is synthetic. The models of `train` and of the best trial of `tune` were each
evaluated, attacked and exported. `publish` holds them as versions 1 and 2, and was then rolled back to version 1.
The `interrupted-*` outputs were written by processes that were killed.
"""

import csv
import json
import shutil

import pytest
import torch

from tests.fakes.model_versions import read_served_version
from tests.fixtures.artifacts import read_all_files, read_result_files
from tests.fixtures.commands import REPOSITORY_ROOT, load_final_checkpoint
from trainyard.errors import TrainyardError
from trainyard.storage import parse_storage_path

FORMAT_2_DIRECTORY = REPOSITORY_ROOT / "tests/fixtures/formats/2"
DATA_DIRECTORY = FORMAT_2_DIRECTORY / "prepare"
OUTPUT_NAMES = sorted(
    str(path.parent.relative_to(FORMAT_2_DIRECTORY)) for path in FORMAT_2_DIRECTORY.rglob("result.json")
)
EPSILONS = "2/255,8/255"


def read_result(name):
    return json.loads((FORMAT_2_DIRECTORY / name / "result.json").read_bytes())


def read_csv(path):
    with path.open(encoding="utf-8", newline="") as stream:
        return list(csv.DictReader(stream))


def get_robust_counts(result):
    return [entry["robust_correct"] for entry in result["results"]]


@pytest.fixture
def copy_output(tmp_path):
    """A function that copies a stored output to `tmp_path`, so that a test can modify the copy."""
    return lambda name: shutil.copytree(FORMAT_2_DIRECTORY / name, tmp_path / name)


@pytest.mark.parametrize("name", OUTPUT_NAMES)
def test_every_listed_file_matches_its_digest(name):
    assert read_result(name)["format"] == 2
    assert read_result_files(parse_storage_path(FORMAT_2_DIRECTORY / name)).keys() == read_result(name)["files"].keys()


@pytest.mark.parametrize(
    ("model", "evaluation"),
    [
        ("train", "evaluate"),
        ("train/checkpoints/step-0000000040.safetensors", "evaluate"),
        ("evaluate", "evaluate"),
        ("export", "evaluate"),
        ("export/model.onnx", "evaluate"),
        ("export/model.pt2", "evaluate"),
        ("publish", "evaluate"),
        ("publish/model/2", "tune-evaluate"),
        ("tune", "tune-evaluate"),
    ],
)
def test_model_reproduces_the_stored_confusion_matrix(cli, tmp_path, model, evaluation):
    result = cli("evaluate", data=DATA_DIRECTORY, model=FORMAT_2_DIRECTORY / model, out=tmp_path)
    assert result.confusion == read_result(evaluation)["confusion"]


def test_prepare_over_the_stored_output_keeps_the_splits(cli, copy_output):
    flags = {"dataset": "folder", "source": FORMAT_2_DIRECTORY / "images.tar.gz", "test": 0.3, "validation": 0.2}
    result = cli("prepare", **flags, out=copy_output("prepare"))
    expected = read_result("prepare")
    assert result.classes == expected["classes"]
    for split in ("train", "validation", "test"):
        assert result.files[f"{split}-00000.safetensors"] == expected["files"][f"{split}-00000.safetensors"]


@pytest.mark.parametrize(("name", "step"), [("train", 36), ("interrupted-train", 2)])
def test_training_resumes_to_the_stored_weights(cli, copy_output, capsys, name, step):
    run_directory = copy_output(name)
    for file_name in ("result.json", "checkpoints/step-0000000040.safetensors"):
        (run_directory / file_name).unlink(missing_ok=True)
    cli("train", data=DATA_DIRECTORY, recipe=FORMAT_2_DIRECTORY / "recipe.yaml", out=run_directory)
    assert f"resuming from step {step}" in capsys.readouterr().err
    # Rounding depends on the CPU and on the version of PyTorch.
    torch.testing.assert_close(
        load_final_checkpoint(run_directory).tensors,
        load_final_checkpoint(FORMAT_2_DIRECTORY / "train").tensors,
        atol=1e-3,
        rtol=1e-3,
    )


def test_tune_reuses_the_stored_trials(cli, copy_output):
    output_directory = copy_output("tune")
    flags = {
        "recipe": FORMAT_2_DIRECTORY / "recipe.yaml",
        "search": "optimizer.lr=0.03,0.1",
        "set": "checkpoint_every=40",
    }
    cli("tune", data=DATA_DIRECTORY, **flags, out=output_directory)
    checkpoints = [path.relative_to(output_directory) for path in output_directory.glob("trials/*/checkpoints/*")]
    assert len(checkpoints) == 2
    links = [
        json.loads((root / "run-link.json").read_text()) for root in (output_directory, FORMAT_2_DIRECTORY / "tune")
    ]
    assert links[0]["location"] == links[1]["location"]
    for name in checkpoints:
        assert (output_directory / name).read_bytes() == (FORMAT_2_DIRECTORY / "tune" / name).read_bytes()


def test_interrupted_attack_resumes_to_the_stored_result(cli, copy_output, capsys):
    result = cli(
        "attack",
        data=DATA_DIRECTORY,
        model=FORMAT_2_DIRECTORY / "evaluate",
        epsilon=EPSILONS,
        out=copy_output("interrupted-attack"),
    )
    assert "resuming the attack" in capsys.readouterr().err
    assert get_robust_counts(result.model_dump()) == get_robust_counts(read_result("attack"))


def test_adversarial_examples_replay_to_the_stored_result(cli, tmp_path):
    result = cli(
        "attack",
        data=DATA_DIRECTORY,
        model=FORMAT_2_DIRECTORY / "export",
        replay=FORMAT_2_DIRECTORY / "attack",
        out=tmp_path,
    )
    assert get_robust_counts(result.model_dump()) == get_robust_counts(read_result("attack"))


def test_predict_reproduces_the_stored_predictions(cli, copy_output):
    output_directory = copy_output("predict")
    cli("predict", FORMAT_2_DIRECTORY / "images.tar.gz", model=FORMAT_2_DIRECTORY / "publish", out=output_directory)
    actual, expected = (
        read_csv(path / "predictions.csv") for path in (output_directory, FORMAT_2_DIRECTORY / "predict")
    )
    assert [row["label"] for row in actual] == [row["label"] for row in expected]
    assert [float(row["probability"]) for row in actual] == pytest.approx(
        [float(row["probability"]) for row in expected], abs=1e-3
    )


def test_report_compares_the_stored_results_with_the_stored_baseline(cli, tmp_path):
    inputs = {"evaluation": "tune-evaluate", "attack": "tune-attack", "export": "tune-export", "baseline": "baseline"}
    flags = {flag: FORMAT_2_DIRECTORY / name for flag, name in inputs.items()}
    result = cli("report", **flags, min_robust_accuracy=0.01, out=tmp_path)  # the threshold enables the attack rows
    expected = read_result("report")
    assert (result.accuracy, result.passed) == (expected["accuracy"], True)

    def select_rule_independent_fields(comparison):
        """Omit the p-values and the list of classes, which depend on the decision rule of each format."""
        rows = [comparison["overall"], *comparison["attacks"]]
        return (
            [comparison["production"][key] for key in ("location", "version", "date")],
            comparison["production"]["identity"]["weights"],
            [[row[key] for key in ("name", "count", "kept", "lost", "gained", "worse")] for row in rows],
            [comparison[key] for key in ("same_model", "worse_classes", "objections", "gaps", "notes")],
        )

    comparison = result.comparison.model_dump(mode="json")
    assert select_rule_independent_fields(comparison) == select_rule_independent_fields(expected["comparison"])


def test_compare_reads_the_stored_results(cli, copy_output):
    evaluations, attacks = (
        [FORMAT_2_DIRECTORY / step, FORMAT_2_DIRECTORY / f"tune-{step}"] for step in ("evaluate", "attack")
    )
    result = cli("compare", data=DATA_DIRECTORY, evaluations=evaluations, attacks=attacks, out=copy_output("compare"))
    expected = read_result("compare")
    assert [model.accuracy for model in result.contenders] == [model["accuracy"] for model in expected["contenders"]]
    assert result.model_dump(mode="json")["transfer"] == expected["transfer"]


def test_stored_reports_pass_the_gate_and_publish(cli, tmp_path):
    for version, (export, report) in enumerate([("export", "first-report"), ("tune-export", "report")], start=1):
        cli("gate", report=FORMAT_2_DIRECTORY / report)
        result = cli("publish", export=FORMAT_2_DIRECTORY / export, report=FORMAT_2_DIRECTORY / report, to=tmp_path)
        assert result.version == version
        assert (
            json.loads((tmp_path / result.folder / "result.json").read_text())["files"].items()
            >= read_result(export)["files"].items()
        )


def test_published_location_keeps_its_history(cli, capsys):
    cli("versions", of=FORMAT_2_DIRECTORY / "publish")
    first_row, second_row = capsys.readouterr().out.splitlines()[1:3]
    assert first_row.split()[:2] == ["1", "current"]
    assert second_row.split()[:3] == ["2", "rolled", "back"]


def test_rolled_back_model_is_not_published_again(cli, copy_output):
    production = copy_output("publish")
    with pytest.raises(TrainyardError, match="rolled back"):
        cli("publish", export=FORMAT_2_DIRECTORY / "tune-export", report=FORMAT_2_DIRECTORY / "report", to=production)
    assert read_all_files(parse_storage_path(production)) == read_all_files(
        parse_storage_path(FORMAT_2_DIRECTORY / "publish")
    )


def test_rollback_switches_to_a_stored_version(cli, copy_output):
    production = copy_output("publish")
    assert cli("rollback", to=production, version=2).version == 2
    assert read_served_version(parse_storage_path(production)) == 2
    assert (production / "model/2/model.onnx").read_bytes() == (
        FORMAT_2_DIRECTORY / "tune-export/model.onnx"
    ).read_bytes()


def test_publish_adds_a_version_and_keeps_the_stored_ones(cli, copy_output, tmp_path):
    production = copy_output("publish")
    cli(
        "train",
        data=DATA_DIRECTORY,
        recipe=FORMAT_2_DIRECTORY / "recipe.yaml",
        set=["seed=1", "steps=120"],
        out=tmp_path / "run",
    )
    cli("evaluate", data=DATA_DIRECTORY, run=tmp_path / "run", out=tmp_path / "evaluation")
    cli("export", model=tmp_path / "evaluation", out=tmp_path / "export")
    cli("baseline", "--skip-attack", data=DATA_DIRECTORY, production=production, out=tmp_path / "baseline")
    cli("report", evaluation=tmp_path / "evaluation", baseline=tmp_path / "baseline", out=tmp_path / "report")
    assert cli("publish", export=tmp_path / "export", report=tmp_path / "report", to=production).version == 3
    for version in ("model/1", "model/2"):
        assert read_all_files(parse_storage_path(production / version)) == read_all_files(
            parse_storage_path(FORMAT_2_DIRECTORY / "publish" / version)
        )
