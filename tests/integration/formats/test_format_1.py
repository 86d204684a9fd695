"""Backward compatibility with storage format 1. The fixtures are never regenerated: every release must read them."""

import json
import shutil

import pytest
import torch

from tests.fixtures.commands import REPOSITORY_ROOT, load_final_checkpoint

FORMAT_1_DIRECTORY = REPOSITORY_ROOT / "tests/fixtures/formats/1"
DATA_DIRECTORY = FORMAT_1_DIRECTORY / "prepare"
EXPORT_DIRECTORY = FORMAT_1_DIRECTORY / "export"
ATTACK_DIRECTORY = FORMAT_1_DIRECTORY / "attack"


def read_result(step_name):
    return json.loads((FORMAT_1_DIRECTORY / step_name / "result.json").read_text())


@pytest.mark.parametrize(
    "model", ["train", "evaluate", "export", "publish", "train/checkpoints/step-0000000040.safetensors"]
)
def test_model_reproduces_the_stored_confusion_matrix_and_digests(cli, tmp_path, model):
    result = cli("evaluate", data=DATA_DIRECTORY, model=FORMAT_1_DIRECTORY / model, out=tmp_path)
    expected = read_result("evaluate")
    assert (result.confusion, result.inputs) == (expected["confusion"], expected["inputs"])


def test_training_resumes_to_the_stored_weights(cli, tmp_path, capsys):
    run_directory = shutil.copytree(FORMAT_1_DIRECTORY / "train", tmp_path / "run")
    for file_name in ("result.json", "checkpoints/step-0000000040.safetensors"):
        (run_directory / file_name).unlink()
    cli("train", data=DATA_DIRECTORY, recipe=FORMAT_1_DIRECTORY / "recipe.yaml", out=run_directory)
    assert "resuming from step 36" in capsys.readouterr().err
    actual, expected = load_final_checkpoint(run_directory), load_final_checkpoint(FORMAT_1_DIRECTORY / "train")
    torch.testing.assert_close(actual.tensors, expected.tensors, atol=1e-3, rtol=1e-3)


def test_adversarial_examples_replay_to_the_stored_result(cli, tmp_path):
    result = cli("attack", data=DATA_DIRECTORY, model=EXPORT_DIRECTORY, replay=ATTACK_DIRECTORY, out=tmp_path)
    expected_counts = [entry["robust_correct"] for entry in read_result("attack")["results"]]
    assert [entry.robust_correct for entry in result.results] == expected_counts


def test_stored_results_can_be_reported_and_published(cli, tmp_path):
    inputs = {"evaluation": FORMAT_1_DIRECTORY / "evaluate", "attack": ATTACK_DIRECTORY, "export": EXPORT_DIRECTORY}
    assert cli("report", **inputs, out=tmp_path / "report").accuracy == read_result("report")["accuracy"]
    published = cli("publish", export=EXPORT_DIRECTORY, report=FORMAT_1_DIRECTORY / "report", to=tmp_path / "stable")
    version = json.loads((tmp_path / "stable" / published.folder / "result.json").read_text())
    assert version["files"].items() >= (read_result("export")["files"] | read_result("report")["files"]).items()


@pytest.mark.parametrize("is_interrupted", [False, True], ids=["finished", "interrupted"])
def test_overwriting_a_stored_output_leaves_no_stale_files(cli, tmp_path, is_interrupted):
    output_directory = shutil.copytree(ATTACK_DIRECTORY, tmp_path / "attack")
    if is_interrupted:  # An interrupted attack leaves a progress file, and no result.
        (output_directory / "result.json").rename(output_directory / "unfinished-attack-0.safetensors")
    result = cli("attack", data=DATA_DIRECTORY, model=EXPORT_DIRECTORY, attack="fgsm", out=output_directory)
    assert sorted(path.name for path in output_directory.glob("[!.]*")) == sorted([*result.files, "result.json"])
