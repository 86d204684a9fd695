"""Loading of checkpoints written by timm, torchvision, Lightning and custom training scripts."""

import argparse
import collections
import functools
import pathlib

import numpy as np
import pytest
import torch
import torchvision

from tests.fixtures import external_networks
from trainyard.errors import InputError
from trainyard.models.loading.loader import load_model
from trainyard.schemas.settings.model_steps import ModelSettings

CUSTOM_NETWORK_SETTINGS = {"network": "tests.fixtures.external_networks:build_cnn", "mean": 0, "std": 1}
PIXELS = torch.rand(3, 3, 8, 8, generator=torch.Generator().manual_seed(0))
REFERENCE_MODEL = external_networks.with_fixed_seed(external_networks.build_cnn)()
EXPECTED_WEIGHTS = REFERENCE_MODEL.state_dict()
STALE_WEIGHTS = {name: tensor + 1 if "weight" in name else tensor for name, tensor in EXPECTED_WEIGHTS.items()}


class AttributeDict(dict):
    pass


class FileCreatingObject:
    """Creates `file` if an unrestricted unpickler restores it."""

    def __init__(self, file):
        self.file = file

    def __reduce__(self):
        return pathlib.Path.touch, (self.file,)


def add_prefix(prefix, tensors):
    return {prefix + name: tensor for name, tensor in tensors.items()}


UNRELATED_ENTRIES = {
    "args": argparse.Namespace(lr=0.1, data=pathlib.Path("data")),
    "metric": np.float64(0.5),
    "hyper_parameters": AttributeDict(
        mean=np.ones(3), optimizer_factory=functools.partial(torch.optim.SGD, lr=1), class_ids={1, 2}
    ),
    "counts": collections.defaultdict(list, a=[collections.deque([1])]),
    "optimizer": {"state": {0: {"momentum_buffer": torch.ones(2)}}, "param_groups": [{"lr": 0.1}]},
    "avg_loss": {"train": torch.tensor(0.1)},
    "rng": torch.zeros(3, dtype=torch.uint8),
    "callbacks": {"ModelCheckpoint": {"best_model_score": torch.tensor(0.5), "current_score": torch.tensor(0.5)}},
}
CHECKPOINT_LAYOUTS = {
    "timm": {"state_dict": EXPECTED_WEIGHTS},
    "timm_with_ema": {"state_dict": STALE_WEIGHTS, "state_dict_ema": add_prefix("module.", EXPECTED_WEIGHTS)},
    "timm_without_ema": {"state_dict": EXPECTED_WEIGHTS, "state_dict_ema": None},
    "torchvision": {
        "model": STALE_WEIGHTS,
        "model_ema": add_prefix("module.", EXPECTED_WEIGHTS) | {"n_averaged": torch.tensor(4)},
    },
    "ema_of_parameters_only": {"model": STALE_WEIGHTS, "ema": dict(REFERENCE_MODEL.named_parameters())},
    "nonstandard_key": {"weights": EXPECTED_WEIGHTS},
    "lightning": {"state_dict": add_prefix("model.", EXPECTED_WEIGHTS) | {"criterion.weight": torch.ones(2)}},
    "lightning_compiled": {"state_dict": add_prefix("net._orig_mod.", EXPECTED_WEIGHTS)},
    "lightning_with_ema": {
        "state_dict": add_prefix("model.", STALE_WEIGHTS) | add_prefix("model_ema.module.", EXPECTED_WEIGHTS)
    },
    "lightning_ema_callback": {"state_dict": STALE_WEIGHTS, "callbacks": {"EMA": {"ema_state_dict": EXPECTED_WEIGHTS}}},
    "swa_without_batch_norm_statistics": {
        "state_dict": EXPECTED_WEIGHTS,
        "callbacks": {"StochasticWeightAveraging": {"n_averaged": 3, "average_model_state": STALE_WEIGHTS}},
    },
    "lightning_weight_averaging": {
        "state_dict": add_prefix("model.", EXPECTED_WEIGHTS),
        "current_model_state": add_prefix("model.", STALE_WEIGHTS),
    },
}


@pytest.mark.parametrize(
    "save_options", [{}, {"pickle_protocol": 4}, {"_use_new_zipfile_serialization": False}], ids=str
)
@pytest.mark.parametrize("layout", CHECKPOINT_LAYOUTS)
def test_loader_selects_correct_weights_from_checkpoint(load_reference, tmp_path, layout, save_options):
    torch.save(UNRELATED_ENTRIES | CHECKPOINT_LAYOUTS[layout], tmp_path / "last.ckpt", **save_options)
    assert torch.equal(
        load_reference(tmp_path / "last.ckpt", **CUSTOM_NETWORK_SETTINGS).module(PIXELS), REFERENCE_MODEL(PIXELS)
    )


def test_pickled_callable_is_not_executed(load_reference, tmp_path):
    torch.save(
        {"state_dict": EXPECTED_WEIGHTS, "callback": FileCreatingObject(tmp_path / "touched")}, tmp_path / "last.ckpt"
    )
    assert torch.equal(
        load_reference(tmp_path / "last.ckpt", **CUSTOM_NETWORK_SETTINGS).module(PIXELS), REFERENCE_MODEL(PIXELS)
    )
    assert not (tmp_path / "touched").exists()


@pytest.mark.parametrize(
    ("checkpoint", "key"),
    [
        ({"student": STALE_WEIGHTS, "teacher": EXPECTED_WEIGHTS}, "teacher"),
        ({"state_dict": add_prefix("student.", STALE_WEIGHTS) | add_prefix("teacher.", EXPECTED_WEIGHTS)}, "teacher"),
        ({"state_dict": add_prefix("body.", EXPECTED_WEIGHTS) | {"head.weight": torch.ones(2, 2)}}, "body"),
    ],
)
def test_ambiguous_checkpoint_requires_weights_key(load_reference, tmp_path, checkpoint, key):
    torch.save(checkpoint, tmp_path / "last.ckpt")
    with pytest.raises(InputError, match=f"--weights-key.*{key}"):
        load_reference(tmp_path / "last.ckpt", **CUSTOM_NETWORK_SETTINGS)
    assert torch.equal(
        load_reference(tmp_path / "last.ckpt", weights_key=key, **CUSTOM_NETWORK_SETTINGS).module(PIXELS),
        REFERENCE_MODEL(PIXELS),
    )


def test_weights_of_deeper_network_are_rejected(load_reference, tmp_path):
    torch.save(
        {"state_dict": add_prefix("model.", external_networks.build_cnn(depth=2).state_dict())}, tmp_path / "last.ckpt"
    )
    with pytest.raises(InputError, match="7 unexpected"):
        load_reference(tmp_path / "last.ckpt", **CUSTOM_NETWORK_SETTINGS)


def test_single_logit_head_is_detected(load_reference, tmp_path):
    original = external_networks.build_cnn(num_classes=1).eval()
    torch.save(original.state_dict(), tmp_path / "binary.pt")
    probability = load_reference(tmp_path / "binary.pt", **CUSTOM_NETWORK_SETTINGS).module(PIXELS).softmax(1)[:, 1]
    torch.testing.assert_close(probability, original(PIXELS).sigmoid()[:, 0])


def test_reassigned_buffers_load_with_saved_shape_and_dtype(load_reference, tmp_path):
    original = external_networks.ReassignedBufferNetwork()
    original.center, original.scale = torch.rand(1, 3, 1, 1), torch.tensor(2.5)
    torch.save(original.state_dict(), tmp_path / "buffers.pt")
    loaded = load_reference(
        tmp_path / "buffers.pt",
        **CUSTOM_NETWORK_SETTINGS | {"network": "tests.fixtures.external_networks:ReassignedBufferNetwork"},
    )
    assert torch.equal(loaded.module(PIXELS), original(PIXELS))


def test_googlenet_requires_explicit_transform_input(tmp_path):
    original = torchvision.models.googlenet(num_classes=2, transform_input=True, init_weights=False)
    pixels = torch.rand(4, 3, 32, 32)
    torch.optim.swa_utils.update_bn([pixels], original)
    torch.save(original.state_dict(), tmp_path / "weights.pth")

    def load_googlenet(**overrides):
        settings = ModelSettings.parse({"network": "torchvision/googlenet", "mean": 0, "std": 1} | overrides)
        return load_model(str(tmp_path / "weights.pth"), settings, (3, 32, 32), ["a", "b"]).module

    with pytest.raises(InputError, match="transform_input=true"):
        load_googlenet()
    assert torch.equal(load_googlenet(network_options="transform_input=true")(pixels), original.eval()(pixels))


def test_function_model_applies_mean_std_and_options(load_reference):
    loaded = load_reference("tests.fixtures.external_networks:build_linear_model", mean="0.5,0.4,0.3", std=0.25)
    expected = external_networks.build_linear_model()((PIXELS - torch.tensor([0.5, 0.4, 0.3]).view(3, 1, 1)) / 0.25)
    assert torch.equal(loaded.module(PIXELS), expected)
    assert (
        len(load_reference("tests.fixtures.external_networks:build_cnn", network_options="depth=3").module.network[0])
        == 3
    )


@pytest.mark.parametrize(
    "setting", [{"mean": 0.3}, {"std": 0.3}, {"network": "mlp"}, {"network_options": "depth=14"}, {"weights_key": "a"}]
)
def test_setting_that_conflicts_with_checkpoint_is_rejected(load_reference, sample_run, setting):
    with pytest.raises(InputError, match=f"^{next(iter(setting))} cannot be applied"):
        load_reference(sample_run, **setting)


def test_repeating_stored_settings_preserves_identity(cli, load_reference, brightness_data, tmp_path):
    settings = {
        "network": "tests.fixtures.external_networks:build_cnn",
        "network_options": "depth=2",
        "mean": 0.5,
        "std": 0.2,
    }
    evaluation = cli("evaluate", data=brightness_data, run=settings["network"], out=tmp_path, **settings)
    assert load_reference(tmp_path, **settings).identity == evaluation.model.identity
