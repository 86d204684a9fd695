"""Compares the attacks with exact solutions, reference implementations, and recorded AutoAttack results."""

import json
import runpy
from fractions import Fraction

import numpy as np
import pytest
import torch

from benchmarks.attack import run_reference_attack, run_trainyard_attack
from tests.fixtures.toy_models import (
    LambdaLayer,
    compute_boundary_distances,
    make_convolutional_model,
    make_labeled_images,
    make_linear_model,
)
from trainyard.data.readers.cifar import read_cifar10
from trainyard.evaluation.attacks.api import attack_model
from trainyard.evaluation.attacks.threat_model import ThreatModel
from trainyard.schemas.settings.prepare import PrepareSettings
from trainyard.schemas.settings.registry import ATTACKS


def count_passes(output):
    return output.forward_passes + output.backward_passes


def search_all_minimum_norms(model, images, labels, norm, steps=None):
    mask = torch.ones(len(images), dtype=torch.bool)
    return attack_model(
        model, images, labels, attack="auto", norm=norm, epsilons=[0], minimum_norm_mask=mask, steps=steps
    )


@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize("class_count", [2, 10, 100, 1000])
def test_auto_matches_exact_robustness_of_linear_model(class_count, norm):
    model = make_linear_model(class_count)
    images, labels = make_labeled_images(model, 100)
    distances = compute_boundary_distances(model, images, norm)
    epsilons = distances.quantile(torch.tensor([0.25, 0.5, 0.75]))
    output = attack_model(model, images, labels, attack="auto", norm=norm, epsilons=epsilons.tolist(), steps=50)
    assert torch.equal(output.robust, distances > epsilons[:, None])


@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize("class_count", [2, 10, 1000])
def test_minimum_norm_is_a_tight_upper_bound_for_linear_model(class_count, norm):
    model = make_linear_model(class_count)
    images, labels = make_labeled_images(model, 100)
    output = search_all_minimum_norms(model, images, labels, norm)
    ratios = output.minimum_norms / compute_boundary_distances(model, images, norm)
    assert 1 <= ratios.min() <= ratios.quantile(0.95) < 1.005
    assert count_passes(output) < 100 * 100


@pytest.mark.parametrize(("norm", "expected_norm"), [("linf", 0.2), ("l2", 0.2 * 32**0.5)], ids=["linf", "l2"])
def test_minimum_norm_search_respects_pixel_range(norm, expected_norm):
    """Half of the pixels are already 1, so the others must increase by 0.2 to raise the mean from 0.5 to 0.6."""
    model = torch.nn.Sequential(
        LambdaLayer(lambda pixels: (pixels.mean((1, 2, 3))[:, None] - 0.6) * torch.tensor([-1, 1]))
    )
    images = (torch.arange(64) % 2).float().view(1, 1, 8, 8)
    output = search_all_minimum_norms(model, images, torch.tensor([0]), norm)
    assert expected_norm <= output.minimum_norms < 1.005 * expected_norm


def test_minimum_norm_is_infinite_for_constant_classifier():
    model = make_linear_model().append(LambdaLayer(lambda logits: logits.sin() + 9 * (torch.arange(10) == 0)))
    output = search_all_minimum_norms(model, *make_labeled_images(model, 4), "l2", steps=10)
    assert output.minimum_norm_searched.all()
    assert output.minimum_norms.isinf().all()


def test_auto_does_not_prune_target_with_zero_slope_at_clean_image():
    def compute_logits(pixels):
        shift = (pixels - 0.5).mean((1, 2, 3)) / 0.1
        return torch.stack([0 * shift, shift - 3, shift - 4, shift - 5, -40 * shift**3 - 30], 1)

    images = torch.full((8, 3, 8, 8), 0.5)
    labels = torch.zeros(8, dtype=torch.int64)
    output = attack_model(LambdaLayer(compute_logits), images, labels, attack="auto", norm="linf", epsilons=[0.1])
    assert output.clean_correct.all()
    assert not output.robust.any()


def test_auto_needs_fewer_passes_for_multiple_epsilons_than_separate_attacks():
    model = make_linear_model()
    images, labels = make_labeled_images(model, 1000)
    distances = compute_boundary_distances(model, images, "linf")
    epsilons = distances.quantile(torch.linspace(0.1, 0.6, 6)).tolist()

    def run_attack(*epsilons):
        return attack_model(model, images, labels, attack="auto", norm="linf", epsilons=epsilons, steps=25)

    combined = run_attack(*epsilons)
    assert torch.equal(combined.robust, distances > torch.tensor(epsilons)[:, None])
    assert count_passes(combined) < 0.6 * sum(count_passes(run_attack(epsilon)) for epsilon in epsilons)


@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize("attack", ATTACKS)
def test_multiple_epsilons_give_cumulative_minimum_of_separate_attacks(attack, norm):
    # The model is periodic in each pixel, so a large step can reproduce the clean logits.
    model = torch.nn.Sequential(
        LambdaLayer(lambda pixels: 0.5 + torch.sin(20 * pixels) / 4), make_linear_model()
    ).eval()
    images, labels = make_labeled_images(model, 40)
    epsilons = [epsilon * (1 if norm == "linf" else 10) for epsilon in (0.001, 0.002, 0.02, torch.pi / 10)]

    def compute_robust_mask(*epsilons):
        return attack_model(model, images, labels, attack=attack, norm=norm, epsilons=epsilons, steps=1).robust

    separate = torch.cat([compute_robust_mask(epsilon) for epsilon in epsilons])
    cumulative_minimum = separate.cummin(0).values
    combined = compute_robust_mask(*epsilons)
    if attack == "auto":  # distributes the images among the epsilons, and therefore samples different random starts
        assert (combined.sum(1) <= cumulative_minimum.sum(1) + 1).all()
    else:
        assert torch.equal(combined, cumulative_minimum)
    if (attack, norm) == ("fgsm", "linf"):
        assert separate[-1].sum() > separate[-2].sum()


@pytest.mark.parametrize("threat_model", [ThreatModel("linf", 0.006), ThreatModel("l2", 0.06)], ids=["linf", "l2"])
@pytest.mark.parametrize(("attack", "image_count"), [("apgd", 300), ("apgd-targeted", 100)])
def test_apgd_is_within_one_percentage_point_of_reference_implementation(attack, image_count, threat_model):
    pytest.importorskip("pyautoattack")
    model = make_convolutional_model().requires_grad_(False)
    arguments = (model, *make_labeled_images(model, image_count), attack, threat_model)
    robust_count = int(run_trainyard_attack(*arguments)[0].sum())
    reference_count = int(run_reference_attack(*arguments)[0].sum())
    assert 0.1 * image_count < reference_count < 0.9 * image_count
    assert abs(robust_count - reference_count) <= image_count / 100


@pytest.mark.parametrize("threat_model", [ThreatModel("linf", 0.006), ThreatModel("l2", 0.12)], ids=["linf", "l2"])
@pytest.mark.slow
def test_square_is_within_one_percentage_point_of_reference_implementation(threat_model):
    reference_module = pytest.importorskip("pyautoattack.square")
    model = make_linear_model()
    images, labels = make_labeled_images(model, 4000)
    reference_attack = reference_module.SquareAttack(
        model, norm=threat_model.norm.capitalize(), eps=threat_model.epsilon, n_queries=400, resc_schedule=False
    )
    # All images of a batch share their windows, so several batches are needed to reduce the variance.
    reference_examples = []
    for seed, batch in enumerate(zip(images.split(500), labels.split(500), strict=True)):
        reference_attack.seed = seed
        reference_examples.append(reference_attack.perturb(*batch))
    reference_accuracy = (model(torch.cat(reference_examples)).argmax(1) == labels).float().mean()
    output = attack_model(
        model, images, labels, attack="square", norm=threat_model.norm, epsilons=[threat_model.epsilon], steps=400
    )
    assert 0.1 < reference_accuracy < 0.9
    assert abs(output.robust.float().mean() - reference_accuracy) <= 0.01


@pytest.fixture(scope="module")
def cifar_test_split(cifar_root):
    split = read_cifar10(PrepareSettings(source=(str(cifar_root / "cifar-10-batches-bin"),))).test
    return torch.tensor(split.read_images(np.arange(1000))) / 255, torch.tensor(split.labels[:1000])


@pytest.mark.parametrize(
    ("model_name", "image_count"),
    [("convnet", 1000), ("resnet", 1000), ("resnet_l2", 1000), ("sharp", 1000), ("quantised", 100)],
)
def test_auto_matches_autoattack_with_fewer_passes(real_data_directory, cifar_test_split, model_name, image_count):
    model = runpy.run_path(str(real_data_directory / "attack-cases/attack_cases.py"))[model_name]()
    reference = json.loads((real_data_directory / "attack-cases/autoattack.json").read_text())[model_name]
    images, labels = (tensor[:image_count] for tensor in cifar_test_split)
    epsilon = float(Fraction(reference["epsilon"]))
    output = attack_model(model, images, labels, attack="auto", norm=reference["norm"].lower(), epsilons=[epsilon])

    assert output.robust.sum() <= reference["robust_mask"][:image_count].count("1") + 2
    assert bool(output.warnings) == (model_name in ("sharp", "quantised"))
    assert output.masking == ("overcome" if output.warnings else "none")
    reference_passes = (reference["forward"] + reference["backward"]) * image_count / reference["count"]
    assert count_passes(output) <= reference_passes / (10 if model_name == "quantised" else 90)
