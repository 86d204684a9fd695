"""Initial weights, frozen parameters and the linear probe."""

import os
import shutil

import pytest
import torch
from safetensors.torch import save_file

from tests.fixtures import networks
from tests.fixtures.commands import assert_same_state, load_final_checkpoint
from tests.fixtures.training_builders import simulate_interruption
from trainyard.errors import InputError
from trainyard.models.architectures.model_zoo import download_pretrained_weights
from trainyard.models.loading.loader import read_checkpoint_or_state_dict
from trainyard.schemas.recipes import load_recipe
from trainyard.schemas.settings.parsing import parse_pairs
from trainyard.storage import parse_storage_path
from trainyard.training import finetuning
from trainyard.training.plan import resolve_recipe

SMALL_RESNET = "model={name: resnet, depth: 8}"
TINY_CNN_HEAD = {"6.weight", "6.bias"}


def save_initial_weights(directory, class_count=10, width=8):
    """Save a randomized tiny CNN, and return its state dict and the `init.weights` override that references it."""
    network = networks.build_tiny_cnn(class_count, width)
    for parameter in network.parameters():
        torch.nn.init.normal_(parameter, std=0.1)
    network(torch.rand(4, 3, 32, 32))  # updates the BatchNorm statistics
    save_file(network.state_dict(), directory / "initial.safetensors")
    return network.state_dict(), f"init.weights={directory}/initial.safetensors"


def find_equal_tensors(model, tensors):
    return {name for name, tensor in model.state_dict().items() if torch.equal(tensor, tensors[name])}


def test_init_step_selects_checkpoint_of_source_run(create_trainer, sample_run):
    model = create_trainer(SMALL_RESNET, f"init.weights={sample_run}", "init.step=80").model
    expected_tensors = read_checkpoint_or_state_dict(parse_storage_path(sample_run), 80).tensors
    assert find_equal_tensors(model, expected_tensors) == set(model.state_dict())
    with pytest.raises(InputError, match=r"no checkpoint at step 81.*\[40, 80, 120, 160\]"):
        create_trainer(SMALL_RESNET, f"init.weights={sample_run}", "init.step=81")


def test_different_class_count_reinitializes_only_head(create_trainer, tmp_path):
    tensors, weights_override = save_initial_weights(tmp_path, class_count=1000)
    network = create_trainer(weights_override).model.network
    assert set(network.state_dict()) - find_equal_tensors(network, tensors) == TINY_CNN_HEAD


def test_restore_patterns_select_tensors(create_trainer, tmp_path):
    tensors, weights_override = save_initial_weights(tmp_path)
    network = create_trainer(weights_override, "init.restore=0.*,6.*,!*.bias").model.network
    assert find_equal_tensors(network, tensors) == {"0.weight", "6.weight"}


def test_shape_mismatch_outside_head_is_rejected(create_trainer, tmp_path):
    _, weights_override = save_initial_weights(tmp_path, width=4)
    with pytest.raises(InputError, match=r"different shape: network\.0\.bias"):
        create_trainer(weights_override)


@pytest.mark.parametrize("strategy", ["all-reduce", "local-sgd", "async-servers"])
def test_frozen_parameters_and_statistics_remain_bit_identical(run_training, tmp_path, strategy):
    initial, weights_override = save_initial_weights(tmp_path)
    run_training(weights_override, "freeze=!6.*", "shards=2", "weight_average=0.5", f"strategy={strategy}")
    final = load_final_checkpoint(tmp_path / "run").tensors
    assert {name for name in initial if not torch.equal(final[f"network.{name}"], initial[name])} == TINY_CNN_HEAD


def test_freeze_statistics_leaves_affine_parameters_trainable(run_training, tmp_path):
    initial, weights_override = save_initial_weights(tmp_path)
    run_training(weights_override, "freeze_statistics=true")
    final = load_final_checkpoint(tmp_path / "run").tensors
    assert torch.equal(final["network.1.running_var"], initial["1.running_var"])
    assert not torch.equal(final["network.1.weight"], initial["1.weight"])


def test_freeze_share_freezes_leading_parameters_only_with_initial_weights(create_trainer, tmp_path):
    def list_trainable_names(*overrides):
        network = create_trainer(*overrides).model.network
        return [name for name, parameter in network.named_parameters() if parameter.requires_grad]

    _, weights_override = save_initial_weights(tmp_path)
    assert list_trainable_names(weights_override, "freeze_share=0.7") == ["6.weight", "6.bias"]
    assert len(list_trainable_names("freeze_share=0.7")) == 6


@pytest.mark.parametrize("stream", ["never", "always"])
def test_linear_probe_fits_only_head(create_trainer, sample_run, stream, monkeypatch):
    monkeypatch.setattr(finetuning, "MAX_LINEAR_PROBE_IMAGES", 300)
    overrides = [SMALL_RESNET, f"init.weights={sample_run}", "init.restore=!head.*", f"stream={stream}"]
    baseline, probed = create_trainer(*overrides), create_trainer(*overrides, "init.head=probe")
    baseline_tensors = baseline.model.state_dict()
    changed_names = set(baseline_tensors) - find_equal_tensors(probed.model, baseline_tensors)
    assert changed_names == {"network.head.weight", "network.head.bias"}

    held_out_pixels, labels = probed.data_loader.get_first_pixels(500)[300:], probed.data_loader.labels[300:500]
    baseline_accuracy, probed_accuracy = (
        (trainer.model.eval()(held_out_pixels).argmax(1).numpy() == labels).mean() for trainer in (baseline, probed)
    )
    assert probed_accuracy > max(0.8, baseline_accuracy + 0.2)


def test_resume_does_not_require_initial_weights_file(run_training, tmp_path):
    _, weights_override = save_initial_weights(tmp_path)
    run_training(weights_override, "freeze=0.*")
    shutil.copytree(tmp_path / "run", tmp_path / "reference")
    simulate_interruption(tmp_path / "run")
    (tmp_path / "initial.safetensors").unlink()
    run_training(weights_override, "freeze=0.*")
    assert_same_state(tmp_path / "reference", tmp_path / "run")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["freeze=stage9.*"], "freeze: 'stage9.*' matches no tensor; names look like .*head.bias"),
        (["init.weights=unread_path", "init.restore=*,!logits.*"], "'!logits.*' matches no tensor"),
        (["optimizer.groups.a.match=nothing"], "matches no tensor"),
        (["freeze=*"], "no parameter to train"),
        (["init.weights=pretrained"], "requires a timm or torchvision network"),
        (["init.step=5"], "needs a run"),
        (["init.weights=model.ckpt-5000"], "TensorFlow checkpoint"),
        (["mean=0.5"], "1 or 3 values each"),
    ],
)
def test_invalid_finetuning_settings_are_rejected_without_data(overrides, message):
    with pytest.raises(InputError, match=message):
        resolve_recipe(load_recipe("sample", parse_pairs(overrides)), 1)


@pytest.mark.parametrize(
    ("file_name", "content", "weights_path"),
    [
        ("inception_v3.ckpt", bytes(40) + (0xDB4775248B80FB57).to_bytes(8, "little"), "inception_v3.ckpt"),
        ("model.ckpt.index", b"", "model.ckpt"),
        ("saved_model.pb", b"", "."),
    ],
    ids=["file", "prefix", "directory"],
)
def test_tensorflow_checkpoint_is_rejected_with_alternative(create_trainer, tmp_path, file_name, content, weights_path):
    (tmp_path / file_name).write_bytes(content)
    with pytest.raises(InputError, match=r"TensorFlow checkpoint.*timm/inception_v3\.tf_in1k"):
        create_trainer(f"init.weights={tmp_path / weights_path}")


def test_content_references_include_initial_weights():
    recipe = load_recipe("sample", parse_pairs(["model=custom:net", "init.weights=s3://bucket/run"]))
    assert recipe.content_references == ["s3://bucket/run", "custom:net"]
    assert load_recipe("finetune").content_references == []


@pytest.mark.skipif(os.environ.get("HF_HUB_OFFLINE") == "1", reason="downloads from the Hugging Face hub")
def test_pretrained_weights_set_normalization_and_evaluate_without_download(cli, sample_data, tmp_path, monkeypatch):
    overrides = ["steps=1", "batch_size=2", "resize=32", "freeze=!fc.*", "train_on=all"]
    cli("train", data=sample_data, recipe="finetune-resnet18", set=overrides, out=tmp_path / "run")
    tensors = load_final_checkpoint(tmp_path / "run").tensors
    pretrained = download_pretrained_weights("timm/resnet18.a1_in1k", (3, 32, 32))
    assert torch.equal(tensors["network.layer4.1.bn2.running_var"], pretrained["layer4.1.bn2.running_var"])
    assert tensors["standardise.mean"].flatten().tolist() == pytest.approx([0.485, 0.456, 0.406])

    monkeypatch.setattr("timm.models._builder.load_pretrained", lambda *_, **__: pytest.fail("unexpected download"))
    assert cli("evaluate", data=sample_data, run=tmp_path / "run", limit=4, out=tmp_path / "evaluation").count == 4
