"""Tests asynchronous transfers and adaptive batch sizes on the simulated GPU."""

import copy

import pytest
import torch

from tests.fixtures.networks import build_small_cnn
from trainyard.errors import TrainyardError
from trainyard.runtime.device import initialize_device
from trainyard.runtime.device_transfer import transfer_module, transfer_tensors
from trainyard.runtime.out_of_memory import AdaptiveBatchSize


def test_transfer_tensors_handles_any_dtype_and_layout_without_sync(gpu):
    tensors = {
        "odd_byte_count": torch.tensor([True, False, True]),
        "scalar": torch.tensor(7),
        "transposed": torch.rand(3, 5).T,
        "bf16": torch.rand(3).bfloat16(),
        "empty": torch.empty(0, 2),
    }
    transferred = transfer_tensors(tensors, initialize_device("cuda"))
    assert gpu.syncs.total() == 0
    assert all(tensor.is_cuda for tensor in transferred.values())
    torch.testing.assert_close({name: tensor.cpu() for name, tensor in transferred.items()}, tensors, rtol=0, atol=0)


def test_transfer_module_does_not_sync(gpu):
    network, pixels = build_small_cnn(10).eval(), torch.rand(2, 3, 32, 32)
    gpu_network = transfer_module(copy.deepcopy(network), initialize_device("cuda"))
    assert gpu.syncs.total() == 0
    assert torch.equal(gpu_network(pixels.cuda()).cpu(), network(pixels))


def test_adaptive_batch_size_halves_until_batch_fits(gpu):
    rows, batch_size = torch.arange(100, device="cuda"), AdaptiveBatchSize(64)
    gpu.largest_tensor = 20 * 8
    batches = batch_size.map_batches(lambda row_slice: rows[row_slice] * 1, 100)
    assert [row for batch in batches for row in batch.tolist()] == list(range(100))
    assert batch_size.image_count == 16
    gpu.largest_tensor = 1
    with pytest.raises(TrainyardError, match="even one image"):
        batch_size.map_batches(lambda row_slice: rows[row_slice] * 1, 100)
