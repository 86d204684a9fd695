"""Tests the properties that every attack must have, for any model and any images."""

import copy
import re
import sys
from types import ModuleType

import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.fixtures.commands import REPOSITORY_ROOT
from tests.fixtures.toy_models import (
    LambdaLayer,
    compute_boundary_distances,
    make_convolutional_model,
    make_labeled_images,
    make_linear_model,
    make_random_images,
)
from trainyard.errors import InputError
from trainyard.evaluation.attacks.api import attack_model
from trainyard.evaluation.attacks.checkpoint import encode_tensors
from trainyard.evaluation.attacks.state import AttackState
from trainyard.schemas.settings.registry import ATTACKS


def assert_outputs_equal(expected, actual):
    for name, value in vars(expected).items():
        actual_value = getattr(actual, name)
        assert torch.equal(value, actual_value) if isinstance(value, torch.Tensor) else value == actual_value, name


def attack_with_snapshots(model, images, labels, **options):
    """Return the attack's output, and its state at every resumable point after a serialization round trip."""
    states = []

    def save_state(snapshot_state):
        content = encode_tensors(**snapshot_state().to_tensors())
        states.append(AttackState.from_tensors(safetensors.torch.load(content)))

    return attack_model(model, images, labels, **options, on_checkpoint=save_state), states


@pytest.mark.parametrize("attack", ATTACKS)
@settings(max_examples=20, deadline=None, derandomize=True, database=None)
@given(
    shape=st.tuples(st.integers(1, 12), st.integers(1, 4), st.integers(1, 11), st.integers(1, 11)),
    contrast=st.sampled_from([0, 1, 4, 1000]),
    class_count=st.sampled_from([2, 3, 4, 12]),
    norm=st.sampled_from(["linf", "l2"]),
    epsilons=st.lists(st.floats(0, 1), min_size=1, max_size=3),
    steps=st.integers(1, 4),
    seed=st.integers(0, 2**32),
    is_training=st.booleans(),
)
def test_attack_is_valid_deterministic_and_free_of_side_effects(
    attack, shape, contrast, class_count, norm, epsilons, steps, seed, is_training
):
    model = make_convolutional_model(shape[1], class_count)
    images = (0.5 + contrast * (make_random_images(shape[0], shape[1:]) - 0.5)).clamp(0, 1)
    labels = model(images).argmax(1)
    labels[3::4] = (labels[3::4] + 1) % class_count
    epsilons = [0, *sorted(epsilons)]
    original_model = copy.deepcopy(model)
    original_images = images.clone()
    original_rng_state = torch.get_rng_state()
    search_mask = torch.arange(len(images)) % 3 > 0
    options = {"attack": attack, "norm": norm, "epsilons": epsilons, "steps": steps, "seed": seed}

    output = attack_model(model.train(is_training), images, labels, minimum_norm_mask=search_mask, **options)

    assert torch.equal(output.clean_correct, original_model(images).argmax(1) == labels)
    assert torch.equal(output.robust[0], output.clean_correct)
    assert (output.robust[1:] <= output.robust[:-1]).all()
    assert torch.equal(output.minimum_norm_searched, search_mask & (attack == "auto")) or output.masking == "unresolved"

    has_example = output.clean_correct & ~output.robust[-1]
    assert torch.equal(output.predicted, original_model(output.adversarial).argmax(1))
    assert torch.equal(output.predicted == labels, output.robust[-1])
    assert torch.equal(output.adversarial[~has_example], images[~has_example])
    assert 0 <= output.adversarial.min() <= output.adversarial.max() <= 1
    norms = (output.adversarial - images).flatten(1).norm(p=torch.inf if norm == "linf" else 2, dim=1)
    assert (norms[has_example] <= torch.tensor(epsilons)[output.robust.sum(0)[has_example]] + 1e-6).all()

    torch.testing.assert_close(model.state_dict(), original_model.state_dict(), rtol=0, atol=0)
    assert all(layer.training == is_training for layer in model.modules())
    assert all(parameter.requires_grad and parameter.grad is None for parameter in model.parameters())
    assert torch.equal(images, original_images)
    assert torch.equal(torch.get_rng_state(), original_rng_state)

    assert_outputs_equal(output, attack_model(model, images, labels, minimum_norm_mask=search_mask, **options))


@pytest.mark.parametrize(
    ("attack", "preprocess"),
    [
        *(pytest.param(attack, lambda pixels: pixels, id=attack) for attack in ATTACKS),
        pytest.param("auto", lambda pixels: 2 * pixels.detach() - pixels, id="auto-reversed-gradient"),
        pytest.param("auto", lambda pixels: pixels + 0.01 * torch.randn_like(pixels), id="auto-stochastic"),
    ],
)
def test_resumed_attack_matches_uninterrupted_attack(attack, preprocess):
    model = torch.nn.Sequential(LambdaLayer(preprocess), make_linear_model(3)).eval()
    images, labels = make_labeled_images(model, 40)
    options = {"attack": attack, "norm": "linf", "epsilons": [0.004, 0.01], "steps": 3}
    options["minimum_norm_mask"] = torch.arange(40) < 30
    progress_fractions = []
    expected, states = attack_with_snapshots(model, images, labels, **options, on_progress=progress_fractions.append)

    assert progress_fractions == sorted(progress_fractions)
    assert progress_fractions[-1] == 1
    for index in {0, len(states) // 3, len(states) // 2, len(states) - 1}:
        resumed, later_states = attack_with_snapshots(model, images, labels, **options, resume_state=states[index])
        assert_outputs_equal(expected, resumed)
        assert len(later_states) == len(states) - index - 1


def test_attack_resumes_between_chunks_of_one_run_call():
    model = make_convolutional_model()
    images = make_random_images(20, (3, 300, 300))
    labels = model(images).argmax(1)
    options = {"attack": "pgd", "norm": "linf", "epsilons": [0.01], "steps": 1}
    expected, states = attack_with_snapshots(model, images, labels, **options)
    assert len(states) > 1
    assert_outputs_equal(expected, attack_model(model, images, labels, **options, resume_state=states[0]))


def test_state_from_different_images_is_rejected():
    model = make_linear_model()
    options = {"attack": "pgd", "norm": "linf", "epsilons": [0.1]}
    _, states = attack_with_snapshots(model, *make_labeled_images(model, 5), **options)
    with pytest.raises(InputError, match=r"resume_state is from an attack on images of shape \[5, 3, 8, 8\]"):
        attack_model(model, *make_labeled_images(model, 4), **options, resume_state=states[0])


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_documented_custom_attack_finds_examples_and_resumes(norm, monkeypatch):
    section = (REPOSITORY_ROOT / "docs/attacks.md").read_text().partition("## Add an attack")[2]
    module = ModuleType("documented_attack")
    exec(re.findall(r"```python\n(.*?)```", section, re.DOTALL)[0], vars(module))
    monkeypatch.setitem(sys.modules, "documented_attack", module)
    monkeypatch.setitem(ATTACKS, "mi-fgsm", "documented_attack:MomentumFgsm")
    model = make_linear_model(2)
    images, labels = make_labeled_images(model, 40)
    distances = compute_boundary_distances(model, images, norm)
    epsilons = distances.quantile(torch.tensor([0.25, 0.5]))
    options = {"attack": "mi-fgsm", "norm": norm, "epsilons": epsilons.tolist()}

    output, states = attack_with_snapshots(model, images, labels, **options)

    assert torch.equal(output.robust, distances > epsilons[:, None])
    assert_outputs_equal(output, attack_model(model, images, labels, **options, resume_state=states[0]))
    assert attack_model(model, images, labels, **options, steps=1).backward_passes < output.backward_passes


@pytest.mark.parametrize("attack", ATTACKS)
def test_pass_counts_match_model_hooks(attack):
    model = make_linear_model()
    images, labels = make_labeled_images(model, 50)
    forward_batch_sizes = []
    backward_batch_sizes = []

    def record_batch_sizes(_module, _inputs, logits):
        forward_batch_sizes.append(len(logits))
        if logits.requires_grad:
            logits.register_hook(lambda gradient: backward_batch_sizes.append(len(gradient)))

    model.register_forward_hook(record_batch_sizes)
    output = attack_model(
        model,
        images,
        labels,
        attack=attack,
        norm="l2",
        epsilons=[0.05],
        steps=5,
        minimum_norm_mask=torch.arange(50) < 20,
    )
    assert (output.forward_passes, output.backward_passes) == (sum(forward_batch_sizes), sum(backward_batch_sizes))


def test_output_is_independent_of_inference_mode():
    model = make_linear_model()
    options = {"attack": "pgd", "norm": "linf", "epsilons": [0.005]}
    with torch.inference_mode():
        inference_mode_output = attack_model(model, *make_labeled_images(model, 20), **options)
    assert_outputs_equal(attack_model(model, *make_labeled_images(model, 20), **options), inference_mode_output)


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        ({"images": make_random_images(4) * 255}, r"must be in \[0, 1\]"),
        ({"images": make_random_images(4) - 0.5}, r"must be in \[0, 1\]"),
        ({"images": make_random_images(4) * torch.nan}, r"must be in \[0, 1\]"),
        ({"images": make_random_images(4).double()}, "float32"),
        ({"images": make_random_images(0)}, "non-empty"),
        ({"labels": torch.zeros(3, dtype=torch.int64)}, "4 images"),
        ({"labels": torch.tensor([0, 1, 2, 10])}, "10 classes"),
        ({"epsilons": [8]}, "8/255"),
        ({"epsilons": [-0.1]}, "non-negative"),
        ({"epsilons": [0.2, 0.1]}, "ascending"),
        ({"epsilons": []}, "one or more"),
        ({"norm": "l1"}, "linf or l2"),
        ({"attack": "strongest"}, "choose from auto"),
        ({"steps": 0}, "steps must be at least 1"),
        ({"model": make_linear_model(1)}, "two or more classes"),
        ({"model": make_linear_model().append(LambdaLayer(lambda logits: logits * torch.nan))}, "NaN"),
    ],
)
def test_invalid_arguments_are_rejected(overrides, expected_message):
    arguments = {"model": make_linear_model(), "images": make_random_images(4), "labels": torch.arange(4)}
    options = {"attack": "pgd", "norm": "linf", "epsilons": [0.1]}
    with pytest.raises(InputError, match=expected_message):
        attack_model(**arguments | options | overrides)
