"""Complete single-process training runs: convergence, resumption, retention and divergence."""

import random
import time
from types import SimpleNamespace

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.fixtures.commands import (
    QUICK_TRAINING_OVERRIDES,
    assert_same_state,
    list_checkpoint_steps,
    load_final_checkpoint,
    start_command,
    wait_for_condition,
)
from trainyard.errors import InputError, TrainyardError
from trainyard.storage import parse_storage_path
from trainyard.training.monitor import Validator
from trainyard.training.trainer import Trainer

NAN_NETWORK = "model=tests.fixtures.networks:build_nan_network"


def test_sample_run_improves_from_low_to_high_accuracy(sample_run):
    first, *_, last = load_final_checkpoint(sample_run).metadata.history.validation
    assert first.accuracy < 0.7 < last.accuracy


@pytest.mark.parametrize(
    "extra_overrides",
    [
        [],
        pytest.param(
            ["shards=3", "optimizer.name=adam", "weight_average=0.2", "adversary.method=nfgsm"], marks=pytest.mark.slow
        ),
    ],
)
def test_run_resumes_bit_identically_after_sigkill_at_random_times(
    run_training, sample_data, tmp_path, extra_overrides
):
    overrides = ["steps=300", "checkpoint_every=7", "validate_every=50", "checkpoint_seconds=0.05", *extra_overrides]
    run_training(*overrides, out="reference")
    run_directory = tmp_path / "killed"

    def kill_after_next_checkpoint(delay_seconds):
        initial_count = len(list_checkpoint_steps(run_directory))
        process = start_command(
            "train", data=sample_data, recipe="sample", set=QUICK_TRAINING_OVERRIDES + overrides, out=run_directory
        )
        wait_for_condition(
            lambda: len(list_checkpoint_steps(run_directory)) > initial_count or process.poll() is not None
        )
        time.sleep(delay_seconds)
        process.kill()
        process.communicate()

    rng = random.Random(0)
    for _ in range(3):
        kill_after_next_checkpoint(rng.uniform(0, 0.1))
    run_training(*overrides, out=run_directory)

    assert_same_state(tmp_path / "reference", run_directory)
    assert list_checkpoint_steps(run_directory) == list_checkpoint_steps(tmp_path / "reference")
    file_names = parse_storage_path(run_directory).list_files()
    assert not [name for name in file_names if "recovery" in name or "partial" in name]
    loss_events = EventAccumulator(str(run_directory / "tensorboard")).Reload().Scalars("train/loss")
    assert [event.step for event in loss_events] == list(range(1, 301))


@pytest.mark.parametrize(
    "corrupt_content",
    [lambda content: content[:-9], lambda content: content[:-1] + b"?", lambda _: b""],
    ids=["truncated", "modified", "empty"],
)
def test_corrupt_latest_checkpoint_is_reported_and_skipped(run_training, tmp_path, capsys, corrupt_content):
    run_training(out="reference")
    run_training()
    latest_path = max((tmp_path / "run/checkpoints").iterdir())
    latest_path.write_bytes(corrupt_content(latest_path.read_bytes()))
    run_training()
    stderr = capsys.readouterr().err
    assert "is corrupt" in stderr
    assert "resuming from step 8" in stderr
    assert_same_state(tmp_path / "reference", tmp_path / "run")


def test_throughput_excludes_validation_time(run_training, monkeypatch):
    fake_clock = SimpleNamespace(seconds=0.0)

    def add_duration(function, seconds):
        def advance_clock_and_call(*arguments):
            fake_clock.seconds += seconds
            return function(*arguments)

        return advance_clock_and_call

    monkeypatch.setattr("trainyard.training.monitor.time", SimpleNamespace(monotonic=lambda: fake_clock.seconds))
    monkeypatch.setattr(Validator, "compute_metrics", add_duration(Validator.compute_metrics, seconds=100))
    monkeypatch.setattr(Trainer, "train_step", add_duration(Trainer.train_step, seconds=2))
    result = run_training("validate_every=4")
    assert (result.images_per_second, result.seconds) == (16 / 2, 12 * 2 + 3 * 100)


def test_rerunning_completed_run_changes_no_files(run_training, tmp_path):
    result = run_training()
    files = parse_storage_path(tmp_path / "run").list_files()
    assert run_training("title=Renamed") == result
    assert parse_storage_path(tmp_path / "run").list_files() == files


def test_resume_with_different_settings_or_data_is_rejected(run_training, cli, tmp_path):
    run_training()
    files = parse_storage_path(tmp_path / "run").list_files()
    with pytest.raises(InputError, match=r"optimizer.lr was 0.2 and is now 0.3"):
        run_training("optimizer.lr=0.3")
    cli("prepare", dataset="sample", seed=1, out=tmp_path / "other_data")
    with pytest.raises(InputError, match="the data was sample"):
        run_training(data=tmp_path / "other_data")
    assert parse_storage_path(tmp_path / "run").list_files() == files


def test_resume_from_continues_another_run(run_training, tmp_path, capsys):
    run_training(out="reference")
    run_training(out="failed")
    max((tmp_path / "failed/checkpoints").iterdir()).unlink()
    assert run_training(out="clone", resume_from=tmp_path / "failed").checkpoints == [4, 8, 12]
    assert "resuming from step 8" in capsys.readouterr().err
    assert_same_state(tmp_path / "reference", tmp_path / "clone")


def test_retention_keeps_best_and_latest_checkpoints(run_training, tmp_path):
    noisy_overrides = ["steps=40", "checkpoint_every=2", "schedule.kind=constant", "optimizer.lr=1"]
    retained_steps = run_training(*noisy_overrides, "keep=1").checkpoints
    history = load_final_checkpoint(tmp_path / "run").metadata.history
    best_step = max(history.validation, key=lambda point: (point.accuracy, point.step)).step
    assert len(history.validation) == 20
    assert retained_steps == list_checkpoint_steps(tmp_path / "run") == sorted({best_step, 40})


def test_non_finite_steps_are_dropped_and_counted(run_training, tmp_path):
    result = run_training(NAN_NETWORK, "model.probability=0.2", "steps=40")
    tensors = load_final_checkpoint(tmp_path / "run").tensors
    assert 0 < result.dropped_steps == 40 - tensors["trainer/updates"]
    assert all(tensor.isfinite().all() for tensor in tensors.values())


def test_diverged_run_fails_and_output_can_be_reused(run_training, tmp_path):
    with pytest.raises(TrainyardError, match="diverged"):
        run_training(NAN_NETWORK, "model.probability=1", "steps=100000", "checkpoint_every=1000")
    assert not (tmp_path / "run/result.json").exists()
    assert run_training().steps == 12


def test_network_with_wrong_logit_count_is_rejected(run_training, tmp_path):
    with pytest.raises(InputError, match="7 scores per image, but the data has 10"):
        run_training("model.num_classes=7")
    assert not (tmp_path / "run").exists()


ROBUSTNESS_NETWORK = "tests.fixtures.networks:build_small_cnn"


def train_and_attack(cli, data_directory, output_directory, *overrides):
    """Train a small CNN, and return its robust accuracy under APGD."""
    base_overrides = [*QUICK_TRAINING_OVERRIDES, f"model={ROBUSTNESS_NETWORK}", "steps=300", "batch_size=32"]
    base_overrides += ["checkpoint_every=300", "validate_every=300", "optimizer.lr=0.05"]
    run_directory = output_directory / "run"
    cli("train", data=data_directory, recipe="sample", set=[*base_overrides, *overrides], out=run_directory)
    flags = {"network": ROBUSTNESS_NETWORK, "limit": 100, "epsilon": "12/255", "attack": "apgd", "steps": 20}
    attack = cli("attack", data=data_directory, model=run_directory, out=output_directory / "attack", **flags)
    return attack.results[0].robust_accuracy


@pytest.fixture(scope="module")
def undefended_robust_accuracy(cli, sample_data, tmp_path_factory):
    return train_and_attack(cli, sample_data, tmp_path_factory.mktemp("undefended"))


@pytest.mark.parametrize("method", ["nfgsm", "pgd", "trades"])
def test_adversarial_training_improves_robust_accuracy(cli, sample_data, tmp_path, undefended_robust_accuracy, method):
    overrides = [f"adversary.method={method}", "adversary.steps=3", "adversary.epsilon=12/255"]
    assert train_and_attack(cli, sample_data, tmp_path, *overrides) > undefended_robust_accuracy + 0.1
