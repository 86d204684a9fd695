"""Retention, evaluate and export select the same checkpoint."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.fixtures.commands import load_final_checkpoint
from trainyard.models.checkpoints.reader import RunReader, ValidationMetrics, select_best_checkpoint
from trainyard.storage import parse_storage_path

UNSTABLE_TRAINING_OVERRIDES = [
    "steps=20",
    "checkpoint_every=2",
    "validate_every=7",
    "schedule.kind=constant",
    "optimizer.lr=1",
]
NETWORK = "tests.fixtures.networks:build_tiny_cnn"


def test_selection_falls_back_from_metric_to_accuracy_to_last_step():
    candidates = [ValidationMetrics(1, 0.9, 0.1, 0.7), ValidationMetrics(2, 0.5, 0.3, 0.4), ValidationMetrics(3, 0.95)]
    assert select_best_checkpoint(candidates, "robustness") == (2, "robust validation", 0.3)
    assert select_best_checkpoint(candidates, "balanced") == (1, "balanced validation", 0.7)
    assert select_best_checkpoint(candidates, "accuracy") == (3, "validation", 0.95)
    assert select_best_checkpoint(
        [ValidationMetrics(1, 0.9), ValidationMetrics(2, 0.9), ValidationMetrics(3, 0.1), ValidationMetrics(4)],
        "balanced",
    ) == (2, "validation", 0.9)
    assert select_best_checkpoint([ValidationMetrics(2), ValidationMetrics(1)], "accuracy") == (2, "last", None)


@given(st.lists(st.sampled_from([0.0, 0.5, 1.0]), min_size=1, max_size=12))
def test_incremental_pruning_retains_overall_best_checkpoint(accuracies):
    candidates = [ValidationMetrics(step, accuracy) for step, accuracy in enumerate(accuracies)]
    retained = []
    for latest in candidates:
        best = select_best_checkpoint([*retained, latest], "accuracy")
        retained = [metrics for metrics in [*retained, latest] if metrics == latest or metrics.step == best.step]
    assert select_best_checkpoint(retained, "accuracy") == select_best_checkpoint(candidates, "accuracy")


@pytest.mark.parametrize("is_adversarial", [False, True])
def test_retention_reader_and_evaluate_select_same_checkpoint(run_training, cli, sample_data, tmp_path, is_adversarial):
    overrides = (
        [*UNSTABLE_TRAINING_OVERRIDES, "steps=10", "adversary.epsilon=4/255"]
        if is_adversarial
        else UNSTABLE_TRAINING_OVERRIDES
    )
    steps = run_training(*overrides).checkpoints
    points = [
        point for point in load_final_checkpoint(tmp_path / "run").metadata.history.validation if point.step in steps
    ]
    assert len(points) == len(steps)
    best = max((point.robust_accuracy if is_adversarial else point.accuracy, point.step) for point in points)[1]
    assert RunReader(parse_storage_path(tmp_path / "run")).read_best_checkpoint().metadata.step == best
    evaluation = cli("evaluate", data=sample_data, run=tmp_path / "run", network=NETWORK, out=tmp_path / "evaluation")
    assert (evaluation.selected_step, evaluation.selected_by) == (
        best,
        "robust validation" if is_adversarial else "validation",
    )
    assert run_training(*overrides, "keep=1", out="pruned").checkpoints == sorted({best, steps[-1]})


def test_corrupt_best_checkpoint_is_skipped_and_reported(run_training, tmp_path):
    run_training(*UNSTABLE_TRAINING_OVERRIDES)
    best = RunReader(parse_storage_path(tmp_path / "run")).read_best_checkpoint().metadata.step
    name = f"checkpoints/step-{best:010}.safetensors"
    (tmp_path / "run" / name).write_bytes((tmp_path / "run" / name).read_bytes()[:-1])
    run = RunReader(parse_storage_path(tmp_path / "run"))
    assert run.read_best_checkpoint().metadata.step != best
    assert run.corrupt_files == [name]


def test_unfinished_reason_includes_last_step_and_failure_cause(run_training, tmp_path):
    run_training()
    assert RunReader(parse_storage_path(tmp_path / "run")).get_unfinished_reason() is None
    (tmp_path / "run/result.json").unlink()
    (tmp_path / "run/failure.txt").write_text("the disk is full\nand more")
    run = RunReader.from_checkpoint_path(parse_storage_path(tmp_path / "run/checkpoints/step-0000000004.safetensors"))
    assert (
        run.get_unfinished_reason()
        == "The training run never finished: it was last saved at step 12 (the disk is full)."
    )
