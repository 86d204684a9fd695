"""Tests temperature scaling, and the per-image results that evaluate stores."""

import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.optimize
import torch
from PIL import Image
from torch.nn import functional

from tests.fixtures.color_models import CLASSES
from trainyard.data.prepared_dataset import PreparedDataset
from trainyard.evaluation.calibration import (
    MIN_CALIBRATION_IMAGES,
    TemperatureCalibrator,
    apply_calibration,
    compute_prior_offsets,
    compute_reliability,
    fit_temperature,
)
from trainyard.release.serving.client import Client
from trainyard.schemas.recipes import load_recipe
from trainyard.schemas.results.calibration import TemperatureScaling
from trainyard.schemas.results.evaluation import EvaluateResult
from trainyard.schemas.results.predictions import read_stored_predictions
from trainyard.storage import parse_storage_path
from trainyard.storage.reader import ArtifactReader

RARE_CLASS_OFFSETS = [0, -1, -3]


def sample_logits_and_labels(image_count, temperature, class_count=5):
    """Return random logits, and labels that are sampled from `softmax(logits / temperature)`."""
    generator = torch.Generator().manual_seed(0)
    logits = 2 * torch.randn(image_count, class_count, generator=generator)
    return logits * temperature, torch.multinomial(logits.softmax(1), 1, generator=generator)[:, 0]


def run_calibrator(logits, labels, initial_scale=None, *, may_overlap_training_data=False):
    calibrator = TemperatureCalibrator(logits.shape[1])
    calibrator.add_batch(None, labels, logits)
    return calibrator.fit(initial_scale or TemperatureScaling(), may_overlap_training_data=may_overlap_training_data)


@pytest.mark.parametrize("temperature", [0.05, 0.7, 1, 3, 80])
def test_fitted_temperature_minimizes_cross_entropy(temperature):
    logits, labels = sample_logits_and_labels(4000, temperature)

    def compute_loss(log_temperature):
        return float(functional.cross_entropy(logits.double() / np.exp(log_temperature), labels))

    optimum = scipy.optimize.minimize_scalar(compute_loss, bounds=(-6, 6))
    fitted_temperature = fit_temperature(list(zip(logits.split(1500), labels.split(1500), strict=True)))
    assert fitted_temperature == pytest.approx(np.exp(optimum.x), rel=0.01)
    assert fitted_temperature == pytest.approx(temperature, rel=0.06)


@pytest.mark.parametrize("image_count", [6, 12, 30, 2000])
def test_confidence_is_bounded_without_validation_errors(image_count):
    labels = torch.arange(image_count) % 2
    underconfident_logits = functional.one_hot(labels).float()
    temperature = run_calibrator(underconfident_logits, labels).scale.temperature
    confidence = float(torch.sigmoid(torch.tensor(1 / temperature)))
    assert 0.8 < confidence <= (image_count + 1) / (image_count + 2)
    assert run_calibrator(20 * underconfident_logits, labels).scale.temperature == pytest.approx(1, abs=0.01)


def test_temperature_is_finite_for_constant_or_inverted_logits():
    labels = torch.arange(100) % 2
    assert run_calibrator(torch.zeros(100, 2), labels).scale.temperature == 1
    assert 10 < run_calibrator(-5 * functional.one_hot(labels).float(), labels).scale.temperature <= 1000


def test_too_few_finite_logits_keep_initial_temperature():
    logits, labels = sample_logits_and_labels(MIN_CALIBRATION_IMAGES, 3)
    logits[0, 0] = torch.nan
    initial_scale = TemperatureScaling(temperature=2, fitted=True)
    assert run_calibrator(logits, labels, initial_scale) == (initial_scale, 0)


def test_possible_training_images_never_increase_confidence():
    assert run_calibrator(*sample_logits_and_labels(500, 0.3), may_overlap_training_data=True).scale.temperature == 1
    assert run_calibrator(*sample_logits_and_labels(500, 3), may_overlap_training_data=True).scale.temperature > 2


def test_softmax_outputs_get_same_temperature_as_their_logits():
    logits, labels = sample_logits_and_labels(500, 2)
    result = run_calibrator(logits.softmax(1), labels, TemperatureScaling(scores_are_probabilities=True))
    assert result.scale.temperature == pytest.approx(run_calibrator(logits, labels).scale.temperature, rel=0.01)


def sample_balanced_logits(image_count, shift_fraction):
    """Return logits from which `shift_fraction` of the log prior `RARE_CLASS_OFFSETS` is removed, and their labels."""
    generator = torch.Generator().manual_seed(0)
    offsets = torch.tensor(RARE_CLASS_OFFSETS)
    true_logits = 1.5 * torch.randn(image_count, len(offsets), generator=generator) + offsets
    labels = torch.multinomial(true_logits.softmax(1), 1, generator=generator)[:, 0]
    return 2 * (true_logits - shift_fraction * offsets), labels


@pytest.mark.parametrize("shift_fraction", [0, 0.3, 0.8])
def test_fit_recovers_the_temperature_and_prior_shift_of_a_million_images(shift_fraction):
    logits, labels = sample_balanced_logits(1_000_000, shift_fraction)
    scale, image_count = run_calibrator(logits, labels, TemperatureScaling(logit_offsets=RARE_CLASS_OFFSETS))
    assert (scale.temperature, image_count) == (pytest.approx(2, rel=0.05), 10_000)
    assert scale.logit_offsets == pytest.approx([2 * shift_fraction * value for value in RARE_CLASS_OFFSETS], abs=0.3)
    is_rare = logits.argmax(1) == 2
    probability = apply_calibration(logits[is_rare], scale).softmax(1)[:, 2].mean()
    assert float(probability) == pytest.approx(float((labels[is_rare] == 2).double().mean()), abs=0.03)


@pytest.mark.parametrize("image_count", [6, 30])
def test_few_correct_images_keep_a_separable_rare_class_confident(image_count):
    labels = torch.arange(image_count) % 3
    logits = 6 * functional.one_hot(labels).float()
    scale = run_calibrator(logits, labels, TemperatureScaling(logit_offsets=RARE_CLASS_OFFSETS)).scale
    assert 0.5 < scale.temperature <= 1
    assert 0.9 < apply_calibration(logits, scale).softmax(1)[2, 2] < 0.999


@pytest.mark.parametrize(
    ("overrides", "expected_ratios"),
    [
        ({}, []),
        ({"balance": "scores"}, [1, 1 / 4, 1 / 8]),
        ({"balance": "sampling"}, [1, 1 / 4, 1 / 8]),
        ({"balance": "weights", "class_weights": {"b": 2}}, [1, 1 / 8, 1 / 8]),
        ({"class_weights": {"a": 5}}, [1 / 5, 1, 1]),
    ],
)
def test_prior_offsets_undo_balancing_and_class_weights(overrides, expected_ratios):
    labels = np.repeat([0, 1], [8, 2])  # the third class has no image
    dataset = SimpleNamespace(metadata=SimpleNamespace(classes=["a", "b", "c"]), read_labels=lambda *_: labels)
    offsets = compute_prior_offsets(load_recipe("mlp", overrides), dataset)
    assert np.exp(offsets).tolist() == pytest.approx(expected_ratios, rel=1e-3)


def test_rare_class_has_one_calibrated_probability_in_every_consumer(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    generator = np.random.default_rng(0)
    for name, image_count, mean in (("common", 900, 120), ("rare", 100, 132)):
        Path("images", name).mkdir(parents=True)
        for index, pixels in enumerate(generator.normal(mean, 25, (image_count, 2, 2, 3)).clip(0, 255)):
            Image.fromarray(pixels.astype(np.uint8)).save(f"images/{name}/{index}.png")
    cli("prepare", dataset="folder", source="images", test=0.4, validation=0.3, out="data")
    overrides = ["model.hidden=4", "balance=scores", "standardise=channel", "steps=60", "optimizer.lr=0.02"]
    cli("train", data="data", recipe="mlp", set=overrides, out="run")
    cli("evaluate", data="data", run="run", out="evaluation")
    cli("export", model="evaluation", out="export")
    evaluation = ArtifactReader.open(parse_storage_path("evaluation"), EvaluateResult)
    rows = [row for row in read_stored_predictions(evaluation) if row.label == "rare"]

    precision = np.mean([row.correct for row in rows])
    assert np.mean([row.probability for row in rows]) == pytest.approx(precision, abs=0.1)
    row = min(rows, key=lambda row: row.probability)
    assert row.probability < 0.5  # the label is not the most probable class
    for model in ("evaluation", "export"):
        (prediction,) = cli("predict", f"images/{row.file}", model=model).predictions
        assert (prediction.label, prediction.probability) == ("rare", pytest.approx(row.probability, abs=1e-3))
    shutil.copy(f"images/{row.file}", "export/picture.jpg")
    monkeypatch.chdir("export")
    (script,) = re.findall(r"```python\n(.*?)```", Path("model-card.md").read_text(), re.DOTALL)
    exec(script, namespace := {})
    assert namespace["probability"] == pytest.approx(row.probability, abs=1e-3)
    shutil.copytree(tmp_path / "export", tmp_path / "repository/model/1")
    fake_response = {"versions": ["1"], "outputs": [{"data": namespace["scores"].tolist()}]}
    monkeypatch.setattr(Client, "_send_request", lambda *_: fake_response)
    response = Client("localhost", tmp_path / "repository").classify("picture.jpg")
    assert (response["label"], response["probability"]) == ("rare", pytest.approx(row.probability, abs=1e-3))


def test_calibration_error_weights_each_bin_by_its_count():
    probabilities, correct = torch.tensor([1, 0.92, 0.96, 0.55]), torch.tensor([True, False, True, True])
    metrics = compute_reliability(probabilities, torch.ones(4), correct)
    assert [(confidence_bin.low, confidence_bin.count) for confidence_bin in metrics.bins] == [(0.5, 1), (0.9, 3)]
    assert metrics.error == pytest.approx(3 / 4 * (0.96 - 2 / 3) + 1 / 4 * 0.45)


def test_calibration_reduces_test_error_of_overconfident_model(color_model):
    calibration = color_model.evaluation_result.calibration
    assert calibration.fitted_on == color_model.evaluation_result.data_splits["validation"]
    assert calibration.after.error < calibration.before.error
    assert calibration.after.loss < calibration.before.loss / 2


def test_metrics_match_stored_predictions(color_model):
    rows, result = color_model.predictions, color_model.evaluation_result
    assert [row.true_label for row in rows] == [row.file.partition("/")[0] for row in rows]
    recalls = [np.mean([row.correct for row in rows if row.true_label == name]) for name in result.classes]
    precisions = [np.mean([row.correct for row in rows if row.label == name]) for name in result.classes]
    assert (result.class_accuracy, result.class_precision) == (recalls, precisions)
    assert result.balanced_accuracy == pytest.approx(np.mean(recalls))
    dataset = PreparedDataset(parse_storage_path(color_model.data))
    assert [int(row.digest, 16) for row in rows] == dataset.read_digests("test")[:, 0].tolist()
    assert (result.classes, result.data_sources) == (CLASSES, [str(color_model.images)])


def test_most_confident_misclassifications_are_stored_with_images(color_model):
    mistakes = color_model.evaluation_result.mistakes
    incorrect_rows = sorted(
        (row for row in color_model.predictions if not row.correct), key=lambda row: -row.probability
    )
    assert [mistake.file for mistake in mistakes] == [row.file for row in incorrect_rows[:12]]
    dataset = PreparedDataset(parse_storage_path(color_model.data))
    images = dict(zip(dataset.read_image_names("test"), dataset.load_splits("test")[0], strict=True))
    for mistake in mistakes:
        stored_image = np.asarray(Image.open(color_model.evaluation / mistake.picture))
        assert np.array_equal(stored_image.transpose(2, 0, 1), images[mistake.file])
