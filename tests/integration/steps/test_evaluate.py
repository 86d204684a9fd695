"""Tests the evaluate step, its checkpoint selection, and the low-precision evaluator."""

import json
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.nn import functional

from tests.fakes.gpu.install import simulate
from tests.fixtures import cifar, networks
from tests.fixtures.commands import (
    QUICK_TRAINING_OVERRIDES,
    REPOSITORY_ROOT,
    list_checkpoint_steps,
    start_command,
    wait_for_condition,
)
from trainyard.data import prepared_dataset
from trainyard.data.prepared_dataset import PreparedDataset
from trainyard.errors import InputError, TrainyardError
from trainyard.evaluation import sweep
from trainyard.evaluation.evaluator import Evaluator
from trainyard.evaluation.sweep import CheckpointSweep, detect_catastrophic_overfitting, select_checkpoint_steps
from trainyard.models.checkpoints.layout import CHECKPOINT_FILES
from trainyard.models.loading.loader import load_model_for_dataset, restore_module
from trainyard.schemas.results.evaluation import CheckpointMetrics, EvaluateResult
from trainyard.schemas.results.predictions import read_stored_predictions
from trainyard.schemas.settings.model_steps import ModelSettings
from trainyard.storage import parse_storage_path
from trainyard.storage.reader import ArtifactReader

TINY_NETWORK = "tests.fixtures.networks:build_tiny_cnn"
FORMAT_1_DIRECTORY = REPOSITORY_ROOT / "tests/fixtures/formats/1"
CPU = torch.device("cpu")


@pytest.fixture
def run_evaluate(cli, sample_data, sample_run, tmp_path):
    default_flags = {"data": sample_data, "run": sample_run, "out": tmp_path / "evaluation"}
    return lambda **flags: cli("evaluate", **default_flags | flags)


@pytest.fixture
def sample_dataset(sample_data):
    return PreparedDataset(parse_storage_path(sample_data))


@pytest.fixture
def multi_file_data(cli, tmp_path, monkeypatch):
    """The sample dataset, prepared with 70 images per file so that streaming reads several chunks."""
    monkeypatch.setattr(prepared_dataset, "DATA_FILE_BYTES", 70 * 3072)
    cli("prepare", dataset="sample", out=tmp_path / "data")
    return tmp_path / "data"


def load_checkpoint_module(run_directory, step, dataset):
    checkpoint_path = run_directory / CHECKPOINT_FILES.format_name(step)
    return load_model_for_dataset(str(checkpoint_path), ModelSettings(), dataset.metadata).module


def find_best_step(checkpoint_metrics, metric_name):
    """Return the step with the highest `metric_name`. The later step wins a tie."""
    return max((getattr(metrics, metric_name), metrics.step) for metrics in checkpoint_metrics)[1]


def test_sweep_matches_fp32_reference_for_prime_image_count(run_evaluate, sample_dataset, sample_run, tmp_path):
    result = run_evaluate(limit=499, top_k=3)
    images, labels = map(torch.from_numpy, sample_dataset.load_splits("test", limit=499))
    for metrics in result.checkpoints:
        logits = load_checkpoint_module(sample_run, metrics.step, sample_dataset)(images / 255).detach()
        assert metrics.test_accuracy == (logits.argmax(1) == labels).sum().item() / 499
        assert metrics.test_top_k_accuracy == (logits.topk(3).indices == labels[:, None]).sum().item() / 499
        assert metrics.test_loss == pytest.approx(functional.cross_entropy(logits, labels).item(), rel=0.02)
    assert [sum(row) for row in result.confusion] == labels.bincount().tolist()
    assert sum(row[label] for label, row in enumerate(result.confusion)) / 499 == result.accuracy
    assert result.selected_step == find_best_step(result.checkpoints, "validation_accuracy")
    events = EventAccumulator(str(tmp_path / "evaluation/tensorboard")).Reload()
    assert [event.step for event in events.Scalars("sweep/test_accuracy")] == [40, 80, 120, 160]


@pytest.mark.parametrize("max_cached_bytes", [0, sweep.MAX_CACHED_SPLIT_BYTES["cpu"]], ids=["streamed", "cached"])
def test_confusion_matrix_matches_fp32_for_near_ties_between_incorrect_classes(
    run_evaluate, multi_file_data, monkeypatch, max_cached_bytes
):
    monkeypatch.setitem(sweep.MAX_CACHED_SPLIT_BYTES, "cpu", max_cached_bytes)
    monkeypatch.setattr(sweep, "resolve_inference_dtype", lambda *_: torch.bfloat16)
    images, labels = map(torch.from_numpy, PreparedDataset(parse_storage_path(multi_file_data)).load_splits("test"))
    predicted = networks.build_near_tie_model()(images / 255).argmax(1)
    result = run_evaluate(data=multi_file_data, run="tests.fixtures.networks:build_near_tie_model")
    assert result.confusion == (10 * labels + predicted).bincount(minlength=100).view(10, 10).tolist()


def test_network_with_cached_weights_is_evaluated_with_current_checkpoint(run_evaluate, run_training, tmp_path):
    network = "tests.fixtures.networks:build_caching_model"
    run_training(f"model={network}", "precision=fp32", "validate_every=4")
    flags = {"run": tmp_path / "run", "network": network, "precision": "fp32"}
    all_checkpoints = run_evaluate(checkpoints="all", **flags)
    latest_only = run_evaluate(checkpoints="latest", **flags)
    assert all_checkpoints.checkpoints[-1].test_loss == latest_only.checkpoints[0].test_loss
    assert latest_only.history.validation[-1].loss == pytest.approx(latest_only.checkpoints[0].validation_loss)


def test_checkpoint_from_different_model_is_rejected(run_evaluate, run_training, sample_run, tmp_path):
    run_training("model=resnet", "model.depth=8", "model.leak=0.5", "steps=1", out="other")
    mixed_run = shutil.copytree(sample_run, tmp_path / "mixed")
    (mixed_run / "result.json").unlink()
    shutil.copy(tmp_path / "other" / CHECKPOINT_FILES.format_name(1), mixed_run / CHECKPOINT_FILES.format_name(999))
    with pytest.raises(InputError, match="from a different model"):
        run_evaluate(run=mixed_run, limit=2)


def test_streamed_split_matches_cached_split(run_evaluate, multi_file_data, monkeypatch):
    cached = run_evaluate(data=multi_file_data, checkpoints="latest")
    monkeypatch.setitem(sweep.MAX_CACHED_SPLIT_BYTES, "cpu", 0)
    assert run_evaluate(data=multi_file_data, checkpoints="latest").confusion == cached.confusion


@given(st.integers(0, 1000), st.integers(2, 12), st.integers(1, 300), st.booleans())
def test_bf16_evaluator_matches_fp32_counts(seed, class_count, image_count, optimize_model):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(32, class_count)).eval()
    images = torch.randint(256, (image_count, 3, 4, 4), dtype=torch.uint8)
    labels = torch.randint(class_count, (image_count,))
    bf16 = Evaluator(model, CPU, torch.bfloat16, top_k=2, optimize_model=optimize_model)(images, labels)
    fp32 = Evaluator(model, CPU, torch.float32, top_k=2)(images, labels)
    assert (bf16.correct_count, bf16.top_k_correct_count) == (fp32.correct_count, fp32.top_k_correct_count)
    assert torch.equal(bf16.predicted == labels, fp32.predicted == labels)


def test_evaluator_processes_logits_of_many_classes_in_slices():
    model = nn.Sequential(nn.Flatten(), nn.Linear(3, 22_000)).eval()
    images = torch.rand(700, 3, 1, 1)
    labels = torch.randint(22_000, (700,))
    slice_sizes = []
    metrics = Evaluator(model, CPU, torch.float32).evaluate_chunks(
        [(images, labels)], lambda _images, _labels, logits: slice_sizes.append(len(logits))
    )
    assert slice_sizes == [256, 256, 188]
    assert metrics.predicted.tolist() == model(images).argmax(1).tolist()


def test_confusion_matrix_is_sparse_above_max_dense_classes(run_evaluate, monkeypatch):
    dense = run_evaluate(checkpoints="latest", limit=50)
    monkeypatch.setattr("trainyard.schemas.results.evaluation.MAX_DENSE_CLASSES", 9)
    sparse = run_evaluate(checkpoints="latest", limit=50)
    assert sparse.confusion is None
    assert sparse.confusion_cells == [(*index, count) for index, count in np.ndenumerate(dense.confusion) if count]
    assert sparse.class_accuracy == dense.class_accuracy


def test_format_1_result_derives_metrics_from_confusion_matrix():
    artifact = ArtifactReader.open(parse_storage_path(FORMAT_1_DIRECTORY / "evaluate"), EvaluateResult)
    matrix = np.array(artifact.result.confusion)
    assert artifact.result.balanced_accuracy == pytest.approx(np.mean(matrix.diagonal() / matrix.sum(1)))
    assert artifact.result.class_counts.predicted == matrix.sum(0).tolist()
    assert read_stored_predictions(artifact) is None


def test_recorded_validation_metrics_are_reused(run_evaluate, monkeypatch):
    read_splits = []
    original_read_chunks = CheckpointSweep._read_chunks

    def record_read(self, split, *arguments):
        read_splits.append(split)
        return original_read_chunks(self, split, *arguments)

    monkeypatch.setattr(CheckpointSweep, "_read_chunks", record_read)
    reused = run_evaluate()
    assert read_splits.count("validation") == 1  # to fit the temperature
    recomputed = run_evaluate(precision="fp32")
    assert read_splits.count("validation") == 1 + 4
    for name in ("validation_accuracy", "balanced_validation_accuracy", "test_accuracy"):
        expected_values = [getattr(metrics, name) for metrics in recomputed.checkpoints]
        assert [getattr(metrics, name) for metrics in reused.checkpoints] == expected_values
    assert reused.calibration.temperature == pytest.approx(recomputed.calibration.temperature, rel=0.03)


def test_balanced_selection_uses_mean_recall(run_evaluate, sample_dataset, sample_run):
    result = run_evaluate(select_by="balanced", limit=23)
    images, labels = map(torch.from_numpy, sample_dataset.load_splits("validation", limit=23))
    for metrics in result.checkpoints:
        module = load_checkpoint_module(sample_run, metrics.step, sample_dataset)
        is_correct = module(images / 255).argmax(1) == labels
        recalls = [is_correct[labels == label].double().mean() for label in labels.unique()]
        assert metrics.balanced_validation_accuracy == pytest.approx(np.mean(recalls))
    assert result.selected_by == "balanced validation"
    assert result.selected_step == find_best_step(result.checkpoints, "balanced_validation_accuracy")


def test_credentials_in_format_1_sources_are_redacted(cli, tmp_path):
    data_directory = shutil.copytree(FORMAT_1_DIRECTORY / "prepare", tmp_path / "data")
    document = json.loads((data_directory / "result.json").read_text())
    document["settings"]["source"] = ["https://me:hunter2@example.com/pets.zip?token=hunter2", "s3://me:hunter2@pets/a"]
    (data_directory / "result.json").write_text(json.dumps(document))
    result = cli("evaluate", data=data_directory, model=FORMAT_1_DIRECTORY / "export", out=tmp_path / "evaluation")
    assert result.data_sources == ["https://example.com/pets.zip"]


def test_batch_size_is_halved_on_gpu_out_of_memory(run_evaluate):
    flags = {"checkpoints": "latest", "limit": 100, "precision": "fp32"}
    expected = run_evaluate(device="cpu", **flags)
    with simulate() as gpu:
        gpu.largest_tensor = 100 * 3 * 32 * 32 * 4  # the input fits, but the first layer's output does not
        assert run_evaluate(device="cuda", **flags).confusion == expected.confusion


def test_checkpoint_is_restored_on_gpu_with_at_most_two_blocking_copies(sample_run, sample_dataset):
    model = load_model_for_dataset(str(sample_run), ModelSettings(), sample_dataset.metadata)
    with simulate() as gpu:
        module = model.module.to("cuda")
        gpu.reset_counts()
        assert restore_module(module, model.checkpoint, "the checkpoint") is module
        assert gpu.blocking_copies.total() <= 2


def test_evaluate_and_model_loader_select_same_checkpoint_of_adversarial_run(
    run_evaluate, run_training, sample_dataset, tmp_path
):
    run_training("adversary.epsilon=2/255", "validate_every=4")
    result = run_evaluate(run=tmp_path / "run", network=TINY_NETWORK)
    model = load_model_for_dataset(str(tmp_path / "run"), ModelSettings(network=TINY_NETWORK), sample_dataset.metadata)
    assert (result.selected_by, result.model.identity.weights) == ("robust validation", model.identity.weights)


def test_selection_ignores_test_accuracy(run_evaluate):
    """With two images per split, the validation and test splits are likely to favor different checkpoints."""
    result = run_evaluate(limit=2)
    for count, metrics in enumerate(result.checkpoints, 1):
        assert metrics.best_step_so_far == find_best_step(result.checkpoints[:count], "validation_accuracy")
    assert result.selected_by == "validation"


def test_run_trained_on_all_data_selects_last_checkpoint(run_evaluate, run_training, tmp_path):
    run_training("train_on=all", "tta=true")
    result = run_evaluate(run=tmp_path / "run", network=TINY_NETWORK)
    assert (result.selected_by, result.selected_step, result.checkpoints[0].validation_accuracy) == ("last", 12, None)
    assert 0 < result.tta_accuracy < 1


def test_adversarial_run_is_selected_by_robust_accuracy(run_evaluate, run_training, tmp_path):
    run_training("adversary.epsilon=2/255", "steps=40", "checkpoint_every=10")
    result = run_evaluate(run=tmp_path / "run", network=TINY_NETWORK, robust_images=100, limit=100)
    assert result.selected_by == "robust validation"
    assert result.selected_step == find_best_step(result.checkpoints, "robust_validation_accuracy")
    assert all(metrics.robust_validation_accuracy <= metrics.validation_accuracy for metrics in result.checkpoints)


@pytest.mark.parametrize(
    ("robust_accuracies", "expected_warning_count"),
    [([0.2, 0.41, 0.02], 1), ([0.2, 0.41, 0.36], 0), ([0.05, 0.0], 0)],
    ids=["large-drop", "small-drop", "low-peak"],
)
def test_catastrophic_overfitting_is_detected(robust_accuracies, expected_warning_count):
    test_fields = {"test_loss": 0, "test_accuracy": 0, "test_top_k_accuracy": 0}
    checkpoint_metrics = [
        CheckpointMetrics(step=step, robust_validation_accuracy=accuracy, **test_fields)
        for step, accuracy in enumerate(robust_accuracies)
    ]
    warnings = detect_catastrophic_overfitting(checkpoint_metrics)
    assert len(warnings) == expected_warning_count
    assert all("41.0% at step 1 to 2.0% at step 2" in warning for warning in warnings)


@pytest.mark.parametrize(
    ("selector", "expected_steps"),
    [
        ("all", [10, 100, 110]),
        ("latest", [110]),
        ("10", [10]),
        ("step-10", [10]),
        ("step-0000000100.safetensors", [100]),
        ("110, 10", [10, 110]),
        ("*10", [10, 110]),
        ("step-000000011", [110]),
    ],
)
def test_selector_matches_checkpoint_steps(selector, expected_steps):
    assert select_checkpoint_steps([10, 100, 110], selector) == expected_steps


def test_ambiguous_or_unknown_selector_lists_checkpoints(run_evaluate):
    with pytest.raises(InputError, match=r"ambiguous: it matches step-0000000120, step-0000000160$"):
        run_evaluate(checkpoints="step-00000001")
    with pytest.raises(InputError, match="no checkpoint matches '41'; the run has step-0000000040"):
        run_evaluate(checkpoints=41)


def test_follow_evaluates_running_job_and_exits_when_training_finishes(sample_data, tmp_path, monkeypatch):
    throttle_file = tmp_path / "throttle"
    throttle_file.touch()
    monkeypatch.setenv("SLOW_WHILE", str(throttle_file))
    network = "tests.fixtures.networks:build_throttled_network"
    run_directory = tmp_path / "run"
    evaluate_process = start_command(
        "evaluate",
        data=sample_data,
        run=run_directory,
        network=network,
        follow=True,
        limit=20,
        json=True,
        out=tmp_path / "evaluation",
    )
    train_process = start_command(
        "train",
        data=sample_data,
        recipe="sample",
        set=[*QUICK_TRAINING_OVERRIDES, f"model={network}", "steps=400", "checkpoint_every=20"],
        out=run_directory,
    )
    wait_for_condition(lambda: list(tmp_path.glob("evaluation/tensorboard/*")))
    assert train_process.poll() is None
    throttle_file.unlink()
    train_process.communicate()
    result = json.loads(evaluate_process.communicate()[0])
    evaluated_steps = [metrics["step"] for metrics in result["checkpoints"]]
    assert evaluated_steps == list_checkpoint_steps(run_directory) == list(range(20, 401, 20))


def test_follow_fails_on_idle_timeout_or_failed_run(run_evaluate, sample_run, tmp_path):
    run_directory = shutil.copytree(sample_run, tmp_path / "run")
    (run_directory / "result.json").unlink()
    with pytest.raises(TrainyardError, match=r"no file in .* changed within idle_timeout_seconds=0\.1"):
        run_evaluate(run=run_directory, follow=True, idle_timeout_seconds=0.1, limit=5)
    (run_directory / "failure.txt").write_text("the loss diverged")
    with pytest.raises(TrainyardError, match="the run failed: the loss diverged"):
        run_evaluate(run=run_directory, follow=True, limit=5)
    assert not (tmp_path / "evaluation/result.json").exists()


def test_dataset_with_different_class_names_is_rejected(run_evaluate, cli, tmp_path):
    cli("prepare", source=cifar.write_directory(tmp_path / "source", cifar.make_binary_files()), out=tmp_path / "data")
    with pytest.raises(InputError, match="class 0 is 'solid disc' to the model, but 'kind 0' in the data"):
        run_evaluate(data=tmp_path / "data")
