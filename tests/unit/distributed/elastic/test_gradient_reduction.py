"""The reduction of gradients across ranks, in buckets during the backward pass or in one transfer after it."""

import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

from tests.fakes.gpu.install import gpu  # noqa: F401 - a fixture
from tests.fixtures.training_builders import build_test_trainer
from tests.fixtures.worker_groups import run_on_each_rank
from trainyard.runtime.device import initialize_device
from trainyard.training import gradients
from trainyard.training.flat_tensors import count_padded_elements
from trainyard.training.worker_group import WorkerGroup

#: A model that uses no random numbers, because ranks that are threads use the same global generators.
RESNET_OVERRIDES = ["model={name: resnet, depth: 8}", "shards=3"]


class RecordingWorkerGroup(WorkerGroup):
    """Rank 0 of two. Each scatter appends its column count to `events`, and returns its input."""

    world_size = 2

    def __init__(self):
        super().__init__()
        self.events = []

    def scatter_async(self, local_rows, shard_count):
        self.events.append(local_rows.shape[1])
        return super().scatter_async(local_rows, shard_count)


class ReusedAndUnusedLayers(nn.Module):
    """Calls the layer `first` twice, and never calls the layer `unused`."""

    def __init__(self):
        super().__init__()
        self.first = nn.Conv2d(3, 3, 3)
        self.unused = nn.Linear(9, 9)
        self.last = nn.Linear(3, 2)

    def forward(self, pixels):
        return self.last(self.first(self.first(pixels)).mean((2, 3))).square().sum()


@pytest.mark.parametrize("world_size", [2, 4])
@pytest.mark.parametrize("bucket_bytes", [2**15, 2**30], ids=["bucketed", "unbucketed"])
def test_state_matches_single_worker_for_any_world_size_and_bucket_size(
    sample_data, monkeypatch, world_size, bucket_bytes
):
    monkeypatch.setattr(gradients, "BUCKET_BYTES", bucket_bytes)
    reference_trainer, *trainers = (build_test_trainer(sample_data, *RESNET_OVERRIDES) for _ in range(world_size + 1))

    def train_rank(group):
        group.rendezvous(None)
        for _ in range(2):
            trainers[group.rank].train_step(group)

    for _ in range(2):
        reference_trainer.train_step(WorkerGroup())
    run_on_each_rank(train_rank, world_size)
    assert all(torch.equal(trainer.state.values, reference_trainer.state.values) for trainer in trainers)


def test_most_of_large_gradient_is_sent_during_backward_pass(sample_data):
    trainer = build_test_trainer(sample_data, "model=tests.fixtures.networks:build_large_network", "shards=2")
    group = RecordingWorkerGroup()
    trainer.model.network[0].weight.register_hook(lambda _: group.events.append("first_layer_gradient"))
    trainer.train_step(group)
    early_column_counts = group.events[: group.events.index("first_layer_gradient")]
    assert len(early_column_counts) == 3
    assert sum(early_column_counts) > 0.95 * len(trainer.state.weights)


def test_buckets_add_no_graph_launch_or_synchronization_on_gpu(gpu, sample_data, monkeypatch):  # noqa: F811
    def train_with_bucket_size(bucket_bytes):
        monkeypatch.setattr(gradients, "BUCKET_BYTES", bucket_bytes)
        trainer = build_test_trainer(sample_data, *RESNET_OVERRIDES, device=initialize_device("cuda"))
        for _ in range(4):
            gpu.reset_counts()
            trainer.train_step(group := RecordingWorkerGroup())
        assert (gpu.graph_launches, gpu.syncs.total()) == (2, 0)  # one for forward and backward, one for the update
        return trainer.state.values.cpu(), len(group.events)

    unbucketed_state, unbucketed_transfer_count = train_with_bucket_size(2**30)
    bucketed_state, bucketed_transfer_count = train_with_bucket_size(2**15)
    assert unbucketed_transfer_count == 1 < bucketed_transfer_count
    assert torch.equal(unbucketed_state, bucketed_state)


@pytest.mark.parametrize("bucket_bytes", [32, 256])
def test_bucketed_collector_matches_unbucketed_collector(monkeypatch, bucket_bytes):
    network = ReusedAndUnusedLayers().to(memory_format=torch.channels_last)
    pixels = torch.rand(2, 3, 8, 8)
    parameters = list(network.parameters())
    unbucketed_collector = gradients.GradientCollector(parameters)
    monkeypatch.setattr(gradients, "BUCKET_BYTES", bucket_bytes)
    bucketed_collector = gradients.GradientCollector(parameters)
    completed_buckets = []
    rows = torch.full((2, count_padded_elements(parameters)), torch.nan)
    for collector, row in zip((unbucketed_collector, bucketed_collector), rows, strict=True):
        collector.write_gradients(network(pixels), row, completed_buckets.append)
        collector.accumulate_gradients(network(1 - pixels), row)
    assert torch.equal(*rows)
    assert completed_buckets == list(range(len(bucketed_collector.buckets))) != []


def test_bucketed_collector_frees_gradients_during_backward_pass(monkeypatch):
    monkeypatch.setattr(gradients, "BUCKET_BYTES", 32)
    network = ReusedAndUnusedLayers().to(memory_format=torch.channels_last)
    parameters = list(network.parameters())
    storage_references, expiry_results = [], []
    network.last.weight.register_hook(
        lambda gradient: storage_references.append(StorageWeakRef(gradient.untyped_storage()))
    )
    network.first.weight.register_hook(lambda _: expiry_results.append(storage_references[0].expired()))
    row = torch.zeros(count_padded_elements(parameters))
    gradients.GradientCollector(parameters).write_gradients(network(torch.rand(2, 3, 8, 8)), row)
    assert expiry_results[0] is True
