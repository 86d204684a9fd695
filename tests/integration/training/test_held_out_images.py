"""Validation, tuning and calibration use only images that neither a run nor its initial weights were trained on."""

import json
import shutil

import numpy as np
import pytest
import safetensors.torch
from PIL import Image

from tests.fixtures.commands import assert_same_state, load_final_checkpoint, run_command
from tests.fixtures.training_builders import simulate_interruption
from trainyard.errors import InputError
from trainyard.evaluation.data_leakage import NO_TRAINING_RECORD_WARNING
from trainyard.models.checkpoints.serialization import deserialize_checkpoint
from trainyard.models.state_dict import NETWORK_PREFIX
from trainyard.steps import train_runner

OVERRIDES = ["model.hidden=4", "steps=4", "batch_size=8", "checkpoint_every=2", "validate_every=2"]
SPLIT_SIZES = {"train": 24, "validation": 16, "test": 8}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("noise")
    generator = np.random.default_rng(0)
    for split, image_count in SPLIT_SIZES.items():
        for index in range(image_count):
            directory = root / "images" / split / "ab"[index % 2]
            directory.mkdir(parents=True, exist_ok=True)
            Image.fromarray(generator.integers(256, size=(4, 4, 3), dtype=np.uint8)).save(directory / f"{index}.png")
    run_command("prepare", dataset="folder", source=root / "images", out=root / "data")
    return root / "data"


@pytest.fixture
def train_model(data, tmp_path, monkeypatch):
    """A function that trains into `out`, relative to `tmp_path`. trainyard 0.2 had `calibration_images=0`."""
    monkeypatch.chdir(tmp_path)

    def run_train(out, *overrides, calibration_images=train_runner.CALIBRATION_IMAGE_COUNT):
        monkeypatch.setattr(train_runner, "CALIBRATION_IMAGE_COUNT", calibration_images)
        return run_command("train", data=data, recipe="mlp", set=[*OVERRIDES, *overrides], out=out)

    return run_train


def tune_from(weights, data):
    overrides = [*OVERRIDES, f"init.weights={weights}"]
    return run_command("tune", data=data, recipe="mlp", set=overrides, search="optimizer.lr=0.01,0.1", out="tuned")


def rewrite_as_previous_release(run_directory):
    """Give a run's checkpoints a perfect first validation on the whole split, as a leaking warm start recorded it."""
    for path in (run_directory / "checkpoints").iterdir():
        checkpoint = deserialize_checkpoint(path.read_bytes(), path)
        history = checkpoint.metadata.history
        validation = [history.validation[0].model_copy(update={"accuracy": 1.0}), *history.validation[1:]]
        history = history.model_copy(update={"validation": validation, "validation_images": None})
        path.write_bytes(checkpoint.with_metadata(history=history).to_bytes())


@pytest.mark.parametrize(("calibration_images", "expected_count"), [(500, 16), (6, 6)])
def test_train_on_all_withholds_images_for_calibration(cli, data, train_model, calibration_images, expected_count):
    training = train_model("run", "train_on=all", calibration_images=calibration_images)
    result = cli("evaluate", data=data, run="run", out="evaluation")
    assert (training.validation_accuracy, result.selected_by) == (None, "last")
    assert (result.calibration.fitted_on, result.warnings) == (expected_count, [])


def test_run_of_previous_release_resumes_on_all_images(cli, data, train_model, tmp_path):
    train_model("expected", "train_on=all", calibration_images=0)
    simulate_interruption(shutil.copytree("expected", tmp_path / "run"))
    identity = json.loads((tmp_path / "run/run.json").read_text())
    del identity["calibration_images"]
    (tmp_path / "run/run.json").write_text(json.dumps(identity))
    train_model("run", "train_on=all")

    assert_same_state("run", "expected")
    result = cli("evaluate", data=data, run="run", out="evaluation")
    assert result.calibration.fitted_on == 0
    assert "not calibrated" in result.warnings[0]


def test_chain_of_warm_starts_validates_on_the_unseen_images(cli, data, train_model, tmp_path):
    train_model("first", "train_on=all", calibration_images=6)
    train_model("second", "init.weights=first")
    result = train_model("third", "init.weights=second")
    assert result.validation_images == 6
    assert result.warnings == ["The model was trained on 10 of the validation images, so they were excluded."]

    # With precision=fp32, evaluate computes the validation metrics again.
    evaluation = cli("evaluate", data=data, run="third", precision="fp32", out="evaluation")
    recorded_losses = [point.loss for point in evaluation.history.validation]
    assert [metrics.validation_loss for metrics in evaluation.checkpoints] == pytest.approx(recorded_losses, abs=0.02)
    assert evaluation.calibration.fitted_on == 6
    tuning = tune_from("second", data)
    assert (tuning.validation_images, tuning.warnings) == (6, result.warnings)

    simulate_interruption(shutil.copytree("third", tmp_path / "resumed"))
    shutil.rmtree("second")
    assert train_model("resumed", "init.weights=second").validation_images == 6
    assert_same_state("resumed", "third")


def test_nothing_is_selected_when_the_initial_weights_saw_every_validation_image(cli, data, train_model):
    train_model("first", "train_on=all", calibration_images=0)
    result = train_model("second", "init.weights=first")
    assert (result.selected_by, result.validation_accuracy) == ("last", None)
    assert result.warnings == ["The model was trained on all 16 validation images, so they were excluded."]
    assert cli("evaluate", data=data, run="second", out="evaluation").selected_by == "last"
    with pytest.raises(InputError, match="was trained on all 16 of them"):
        train_model("stopped", "init.weights=first", "patience=1")
    with pytest.raises(InputError, match="was trained on all 16 of them"):
        tune_from("first", data)


def test_leaked_validation_of_previous_release_is_discarded(cli, data, train_model, tmp_path):
    train_model("first", "train_on=all", calibration_images=6)
    train_model("run", "init.weights=first")
    rewrite_as_previous_release(tmp_path / "run")
    result = cli("evaluate", data=data, run="run", out="evaluation")
    assert result.checkpoints[0].validation_accuracy < 1
    simulate_interruption(tmp_path / "run")
    assert train_model("run", "init.weights=first").best_validation < 1


def test_unknown_training_images_are_reported_through_warm_starts(cli, data, train_model):
    assert train_model("first").warnings == []
    tensors = load_final_checkpoint("first").model_tensors
    network_tensors = {name: tensor for name, tensor in tensors.items() if name.startswith(NETWORK_PREFIX)}
    state_dict = {name.removeprefix(NETWORK_PREFIX): tensor for name, tensor in network_tensors.items()}
    safetensors.torch.save_file(state_dict, "weights.safetensors")
    results = [
        train_model("second", "init.weights=weights.safetensors"),
        train_model("third", "init.weights=second"),
        tune_from("third", data),
        cli("evaluate", data=data, run="third", out="evaluation"),
        cli("attack", data=data, model="evaluation", attack="fgsm", out="attack"),
        cli("compare", data=data, evaluations="evaluation", attacks="attack", out="comparison").contenders[0],
    ]
    assert [result.warnings.count(NO_TRAINING_RECORD_WARNING) for result in results] == [1] * len(results)
