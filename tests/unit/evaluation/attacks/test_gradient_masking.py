"""Tests defenses that mask the gradient of a linear model, whose exact robustness is known."""

import random
from typing import NamedTuple

import pytest
import torch
from torch import nn

from tests.fixtures.toy_models import (
    LambdaLayer,
    compute_boundary_distances,
    make_convolutional_model,
    make_labeled_images,
    make_linear_model,
)
from trainyard.errors import InputError
from trainyard.evaluation.attacks.api import attack_model

EPSILON = 0.006


class Defense(NamedTuple):
    model: nn.Module
    expected_warning: str


class IdentityWithoutBackward(torch.autograd.Function):
    @staticmethod
    def forward(_context, values):
        return values.clone()


class IdentityWithReversedGradient(IdentityWithoutBackward):
    @staticmethod
    def backward(_context, gradient):
        return -gradient


def truncate_values(values):
    return (values * 1e6).long() / 1e6


def make_preprocessed_model(function):
    return nn.Sequential(LambdaLayer(function), make_linear_model()).eval()


def make_postprocessed_model(function):
    return nn.Sequential(make_linear_model(), LambdaLayer(function)).eval()


def run_attack(model, attack="auto", steps=20):
    """Return the attack's output, and a mask of the images on which the undefended model is clearly not robust."""
    images, labels = make_labeled_images(make_linear_model(), 60)
    output = attack_model(model, images, labels, attack=attack, norm="linf", epsilons=[EPSILON], steps=steps)
    return output, compute_boundary_distances(make_linear_model(), images, "linf") < 0.9 * EPSILON


DEFENSES = {
    "large logits": Defense(make_postprocessed_model(lambda logits: logits * 1e4), "saturated"),
    "probabilities": Defense(make_postprocessed_model(lambda logits: logits.softmax(1)), "probabilities"),
    "saturated probabilities": Defense(
        make_postprocessed_model(lambda logits: (logits * 1e4).softmax(1)), "logits of its last layer"
    ),
    "one-hot": Defense(
        make_postprocessed_model(lambda logits: nn.functional.one_hot(logits.argmax(1), 10)), "logits of its last layer"
    ),
    "sigmoid": Defense(make_postprocessed_model(torch.sigmoid), "squashes"),
    "rounding": Defense(make_preprocessed_model(lambda pixels: (pixels * 2000).round() / 2000), "straight-through"),
    "integer cast": Defense(
        make_preprocessed_model(lambda pixels: (pixels * 4000).int() / 4000), "bypassed its preprocessing"
    ),
    "numpy": Defense(
        make_preprocessed_model(lambda pixels: torch.from_numpy(pixels.numpy())), "bypassed its preprocessing"
    ),
    "detach": Defense(make_postprocessed_model(torch.Tensor.detach), "detach or no_grad"),
    "partial detach": Defense(make_preprocessed_model(lambda pixels: 2 * pixels.data - pixels), "detach or no_grad"),
    "reversed": Defense(
        make_preprocessed_model(IdentityWithReversedGradient.apply), "gradient-free attack outperformed"
    ),
    "shattered": Defense(
        make_preprocessed_model(lambda pixels: pixels + 2e-4 * torch.sin(1e5 * pixels)),
        "gradient-free attack outperformed",
    ),
    "discontinuous": Defense(
        make_preprocessed_model(lambda pixels: 0.1 * pixels + 0.9 * (pixels * 2000).round() / 2000), "discontinuities"
    ),
    "noise": Defense(make_preprocessed_model(lambda pixels: pixels + 1e-3 * torch.randn_like(pixels)), "random"),
}


@pytest.mark.parametrize("defense", DEFENSES)
def test_auto_reports_and_overcomes_masking(defense):
    model, expected_warning = DEFENSES[defense]
    output, is_vulnerable = run_attack(model)
    assert expected_warning in " ".join(output.warnings)
    assert is_vulnerable.sum() > 10
    assert not output.robust[0, is_vulnerable].any()
    assert output.masking == "overcome"


@pytest.mark.parametrize("defense", ["one-hot", "rounding", "numpy", "reversed"])
def test_masking_does_not_inflate_minimum_norms(defense):
    images, labels = make_labeled_images(make_linear_model(), 30)
    options = {"attack": "auto", "norm": "linf", "epsilons": [EPSILON], "steps": 40}
    output = attack_model(
        DEFENSES[defense].model, images, labels, minimum_norm_mask=torch.ones(30, dtype=torch.bool), **options
    )
    assert (output.minimum_norms / compute_boundary_distances(make_linear_model(), images, "linf")).median() < 1.05


@pytest.mark.parametrize(
    "function", [IdentityWithoutBackward.apply, truncate_values], ids=["backward-raises", "integer-cast"]
)
def test_auto_falls_back_to_square_if_gradient_is_unrecoverable(function):
    output, is_vulnerable = run_attack(make_postprocessed_model(function), steps=40)
    assert "could not be restored" in output.warnings[0]
    assert output.robust[0, is_vulnerable].sum() <= 1
    assert output.masking == "unresolved"


@pytest.mark.parametrize("attack", ["fgsm", "pgd", "apgd", "apgd-targeted"])
def test_gradient_attack_rejects_non_differentiable_model(attack):
    with pytest.raises(InputError, match=r"needs gradients.*auto or square"):
        run_attack(make_postprocessed_model(truncate_values), attack)


def test_auto_reports_unresolved_masking_for_gradient_reversed_after_last_layer():
    output, _ = run_attack(make_postprocessed_model(IdentityWithReversedGradient.apply))
    assert output.masking == "unresolved"


def test_auto_detects_zero_gradients_of_individual_images():
    model = make_preprocessed_model(lambda pixels: pixels.where(pixels[:, :1, :1, :1] < 0.6, truncate_values(pixels)))
    output, is_vulnerable = run_attack(model, steps=40)
    assert "The gradient was zero for some images" in output.warnings[0]
    assert output.robust[0, is_vulnerable].sum() <= 1
    assert output.masking == "unresolved"


def test_attack_leaves_parameters_trainable_and_state_detached():
    def update_total(logits):
        model.total += logits.detach().sum()
        return logits

    model = make_postprocessed_model(update_total)
    model.register_buffer("total", torch.zeros(()))
    output, _ = run_attack(model, "fgsm")
    assert output.masking == "none"
    assert not model.total.requires_grad
    assert all(parameter.requires_grad for parameter in model.parameters())


def test_occasionally_random_model_is_detected_and_attacked_reproducibly():
    model = make_preprocessed_model(lambda pixels: pixels + 1e-3 * (random.random() < 0.15))
    first_output, _ = run_attack(model, "pgd", steps=2)
    random.random()  # the second attack must not depend on the state of the global generator
    second_output, _ = run_attack(model, "pgd", steps=2)
    assert "random" in first_output.warnings[0]
    assert torch.equal(first_output.adversarial, second_output.adversarial)


def test_pgd_reports_unresolved_masking_for_discontinuous_model():
    output, _ = run_attack(DEFENSES["discontinuous"].model, "pgd")
    assert output.masking == "unresolved"


def test_ensemble_is_attacked_through_log_probabilities_instead_of_one_member():
    class Ensemble(nn.ModuleList):
        def forward(self, pixels):
            return torch.stack([member(pixels).softmax(1) for member in self]).mean(0)

    members = [make_linear_model(), make_linear_model()]
    members[1][-1].bias.detach().add_(1)  # changes the logits but not the probabilities
    output, is_vulnerable = run_attack(Ensemble(members))
    assert "logarithms" in output.warnings[0]
    assert not output.robust[0, is_vulnerable].any()


@pytest.mark.parametrize("attack", ["fgsm", "pgd", "apgd"])
def test_gradient_attack_warns_about_rounding_and_finds_examples(attack):
    output, _ = run_attack(DEFENSES["rounding"].model, attack)
    assert output.warnings
    assert output.robust.sum() < output.clean_correct.sum()


@pytest.mark.parametrize(
    "model",
    [
        make_linear_model(),
        make_convolutional_model(),
        make_postprocessed_model(lambda logits: logits / 9),
        make_postprocessed_model(lambda logits: logits.log_softmax(1)),
        make_postprocessed_model(lambda logits: logits - logits.amax(1, keepdim=True).detach()),
    ],
    ids=["linear", "convolutional", "scaled", "log-probabilities", "detached-maximum"],
)
def test_unmasked_model_causes_no_warning(model):
    output = attack_model(model, *make_labeled_images(model, 60), attack="auto", norm="linf", epsilons=[EPSILON])
    assert (output.warnings, output.masking) == ([], "none")
