"""Custom loss functions and image transforms that a recipe references."""

import numpy as np
import pytest
import torch
from torchvision.transforms import v2

from tests.fixtures.commands import assert_same_state
from tests.fixtures.training_builders import load_batch_at, simulate_interruption
from trainyard.errors import InputError
from trainyard.schemas.recipes import load_recipe
from trainyard.schemas.settings.parsing import parse_pairs

RANDOM_TRANSFORM = "augment.transform=tests.fixtures.networks:build_random_transform"
NO_AUGMENTATION = ["augment.pad=0", "augment.flip=none"]


def build_torchvision_transform(image_shape):
    return v2.Compose([v2.RandomResizedCrop(image_shape[1:]), v2.TrivialAugmentWide(), v2.ToDtype(torch.float32, True)])


def build_in_place_inversion():
    return lambda image: image.neg_().sub_(1)


def build_normalizing_transform():
    return v2.Compose([v2.ToDtype(torch.float32, True), v2.Normalize([0.5], [0.2])])


def build_resizing_transform():
    return v2.Resize(16)


def build_unseeded_transform():
    rng = np.random.default_rng()
    return lambda image: image / 255 * rng.random()


def build_pillow_transform():
    return lambda image: image.convert("L")


def compute_unreduced_loss(logits, labels):
    return torch.nn.functional.cross_entropy(logits, labels, reduction="none")


class StatefulLoss:
    call_count = 0

    def __call__(self, logits, labels):
        self.call_count += 1
        return logits.mean() / self.call_count


def load_pixels(trainer, start, stop):
    pixels, _ = load_batch_at(trainer.data_loader, start, stop)
    return pixels


@pytest.mark.parametrize(
    ("transform_override", "loader_overrides"),
    [(RANDOM_TRANSFORM, []), (f"augment.transform={__name__}:build_torchvision_transform", ["stream=always"])],
)
def test_transform_output_depends_only_on_sample_position(create_trainer, transform_override, loader_overrides):
    overrides = [*NO_AUGMENTATION, *loader_overrides]
    full_batch = load_pixels(create_trainer(*overrides, transform_override), 16, 32)
    assert torch.equal(load_pixels(create_trainer(*overrides, transform_override), 27, 32), full_batch[11:])
    assert not torch.equal(load_pixels(create_trainer(*overrides), 16, 32), full_batch)


def test_in_place_transform_does_not_modify_dataset(create_trainer):
    trainer = create_trainer(*NO_AUGMENTATION, f"augment.transform={__name__}:build_in_place_inversion")
    original_pixels = load_pixels(create_trainer(*NO_AUGMENTATION), 0, 16)
    for _ in range(2):
        assert torch.allclose(load_pixels(trainer, 0, 16), 1 - original_pixels, atol=1e-6)


@pytest.mark.parametrize("loss", ["torch.nn.functional:cross_entropy", "torch.nn:CrossEntropyLoss"])
def test_custom_mean_loss_matches_builtin_gradients(create_trainer, loss):
    gradients = create_trainer(f"loss={loss}").compute_mean_gradients()
    torch.testing.assert_close(gradients, create_trainer().compute_mean_gradients())


def test_run_with_custom_loss_and_transform_resumes_bit_identically(run_training, tmp_path):
    overrides = [RANDOM_TRANSFORM, "loss=tests.fixtures.networks:focal_loss", "balance=sampling", "shards=3"]
    overrides += ["augment={mixup: 1, cutmix: 1, randaugment: 9, erase: 0.5}"]
    run_training(*overrides, out="reference")
    run_training(*overrides)
    simulate_interruption(tmp_path / "run")
    run_training(*overrides)
    assert_same_state(tmp_path / "reference", tmp_path / "run")


def test_evaluation_does_not_import_custom_loss_or_transform(run_training, cli, sample_data, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    module_path = tmp_path / "custom_training.py"
    module_path.write_text(
        "import torch\nloss = torch.nn.functional.cross_entropy\ndef transform():\n    return torch.clone\n"
    )
    run_training(
        "model={name: mlp, hidden: 4}", "loss=custom_training:loss", "augment.transform=custom_training:transform"
    )
    module_path.unlink()
    assert cli("evaluate", data=sample_data, run=tmp_path / "run", limit=4, out=tmp_path / "evaluation").count == 4


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ([f"augment.transform={__name__}:build_normalizing_transform"], "Remove Normalize"),
        ([f"augment.transform={__name__}:build_resizing_transform"], r"shape from \(3, 32, 32\) to \(3, 16, 16\)"),
        ([f"augment.transform={__name__}:build_unseeded_transform"], "different results for the same seed"),
        ([f"augment.transform={__name__}:build_pillow_transform"], "failed on a uint8 tensor.*no attribute 'convert'"),
        ([f"augment.transform={__name__}:compute_unreduced_loss"], "cannot call"),
        (["augment.transform=random:random"], "not a callable transform"),
        (["augment.transform=flip"], "expected package.module:function"),
        ([f"loss={__name__}:compute_unreduced_loss"], "must return the mean loss"),
        ([f"loss={__name__}:build_resizing_transform"], "failed on logits of shape"),
        ([f"loss={__name__}:StatefulLoss"], "must be stateless"),
        (["loss=torch.nn:PReLU"], "has parameters"),
        (["loss=missing_module:loss"], "cannot import"),
        (["loss=crossentropy"], "did you mean 'cross-entropy'"),
        (["loss=a:b", "balance=weights"], "gives only a mean"),
        (["loss=a:b", "label_smoothing=0.1"], "for the cross-entropy"),
    ],
)
def test_invalid_loss_or_transform_is_rejected_before_first_step(create_trainer, overrides, message):
    with pytest.raises(InputError, match=message):
        create_trainer(*overrides)


def test_custom_loss_resets_label_smoothing_of_base_recipe():
    recipe = load_recipe("speedrun", parse_pairs(["loss=a:b", "augment.transform=c:d"]))
    assert (recipe.label_smoothing, recipe.content_references) == (0, ["a:b", "c:d"])
