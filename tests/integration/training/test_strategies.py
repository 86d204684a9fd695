"""The local SGD and parameter server strategies, and their RPC layer."""

import pkgutil
from contextlib import closing

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.fixtures.commands import assert_same_state, list_checkpoint_steps, load_final_checkpoint
from tests.fixtures.elastic_jobs import ELASTIC_OVERRIDES
from tests.fixtures.training_builders import simulate_interruption
from trainyard.errors import InputError, TrainyardError
from trainyard.schemas.settings.registry import STRATEGIES
from trainyard.training.rpc import RpcConnection, RpcServer
from trainyard.training.strategies.parameter_server import (
    ParameterServer,
    WorkItem,
    WorkScheduler,
    partition_parameters,
)
from trainyard.training.worker_group import MembershipChangedError, WorkerGroup

PERIODIC_STRATEGIES = ["local-sgd", "sync-servers", "async-servers"]


def train_one_period(trainer, group=None):
    open_strategy = pkgutil.resolve_name(STRATEGIES[trainer.plan.recipe.strategy.name])
    with open_strategy(trainer, group or WorkerGroup()) as train_until_sync:
        train_until_sync()
    return trainer.state


def train_with_all_reduce(trainer):
    for _ in range(trainer.plan.step_count):
        trainer.train_step(WorkerGroup())
    return trainer.state


def create_single_server(trainer):
    (partition,) = partition_parameters(trainer.state, trainer.parameter_groups, server_count=1)
    return ParameterServer(trainer.state, partition, trainer.plan, quorum=1, step_fraction=1)


@pytest.mark.parametrize("optimizer_name", ["sgd", "adam"])
@pytest.mark.parametrize("server_count", [1, 3, 64])
def test_sync_servers_with_full_quorum_match_all_reduce(create_trainer, server_count, optimizer_name):
    overrides = ["shards=3", "weight_average=0.5", "optimizer.lr=0.01", f"optimizer.name={optimizer_name}"]
    state = train_one_period(
        create_trainer(*overrides, "strategy.name=sync-servers", f"strategy.servers={server_count}")
    )
    torch.testing.assert_close(state.named_tensors, train_with_all_reduce(create_trainer(*overrides)).named_tensors)


def test_async_servers_with_one_shard_match_all_reduce(create_trainer):
    state = train_one_period(create_trainer("strategy.name=async-servers", "strategy.servers=2"))
    torch.testing.assert_close(state.named_tensors, train_with_all_reduce(create_trainer()).named_tensors)


def test_sync_servers_skip_shards_beyond_quorum(create_trainer):
    state = train_one_period(create_trainer("shards=4", "strategy.name=sync-servers", "strategy.aggregate=3"))
    image_count = state.curve[:, 2].sum()
    assert (state.update_count, image_count) == (12, 12 * 12)


def test_local_sgd_averages_independently_trained_replicas(create_trainer):
    overrides = ["shards=2", "strategy.name=local-sgd", "strategy.period=3"]
    replicas = [create_trainer(*overrides) for _ in range(2)]
    for shard, trainer in enumerate(replicas):
        for step in range(3):
            trainer.train_local_step(step, shard)
    first, second = (trainer.state for trainer in replicas)

    averaged = train_one_period(create_trainer(*overrides))

    assert not torch.allclose(first.weights, second.weights)
    for field in ("model_values", "moments", "update_count"):
        torch.testing.assert_close(getattr(averaged, field), (getattr(first, field) + getattr(second, field)) / 2)
    torch.testing.assert_close(averaged.curve, first.curve + second.curve)


class FailingWorkerGroup(WorkerGroup):
    """Fails after `successful_check_count` interruption checks, or at the first reduction."""

    def __init__(self, successful_check_count):
        super().__init__()
        self._remaining_checks = successful_check_count

    def raise_if_interrupted(self):
        self._remaining_checks -= 1
        if self._remaining_checks < 0:
            raise MembershipChangedError

    def sum_in_shard_order(self, local_rows, shard_count):
        raise MembershipChangedError


@pytest.mark.parametrize("successful_check_count", [3, 10_000], ids=["during_steps", "during_reduction"])
@pytest.mark.parametrize("strategy", PERIODIC_STRATEGIES)
def test_failed_period_leaves_state_unchanged(create_trainer, strategy, successful_check_count):
    trainer = create_trainer("shards=2", f"strategy={strategy}")
    initial_values = trainer.state.values.clone()
    with pytest.raises(MembershipChangedError):
        train_one_period(trainer, FailingWorkerGroup(successful_check_count))
    assert trainer.step == 0
    assert torch.equal(trainer.state.values, initial_values)


@pytest.mark.parametrize("strategy", PERIODIC_STRATEGIES)
def test_run_resumes_from_synchronization_point(run_training, tmp_path, strategy):
    overrides = ["shards=2", f"strategy.name={strategy}", "strategy.period=5"]
    run_training(*overrides, out="reference")
    assert run_training(*overrides).checkpoints == [5, 10, 12]
    simulate_interruption(tmp_path / "run", lost_checkpoint_count=2)
    run_training(*overrides)
    assert_same_state(tmp_path / "reference", tmp_path / "run")


@pytest.mark.parametrize("strategy", PERIODIC_STRATEGIES)
def test_divergence_is_detected(run_training, strategy):
    nan_network = ["model.name=tests.fixtures.networks:build_nan_network", "model.probability=1"]
    with pytest.raises(TrainyardError, match="diverged"):
        run_training(*nan_network, "shards=2", f"strategy={strategy}")


@pytest.mark.parametrize("strategy", PERIODIC_STRATEGIES)
@pytest.mark.slow
def test_run_survives_leader_failure_and_resize(start_elastic_job, cli, sample_data, tmp_path, strategy):
    overrides = f"steps=150 strategy.name={strategy} strategy.period=2"
    if strategy.endswith("servers"):
        overrides += " strategy.servers=2"
    job = start_elastic_job(workers="1:2", overrides=overrides)
    job.wait_for_log("workers now: 2")
    job.wait_for_progress()
    job.signal_worker(job.get_leader_name())
    job.wait_for_log("left.*workers now: 1")
    job.wait_for_log("workers now: 2")
    job.wait_for_progress()
    cli("scale", job.run_directory, 1)
    job.wait_for_log("workers now: 1")
    job.run_to_completion()

    reference_directory = tmp_path / "reference"
    cli("train", data=sample_data, recipe="sample", set=ELASTIC_OVERRIDES, overrides=overrides, out=reference_directory)
    assert list_checkpoint_steps(job.run_directory) == list_checkpoint_steps(reference_directory)
    image_count = load_final_checkpoint(job.run_directory).tensors["trainer/curve"][:, 2].sum()
    assert image_count == 150 * 16  # no image was skipped or repeated
    if strategy == "local-sgd":
        assert_same_state(job.run_directory, reference_directory)


@given(st.integers(1, 4), st.integers(1, 4), st.integers(0, 3), st.randoms(use_true_random=False))
def test_async_scheduler_accepts_each_shard_once_within_staleness_bound(worker_count, shard_count, max_staleness, rng):
    scheduler = WorkScheduler(7, shard_count, 1, max_staleness, is_synchronous=False)
    in_progress, accepted = [], []
    while remaining_count := 3 * shard_count - len(accepted):
        if len(in_progress) < min(worker_count, remaining_count) and (not in_progress or rng.random() < 0.7):
            in_progress.append(scheduler.acquire_work(stop_step=10))
            continue
        item = in_progress.pop(rng.randrange(len(in_progress)))
        if (update_index := scheduler.complete_work(item)) is not None:
            assert update_index == len(accepted) <= item.version + max_staleness
            accepted.append((item.step, item.shard))
    assert sorted(accepted) == [(step, shard) for step in range(7, 10) for shard in range(shard_count)]
    assert scheduler.acquire_work(stop_step=10) is None


def test_sync_scheduler_advances_without_straggler_and_drops_its_gradient():
    scheduler = WorkScheduler(0, shard_count=3, quorum=2, max_staleness=0, is_synchronous=True)
    straggler_item, *other_items = (scheduler.acquire_work(stop_step=5) for _ in range(3))
    assert [scheduler.complete_work(item) for item in other_items] == [0, 0]
    assert scheduler.acquire_work(stop_step=5) == WorkItem(step=1, shard=0, version=1)
    assert scheduler.complete_work(straggler_item) is None


def test_server_applies_updates_in_index_order(create_trainer):
    trainer = create_trainer()
    rows = [trainer.compute_shard_gradient(step, 0).clone() for step in range(3)]

    def push_and_pull(arrival_order):
        server = create_single_server(trainer)
        for index in arrival_order:
            server.push_gradient(rows[index], update_index=index, step=index, shard=0)
        return server.pull_weights(min_version=3, lookahead=0)

    assert torch.equal(push_and_pull([2, 0, 1]), push_and_pull([0, 1, 2]))


def test_lookahead_extrapolates_weights_but_not_statistics(create_trainer):
    trainer = create_trainer()
    state = trainer.state
    server = create_single_server(trainer)
    server.push_gradient(trainer.compute_shard_gradient(0, 0).clone(), update_index=0, step=0, shard=0)
    delta = server.pull_weights(min_version=1, lookahead=0) - state.model_values
    extrapolated_delta = server.pull_weights(min_version=1, lookahead=2) - state.model_values
    weight_count = len(state.weights)
    torch.testing.assert_close(extrapolated_delta, torch.cat([3 * delta[:weight_count], delta[weight_count:]]))


def test_partitions_cover_model_with_similar_sizes(create_trainer):
    trainer = create_trainer("model={name: resnet, depth: 20}")
    partitions = partition_parameters(trainer.state, trainer.parameter_groups, server_count=3)
    sizes = [len(trainer.state.model_values[partition.span]) for partition in partitions]
    assert sum(sizes) == len(trainer.state.model_values)
    assert max(sizes) < 1.5 * min(sizes)


def test_rpc_server_responds_only_to_clients_with_its_token():
    with closing(RpcServer("127.0.0.1", {"double": lambda tensor: 2 * tensor})) as server:
        with closing(RpcConnection.connect(server.address, lambda: None)) as connection:
            large_tensor = torch.rand(3_000_000)
            connection.send(["double"], large_tensor)
            assert torch.equal(connection.receive().tensor, 2 * large_tensor)
        address_with_wrong_token = server.address._replace(token="0" * 32)
        connection = RpcConnection.connect(address_with_wrong_token, lambda: None)
        with closing(connection), pytest.raises(MembershipChangedError):
            connection.receive()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["strategy=local"], "choose from|did you mean"),
        (["strategy.period=5"], "period does not apply to all-reduce"),
        (["strategy.name=sync-servers", "strategy.staleness=0"], "staleness does not apply"),
        (["strategy.name=sync-servers", "strategy.aggregate=2"], "more than the 1 shards"),
    ],
)
def test_invalid_strategy_settings_are_rejected(run_training, overrides, message):
    with pytest.raises(InputError, match=message):
        run_training(*overrides)
