"""Tests that CUDA graphs and eager execution produce identical results on a real GPU."""

import pytest
import torch

from tests.fixtures import cuda_graph_networks as networks
from tests.fixtures.commands import assert_same_state
from tests.fixtures.cuda_graph_checks import (
    assert_graph_replay_respects_seed_after,
    assert_same_attack_output,
    attack_new_network,
    disable_cuda_graphs,
    run_eight_forward_passes,
    synchronize_during_capture,
)
from trainyard.schemas.settings.registry import STRATEGIES


@pytest.fixture
def graph_replays(monkeypatch):
    """A list that records the graph's ID on each replay."""
    graph_ids, original_replay = [], torch.cuda.CUDAGraph.replay

    def record_replay(graph):
        graph_ids.append(id(graph))
        original_replay(graph)

    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", record_replay)
    return graph_ids


@pytest.mark.parametrize("build_network", networks.CAPTURABLE + networks.HOST_DEPENDENT)
def test_graph_is_used_only_when_it_matches_eager_execution(graph_replays, build_network):
    with disable_cuda_graphs():
        expected = run_eight_forward_passes(build_network)
    assert torch.equal(run_eight_forward_passes(build_network), expected)
    assert bool(graph_replays) == (build_network in networks.CAPTURABLE)


@pytest.mark.parametrize(
    "overrides", [["shards=1"], *(["shards=3", f"strategy={name}"] for name in STRATEGIES)], ids=str
)
def test_training_with_graphs_is_bit_identical_to_eager(run_training, graph_replays, tmp_path, overrides):
    with disable_cuda_graphs():
        run_training(*overrides, out="eager")
    run_training(*overrides, out="graphs")
    assert graph_replays
    assert_same_state(tmp_path / "graphs", tmp_path / "eager")


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_attack_with_graphs_matches_eager(graph_replays, norm):
    options = {"attack": "auto", "norm": norm, "epsilons": [0.002 if norm == "linf" else 0.1], "steps": 20}
    with disable_cuda_graphs():
        expected = attack_new_network(networks.build_deterministic, 50, **options)
    assert_same_attack_output(attack_new_network(networks.build_deterministic, 50, **options), expected)
    assert graph_replays


def test_graph_replay_respects_seed_after_failed_capture():
    assert_graph_replay_respects_seed_after(synchronize_during_capture)
