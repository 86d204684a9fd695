"""Tests the geometry of `ThreatModel`, and its enforcement by `ExampleVerifier`."""

import pytest
import torch

from tests.fixtures.toy_models import (
    compute_boundary_distances,
    make_labeled_images,
    make_linear_model,
    make_random_images,
)
from trainyard.evaluation.attacks.runner import create_initial_state
from trainyard.evaluation.attacks.target_model import TargetModel
from trainyard.evaluation.attacks.threat_model import ExampleVerifier, ThreatModel

pytestmark = pytest.mark.parametrize(
    "threat_model", [ThreatModel("linf", 0.1), ThreatModel("l2", 0.5)], ids=["linf", "l2"]
)


def compute_reference_norms(threat_model, perturbations):
    return perturbations.flatten(1).norm(p=torch.inf if threat_model.norm == "linf" else 2, dim=1)


def test_sampled_perturbations_are_near_the_boundary_and_need_no_projection(threat_model):
    clean = make_random_images(100)
    perturbations = threat_model.sample_perturbation(clean, torch.Generator().manual_seed(0))
    norms = compute_reference_norms(threat_model, perturbations)
    assert 0.9 * threat_model.epsilon < norms.min() <= norms.max() <= threat_model.epsilon + 1e-6
    torch.testing.assert_close(threat_model.project(clean + perturbations, clean), clean + perturbations)


@pytest.mark.parametrize("scale", [1e-30, 1, 1e30])
def test_ascent_direction_has_unit_norm_at_any_gradient_scale(threat_model, scale):
    directions = threat_model.compute_ascent_direction(scale * (make_random_images(5) - 0.5))
    torch.testing.assert_close(compute_reference_norms(threat_model, directions), torch.ones(5))


def test_ascent_direction_of_zero_gradient_is_zero(threat_model):
    assert not threat_model.compute_ascent_direction(torch.zeros(2, 3, 8, 8)).any()


def test_methods_do_not_read_values_from_the_device(threat_model):
    clean = torch.empty(2, 3, 8, 8, device="meta")
    perturbed = clean + threat_model.sample_perturbation(clean) + threat_model.compute_ascent_direction(clean)
    assert threat_model.project(perturbed, clean).is_meta


@torch.no_grad()
def test_verifier_records_only_examples_that_are_misclassified_after_projection(threat_model):
    model = make_linear_model()
    images, labels = make_labeled_images(model, 40)
    distances = compute_boundary_distances(model, images, threat_model.norm)
    threat_model = ThreatModel(threat_model.norm, float(distances.quantile(0.5)))
    state = create_initial_state(TargetModel(model, images), images, labels).copy_to(images.device)
    verifier = ExampleVerifier(model, images, labels, [threat_model.epsilon], state)
    weights = model[-1].weight
    gradients = (weights[state.target_classes[:, 1]] - weights[labels]).view_as(images)
    candidates = images + 100 * threat_model.compute_ascent_direction(gradients)
    assert (model(candidates).argmax(1) != labels).all()

    is_verified = verifier.verify_at_epsilon(threat_model, torch.arange(40), candidates)

    assert is_verified.any()
    assert not is_verified[distances > threat_model.epsilon].any()
    assert compute_reference_norms(threat_model, state.adversarial - images).max() <= threat_model.epsilon + 1e-6
    assert torch.equal(model(state.adversarial).argmax(1) != labels, is_verified)
    assert torch.equal(state.minimum_norms == threat_model.epsilon, is_verified)
