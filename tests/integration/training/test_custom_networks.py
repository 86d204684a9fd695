"""Custom networks with unusual layers train deterministically, across worker counts and resumption."""

import numpy as np
import pytest
import torch
from PIL import Image

from tests.fixtures.commands import REPOSITORY_ROOT, assert_same_state, load_final_checkpoint
from tests.fixtures.training_builders import simulate_interruption
from trainyard.data.prepared_dataset import PreparedDataset
from trainyard.models.checkpoints.training_hashes import match_training_hashes, pack_training_hashes
from trainyard.storage import parse_storage_path
from trainyard.training.worker_group import WorkerGroup

STATEFUL_NETWORK_OVERRIDES = [
    "model=tests.fixtures.networks:build_stateful_random_network",
    "shards=3",
    "threads=1",
    "optimizer.lr=0.01",
]
BUFFER_ASSIGNING_NETWORK = "model.name=tests.fixtures.networks:build_buffer_assigning_network"


def train_steps(trainer, step_count):
    for _ in range(step_count):
        trainer.train_step(WorkerGroup())
    return trainer.state.named_tensors


def test_host_rng_and_counter_buffers_are_independent_of_worker_count(run_training, tmp_path, monkeypatch):
    monkeypatch.chdir(REPOSITORY_ROOT)
    assert run_training(*STATEFUL_NETWORK_OVERRIDES, out="one_worker").dropped_steps == 0
    run_training(*STATEFUL_NETWORK_OVERRIDES, out="two_workers", workers=2)
    assert_same_state(tmp_path / "one_worker", tmp_path / "two_workers")


@pytest.mark.parametrize("strategy", ["all-reduce", "local-sgd", "sync-servers"])
def test_counter_buffers_advance_once_per_step_and_resume_exactly(run_training, tmp_path, strategy):
    overrides = [*STATEFUL_NETWORK_OVERRIDES, "steps=13", "weight_average=0.5", f"strategy.name={strategy}"]
    if strategy != "all-reduce":
        overrides.append("strategy.period=2")
    run_training(*overrides, out="reference")
    tensors = load_final_checkpoint(tmp_path / "reference").tensors
    assert tensors["network.0.calls"] == 2**40 + 13
    assert tensors["network.3.num_batches_tracked"] == 13
    assert tensors["network.0.odd"]
    assert tensors["network.0.least"].isfinite()

    run_training(*overrides)
    simulate_interruption(tmp_path / "run", lost_checkpoint_count=2)
    run_training(*overrides)
    assert_same_state(tmp_path / "reference", tmp_path / "run")


@pytest.mark.parametrize("overrides", [[], ["shards=2"], ["activations=recompute"]])
@pytest.mark.parametrize("update_mode", ["attribute", "data", "from_a_number"])
def test_assigned_buffer_matches_buffer_updated_in_place(create_trainer, update_mode, overrides):
    actual, expected = (
        train_steps(create_trainer(BUFFER_ASSIGNING_NETWORK, f"model.update_mode={mode}", *overrides), 3)
        for mode in (update_mode, "in_place")
    )
    assert actual["network.0.mean"].min() > 0.5
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_buffer_initialized_to_none_is_updated_and_saved(run_training, tmp_path):
    run_training(BUFFER_ASSIGNING_NETWORK, "model.update_mode=from_none")
    assert load_final_checkpoint(tmp_path / "run").tensors["network.0.mean"].min() > 0.5


def test_parameter_with_reassigned_data_is_still_trained(create_trainer):
    trainer = create_trainer("model=tests.fixtures.networks:build_weight_clipping_network")
    initial_weight = trainer.model.network.weight.detach().clone()
    tensors = train_steps(trainer, 2)
    assert not torch.equal(trainer.model.network.weight, initial_weight)
    assert torch.equal(trainer.model.network.weight, tensors["network.weight"])


@pytest.fixture(scope="module")
def two_color_data(cli, tmp_path_factory):
    """A prepared dataset of red and green noise images."""
    directory = tmp_path_factory.mktemp("colors")
    rng = np.random.default_rng(0)
    for channel, class_name in enumerate(("red", "green")):
        (directory / "source" / class_name).mkdir(parents=True)
        for index in range(60):
            pixels = rng.integers(0, 128, (8, 8, 3), np.uint8)
            pixels[..., channel] += 100
            Image.fromarray(pixels).save(directory / "source" / class_name / f"{index}.png")
    cli("prepare", dataset="folder", source=directory / "source", out=directory / "data")
    return directory / "data"


@pytest.mark.parametrize("variant", ["plain", "auxiliary", "one_logit"])
def test_network_with_lazy_layers_and_squeezed_outputs_converges(run_training, two_color_data, variant):
    overrides = ["model.name=tests.fixtures.networks:build_lazy_squeezing_network", f"model.variant={variant}"]
    assert run_training(*overrides, "steps=30", "shards=2", data=two_color_data).validation_accuracy == 1


def test_checkpoint_records_training_images_including_those_of_initial_weights(run_training, tmp_path, sample_data):
    dataset = PreparedDataset(parse_storage_path(sample_data))

    def get_recorded_fractions(run_name):
        hashes = load_final_checkpoint(tmp_path / run_name).metadata.trained_on
        splits = ("train", "validation", "test")
        return [match_training_hashes(dataset.read_digests(split), hashes).mean() for split in splits]

    run_training("steps=1", out="from_scratch")
    trained_on = pack_training_hashes(dataset.read_digests("validation"))
    pretrained = load_final_checkpoint(tmp_path / "from_scratch").with_metadata(trained_on=trained_on)
    (tmp_path / "pretrained").write_bytes(pretrained.to_bytes())
    run_training("steps=1", f"init.weights={tmp_path / 'pretrained'}", out="finetuned")
    assert get_recorded_fractions("from_scratch") == [1, 0, 0]
    assert get_recorded_fractions("finetuned") == [1, 1, 0]
