"""Tests `CudaGraphPool` on the simulated GPU."""

import pytest
import torch

from tests.fixtures import cuda_graph_networks as networks
from tests.fixtures.cuda_graph_checks import (
    assert_graph_replay_respects_seed_after,
    disable_cuda_graphs,
    run_eight_forward_passes,
    synchronize_during_capture,
)


@pytest.mark.parametrize("build_network", networks.CAPTURABLE + networks.HOST_DEPENDENT)
def test_graph_is_used_only_when_it_matches_eager_execution(gpu, build_network):
    with disable_cuda_graphs():
        expected = run_eight_forward_passes(build_network)
    assert torch.equal(run_eight_forward_passes(build_network), expected)
    assert gpu.graph_launches == (6 if build_network in networks.CAPTURABLE else 0)
    assert gpu.failed_captures == 0


def test_network_using_os_entropy_is_not_captured(gpu):
    run_eight_forward_passes(networks.build_with_os_entropy)
    assert gpu.captures == 0


def test_graph_replay_respects_seed_after_failed_capture(gpu):
    assert_graph_replay_respects_seed_after(synchronize_during_capture)
    assert (gpu.captures, gpu.failed_captures) == (2, 1)
