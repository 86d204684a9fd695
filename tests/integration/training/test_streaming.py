"""Streaming training data from storage, on one worker and through the peer cache."""

import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

from tests.fixtures.commands import assert_same_state, load_final_checkpoint
from tests.fixtures.training_builders import (
    CPU,
    build_test_plan,
    build_test_trainer,
    load_batch_at,
    simulate_interruption,
)
from trainyard.data import prepared_dataset
from trainyard.data.prepared_dataset import PreparedDataset
from trainyard.errors import CorruptDataError
from trainyard.storage import parse_storage_path
from trainyard.training.builder import create_data_loader
from trainyard.training.data_loading.streaming import FILES_PER_WINDOW
from trainyard.training.rpc import RpcConnection
from trainyard.training.worker_group import WorkerGroup

IMAGES_PER_FILE = 70
IMAGE_COUNT = 3600


@pytest.fixture
def multi_file_data(cli, tmp_path, monkeypatch):
    """The sample dataset, prepared in files of `IMAGES_PER_FILE` images."""
    monkeypatch.setattr(prepared_dataset, "DATA_FILE_BYTES", IMAGES_PER_FILE * 3072)
    cli("prepare", dataset="sample", out=tmp_path / "data")
    return tmp_path / "data"


def create_streaming_loader(data_directory):
    overrides = ["stream=always", "augment.pad=0", "augment.flip=none", "batch_size=100"]
    return build_test_trainer(data_directory, *overrides).data_loader


def load_examples(loader, start, stop):
    """Return the image bytes and the label of each sample position from `start` to `stop`."""
    pixels, labels = load_batch_at(loader, start, stop)
    return list(zip(map(bytes, (255 * pixels).round().byte().numpy()), labels.tolist(), strict=True))


def test_epoch_contains_each_image_once_in_order_that_supports_random_access(multi_file_data):
    loader, other_loader = (create_streaming_loader(multi_file_data) for _ in range(2))
    examples = [
        example for start in range(0, 2 * IMAGE_COUNT, 97) for example in load_examples(loader, start, start + 97)
    ]
    first_epoch, second_epoch = examples[:IMAGE_COUNT], examples[IMAGE_COUNT : 2 * IMAGE_COUNT]
    images, labels = PreparedDataset(parse_storage_path(multi_file_data)).load_splits("train")

    assert sorted(first_epoch) == sorted(second_epoch) == sorted(zip(map(bytes, images), labels.tolist(), strict=True))
    assert first_epoch != second_epoch
    for start in (5000, 3590, 12):
        assert load_examples(other_loader, start, start + 30) == examples[start : start + 30]


@pytest.mark.parametrize("stream", ["always", "never"])
def test_train_on_all_never_samples_the_calibration_images(multi_file_data, stream):
    dataset = PreparedDataset(parse_storage_path(multi_file_data))
    plan = build_test_plan(dataset, f"stream={stream}", "train_on=all", "augment.pad=0", "augment.flip=none")
    plan = replace(plan, calibration_images=150)  # two whole files, and a part of a third
    loader = create_data_loader(plan, dataset, CPU)
    sampled = [
        example for start in range(0, plan.image_count, 10) for example in load_examples(loader, start, start + 10)
    ]
    images, labels = (array[:-150] for array in dataset.load_splits("train", "validation"))

    assert sorted(sampled) == sorted(zip(map(bytes, images), labels.tolist(), strict=True))
    assert loader.labels.tolist() == labels.tolist()


def test_epoch_reads_each_file_once_with_bounded_memory(multi_file_data, monkeypatch):
    loader = create_streaming_loader(multi_file_data)
    read_file = PreparedDataset.read_file
    image_refs = []

    def read_and_track(dataset, file):
        images, labels = read_file(dataset, file)
        image_refs.append(weakref.ref(images))
        return images, labels

    monkeypatch.setattr(PreparedDataset, "read_file", read_and_track)
    for start in range(0, IMAGE_COUNT, 100):
        loader.get_sample_rows(start, start + 100)
        assert sum(reference() is not None for reference in image_refs) <= 4 * FILES_PER_WINDOW
    file_count = IMAGE_COUNT / IMAGES_PER_FILE
    assert file_count <= len(image_refs) < file_count + FILES_PER_WINDOW + 1


@pytest.mark.parametrize("peers_unreachable", [False, True])
def test_peer_cache_reads_each_file_once_and_falls_back_to_storage(multi_file_data, monkeypatch, peers_unreachable):
    reference_loader, *loaders = (create_streaming_loader(multi_file_data) for _ in range(4))
    batch_starts = range(0, IMAGE_COUNT // 2, 90)
    expected = [example for start in batch_starts for example in load_examples(reference_loader, start, start + 90)]
    reference_loader._prefetch_pool.shutdown()
    read_file = PreparedDataset.read_file
    files_read = []

    def read_and_record(dataset, file):
        files_read.append(file)
        return read_file(dataset, file)

    monkeypatch.setattr(PreparedDataset, "read_file", read_and_record)
    if peers_unreachable:
        monkeypatch.setattr(RpcConnection, "verify_token", lambda *_: False)
    barrier = threading.Barrier(3, timeout=120)
    broadcasts = {}

    class ThreadWorkerGroup(WorkerGroup):
        world_size = 3

        def broadcast(self, content, source_rank):
            broadcasts[self.rank, source_rank] = content
            barrier.wait()
            return broadcasts[source_rank, source_rank]

    def load_shards(rank):
        group = ThreadWorkerGroup()
        group.rank = rank
        shards = []
        with loaders[rank].share_files_with(group):
            for start in batch_starts:
                shards.append(load_examples(loaders[rank], start + 30 * rank, start + 30 * (rank + 1)))
                barrier.wait()
            loaders[rank]._prefetch_pool.shutdown()
            barrier.wait()
        return shards

    with ThreadPoolExecutor(3) as pool:
        batches = zip(*pool.map(load_shards, range(3)), strict=True)
    assert [example for batch in batches for shard in batch for example in shard] == expected
    assert len(files_read) == len(set(files_read)) * (3 if peers_unreachable else 1)


def test_streamed_run_resumes_exactly_and_validates_all_images(run_training, cli, multi_file_data, tmp_path):
    overrides = ["stream=always", "shards=3", "batch_size=64", "precision=fp32", "model={name: mlp, hidden: 4}"]
    result = run_training(*overrides, data=multi_file_data, out="reference")
    run_training(*overrides, data=multi_file_data)
    simulate_interruption(tmp_path / "run")
    run_training(*overrides, data=multi_file_data)
    assert_same_state(tmp_path / "reference", tmp_path / "run")
    evaluation = cli(
        "evaluate", data=multi_file_data, run=tmp_path / "run", checkpoints="latest", out=tmp_path / "evaluation"
    )
    assert evaluation.checkpoints[0].validation_accuracy == result.validation_accuracy


def test_large_dataset_is_streamed_automatically(run_training, tmp_path, monkeypatch):
    run_training("stream=always", out="reference")
    monkeypatch.setattr("trainyard.training.plan.MAX_RESIDENT_BYTES", 2**20)
    monkeypatch.delattr(PreparedDataset, "load_splits")
    run_training()
    expected, actual = (
        load_final_checkpoint(tmp_path / name).tensors["network.0.weight"] for name in ("reference", "run")
    )
    assert torch.equal(actual, expected)


def test_corrupt_data_file_fails_run_with_file_name(run_training, multi_file_data):
    (multi_file_data / "train-00007.safetensors").write_bytes(b"corrupt")
    with pytest.raises(CorruptDataError, match="train-00007"):
        run_training("stream=always", "epochs=1", "steps=", "batch_size=600", data=multi_file_data)
