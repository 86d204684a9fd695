"""Tests multi-GPU training with NCCL."""

import pytest
import torch

from tests.fixtures.commands import assert_same_state

#: 22 MiB of parameters, so that gradient reduction overlaps the backward pass.
LARGE_MODEL_OVERRIDES = ["model=mlp", "model.hidden=1024,1024,1024,256", "optimizer.lr=0.01"]


@pytest.fixture(autouse=True)
def require_two_gpus():
    if torch.cuda.device_count() < 2:
        pytest.skip("NCCL requires two GPUs")


@pytest.mark.parametrize(
    "overrides", [LARGE_MODEL_OVERRIDES, ["strategy=local-sgd"], ["strategy=sync-servers"]], ids=str
)
def test_two_gpus_are_bit_identical_to_one(run_training, tmp_path, overrides):
    run_training("shards=2", *overrides, workers=2, out="two")
    run_training("shards=2", *overrides, out="one")
    assert_same_state(tmp_path / "two", tmp_path / "one")


def test_job_is_bit_identical_after_leader_is_killed(start_elastic_job, uninterrupted_run):
    job = start_elastic_job(workers="1:2", device="cuda")
    job.wait_for_log("workers now: 2")
    job.signal_worker(job.get_leader_name())  # most likely during rendezvous
    job.wait_for_log("workers now: 2")
    job.wait_for_progress()
    job.signal_worker(job.get_leader_name())  # in the middle of a step
    job.wait_for_log("workers now: 2")
    job.wait_for_progress()
    job.run_to_completion()
    assert_same_state(uninterrupted_run, job.run_directory)
