"""Balanced accuracy, the selection metric, and early stopping."""

import shutil

import pytest
import torch

from tests.fixtures.commands import assert_same_state, list_checkpoint_steps, load_final_checkpoint
from tests.fixtures.training_builders import build_test_session, capture_checkpoint
from trainyard.data.prepared_dataset import PreparedDataset
from trainyard.errors import InputError
from trainyard.models.checkpoints.reader import RunReader
from trainyard.models.loading.loader import restore_module
from trainyard.schemas.recipes import load_recipe
from trainyard.schemas.results.training import CurvePoint
from trainyard.schemas.settings.parsing import parse_pairs
from trainyard.storage import parse_storage_path
from trainyard.training.monitor import Validator
from trainyard.training.worker_group import WorkerGroup

#: The maximum first occurs at step 6, between two scheduled checkpoints, and step 8 ties with it.
BALANCED_ACCURACY_BY_STEP = {2: 0.2, 4: 0.1, 6: 0.5, 8: 0.5, 10: 0.3, 12: 0.4}
EARLY_STOPPING = ["steps=100000", "checkpoint_every=5", "validate_every=2", "patience=3", "select_by=balanced"]


@pytest.fixture
def fake_validation(monkeypatch):
    """Make accuracy increase monotonically, while balanced accuracy follows `BALANCED_ACCURACY_BY_STEP`."""

    def compute_metrics(validator, _group):
        step = validator._trainer.step
        return CurvePoint(step=step, loss=1, accuracy=step / 100, balanced_accuracy=BALANCED_ACCURACY_BY_STEP[step])

    monkeypatch.setattr(Validator, "compute_metrics", compute_metrics)


def test_balanced_accuracy_is_mean_recall_of_present_classes(sample_data, tmp_path):
    session = build_test_session(sample_data, tmp_path, "shards=3")
    dataset = PreparedDataset(parse_storage_path(sample_data))
    validator = Validator(session.trainer, dataset)
    validator._image_count = 17  # small enough that some classes are rare and others are absent
    for _ in range(12):
        session.trainer.train_step(WorkerGroup())
    images, labels = map(torch.from_numpy, dataset.load_splits("validation", limit=17))
    is_correct = restore_module(None, capture_checkpoint(session), "the test")(images / 255).argmax(1) == labels
    recalls = [float(is_correct[labels == label].double().mean()) for label in labels.unique()]

    metrics = validator.compute_metrics(WorkerGroup())

    assert metrics.balanced_accuracy == pytest.approx(sum(recalls) / len(recalls))
    assert metrics.balanced_accuracy != metrics.accuracy == int(is_correct.sum()) / 17


@pytest.mark.parametrize(
    ("overrides", "expected_metric"),
    [
        ([], "accuracy"),
        (["balance=sampling"], "balanced"),
        (["balance=sampling", "select_by=accuracy"], "accuracy"),
        (["balance=sampling", "adversary.method=pgd"], "robustness"),
    ],
)
def test_selection_metric_follows_from_recipe(overrides, expected_metric):
    assert load_recipe("sample", parse_pairs(overrides)).selection_metric == expected_metric


@pytest.mark.usefixtures("fake_validation")
def test_retention_result_and_reader_use_selection_metric(run_training, tmp_path):
    result = run_training("checkpoint_every=2", "keep=1", "select_by=balanced")
    assert result.checkpoints == [8, 12]
    assert (result.best_step, result.best_validation, result.selected_by) == (8, 0.5, "balanced validation")
    assert RunReader(parse_storage_path(tmp_path / "run")).read_best_checkpoint().metadata.step == 8


def test_selection_by_robustness_works_without_adversarial_training(run_training):
    assert run_training("select_by=robustness", "steps=2").selected_by == "robust validation"


@pytest.mark.usefixtures("fake_validation")
def test_early_stopped_run_is_complete_and_saves_best_step(run_training, tmp_path):
    result = run_training(*EARLY_STOPPING)
    assert (result.steps, result.stopped_early, result.best_step) == (12, True, 6)
    assert result.checkpoints == [2, 5, 6, 10, 12]
    assert load_final_checkpoint(tmp_path / "run").metadata.history.training[-1].step == 12
    assert run_training(*EARLY_STOPPING) == result


@pytest.mark.usefixtures("fake_validation")
@pytest.mark.parametrize("last_stored_step", [5, 10, 12])
def test_resumed_run_stops_early_at_same_step(run_training, tmp_path, last_stored_step):
    run_training(*EARLY_STOPPING, out="reference")
    run_directory = shutil.copytree(tmp_path / "reference", tmp_path / "run")
    (run_directory / "result.json").unlink()
    for step in list_checkpoint_steps(run_directory):
        if step > last_stored_step:
            (run_directory / f"checkpoints/step-{step:010}.safetensors").unlink()
    with pytest.raises(InputError, match="validate_every was 2 and is now 3"):
        run_training(*EARLY_STOPPING, "validate_every=3")
    assert run_training(*EARLY_STOPPING).checkpoints == list_checkpoint_steps(tmp_path / "reference")
    assert_same_state(tmp_path / "reference", run_directory)


def test_patience_and_select_by_require_validation_split(run_training, cli, tmp_path):
    with pytest.raises(InputError, match="set train_on=train"):
        run_training("patience=2", "train_on=all")
    cli("prepare", dataset="sample", validation=0, out=tmp_path / "data")
    with pytest.raises(InputError, match="prepared without one"):
        run_training("select_by=balanced", data=tmp_path / "data")
