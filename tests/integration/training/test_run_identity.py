"""A run resumes only with the code, initial weights and precision that it started with."""

import json
import sys

import pytest
import torch
from safetensors.torch import save_file

from tests.fixtures import networks
from tests.fixtures.commands import assert_same_state
from tests.fixtures.training_builders import simulate_interruption
from trainyard.distributed.backends.local import LocalBackend
from trainyard.errors import InputError, TrainyardError

NETWORK_SOURCE = """
from torch import nn
import edited_layers

def net(num_classes):
    return nn.Sequential(nn.Flatten(), edited_layers.ACTIVATION(), nn.Linear(3072, num_classes))
"""


def unload_custom_modules():
    """Make the next run import the custom network again, as a new process would."""
    for module_name in ("edited_network", "edited_layers"):
        sys.modules.pop(module_name, None)


@pytest.fixture
def layers_file(tmp_path, monkeypatch):
    """The source file of a module that the custom network `edited_network:net` imports."""
    (tmp_path / "edited_network.py").write_text(NETWORK_SOURCE)
    (tmp_path / "edited_layers.py").write_text("from torch.nn import ReLU as ACTIVATION\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path / "edited_layers.py"
    unload_custom_modules()


def test_edited_network_dependency_prevents_resume_until_reverted(run_training, tmp_path, layers_file):
    run_training("model=edited_network:net")
    simulate_interruption(tmp_path / "run")
    original_source = layers_file.read_text()
    layers_file.write_text(original_source.replace("ReLU", "Tanh"))
    unload_custom_modules()
    with pytest.raises(InputError, match=r"code of edited_network:net has changed \(.*edited_layers"):
        run_training("model=edited_network:net")
    layers_file.write_text(original_source)
    unload_custom_modules()
    assert run_training("model=edited_network:net").checkpoints == [4, 8, 12]


def test_worker_with_different_code_is_rejected(run_training, layers_file, monkeypatch):
    start_backend = LocalBackend.start

    def edit_and_start(backend, worker_config):
        layers_file.write_text(layers_file.read_text().replace("ReLU", "Tanh"))
        start_backend(backend, worker_config)

    monkeypatch.setattr(LocalBackend, "start", edit_and_start)
    with pytest.raises(TrainyardError, match=r"a worker's inputs differ.*edited_layers"):
        run_training("model=edited_network:net", workers="1:2")


def test_changed_initial_weights_at_same_path_are_rejected(run_training, tmp_path):
    weights_path = tmp_path / "initial.safetensors"
    save_file(networks.build_tiny_cnn().state_dict(), weights_path)
    run_training(f"init.weights={weights_path}")
    save_file(networks.build_tiny_cnn().state_dict(), weights_path)
    with pytest.raises(InputError, match=r"weights in init\.weights=.* have changed"):
        run_training(f"init.weights={weights_path}")


@pytest.mark.parametrize("restore_pattern", ["*", "!head.*"])
def test_initial_weights_of_deeper_network_are_rejected(create_trainer, tmp_path, restore_pattern):
    deeper_network = create_trainer("model={name: resnet, depth: 14}").model.network
    torch.save({name: tensor.clone() for name, tensor in deeper_network.state_dict().items()}, tmp_path / "deeper.pth")
    overrides = ["model={name: resnet, depth: 8}", f"init.weights={tmp_path / 'deeper.pth'}"]
    with pytest.raises(InputError, match="belongs to a different network"):
        create_trainer(*overrides, f"init.restore={restore_pattern}")
    network = create_trainer(*overrides, "init.restore=stem.*").model.network
    assert torch.equal(network.stem.weight, deeper_network.stem.weight)


def test_initial_weights_load_from_lightning_checkpoint(create_trainer, tmp_path):
    tensors = networks.build_tiny_cnn().state_dict()
    torch.save({"state_dict": {f"model.{name}": tensor for name, tensor in tensors.items()}}, tmp_path / "last.ckpt")
    network = create_trainer(f"init.weights={tmp_path / 'last.ckpt'}").model.network
    assert torch.equal(network[0].weight, tensors["0.weight"])


def test_resumed_run_keeps_recorded_precision_on_different_hardware(run_training, tmp_path, monkeypatch):
    def set_preferred_dtype(dtype):
        monkeypatch.setattr("trainyard.training.run_identity.resolve_compute_dtype", lambda *_: dtype)

    set_preferred_dtype(torch.bfloat16)
    run_training(out="reference")
    run_training()
    simulate_interruption(tmp_path / "run")
    set_preferred_dtype(torch.float32)
    assert run_training().precision == "bfloat16"
    assert_same_state(tmp_path / "reference", tmp_path / "run")


def test_run_with_removed_recipe_key_resumes(run_training, tmp_path):
    run_training()
    simulate_interruption(tmp_path / "run")
    identity = json.loads((tmp_path / "run/run.json").read_text())
    identity["recipe"]["kernels"] = "triton"
    (tmp_path / "run/run.json").write_text(json.dumps(identity))
    assert run_training().checkpoints == [4, 8, 12]
