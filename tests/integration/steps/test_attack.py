"""Tests the attack step through the command line."""

import json
import shutil
from unittest import mock

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from trainyard.data.prepared_dataset import PreparedDataset
from trainyard.errors import InputError
from trainyard.evaluation import chunked_attack
from trainyard.evaluation.attacks import checkpoint
from trainyard.evaluation.attacks.checkpoint import AttackCheckpointStore
from trainyard.evaluation.confidence_interval import compute_wilson_interval
from trainyard.schemas.results.attack_outcomes import AttackOutcomes
from trainyard.schemas.results.evaluation import OUTCOMES_FILE, AttackResult
from trainyard.steps.attack import Attack
from trainyard.storage import parse_storage_path
from trainyard.storage.reader import ArtifactReader

EARLIER_CHECKPOINT = "checkpoints/step-0000000120.safetensors"


@pytest.fixture
def run_attack(cli, sample_data, sample_evaluation, tmp_path):
    default_flags = {"data": sample_data, "model": sample_evaluation, "out": tmp_path / "attack"}
    return lambda **flags: cli("attack", **default_flags | flags)


@pytest.fixture
def sample_dataset(sample_data):
    return PreparedDataset(parse_storage_path(sample_data))


@pytest.fixture
def four_image_chunks(monkeypatch):
    monkeypatch.setitem(chunked_attack.MAX_CHUNK_ELEMENTS, "cpu", 4 * (3 * 32 * 32 + 100))


def open_attack_output(directory):
    return ArtifactReader.open(parse_storage_path(directory), AttackResult)


def read_outcomes(directory):
    return AttackOutcomes.read(open_attack_output(directory))


def get_robust_counts(result):
    return [metrics.robust_correct for metrics in result.results]


def test_robust_counts_start_at_clean_count_and_are_non_increasing(sample_attack):
    result = json.loads((sample_attack / "result.json").read_text())
    robust_counts = [metrics["robust_correct"] for metrics in result["results"]]
    assert result["count"] == sum(result["class_counts"]) == 60
    assert result["clean_correct"] == robust_counts[0] >= robust_counts[1] > robust_counts[2]
    assert [sum(metrics["class_correct"]) for metrics in result["results"]] == robust_counts


def test_per_image_outcomes_sum_to_reported_counts(sample_attack, sample_dataset):
    result = open_attack_output(sample_attack).result
    outcomes = read_outcomes(sample_attack)
    assert outcomes.digests.tolist() == sample_dataset.read_digests("test")[:60].tolist()
    assert outcomes.clean.sum() == result.clean_correct
    for metrics, is_robust in zip(result.results, outcomes.robust, strict=True):
        assert is_robust.sum() == metrics.robust_correct
        assert (is_robust == (outcomes.smallest > metrics.epsilon)).all()


def test_stored_examples_satisfy_threat_model(sample_attack, sample_dataset):
    clean = torch.from_numpy(sample_dataset.load_splits("test", limit=60)[0]) / 255
    examples = load_file(sample_attack / "adversarial.safetensors")["images"]
    assert 0 <= examples.min() <= examples.max() <= 1
    assert 0 < (examples - clean).abs().max() <= 16 / 255 + 1e-6


def test_epsilon_on_0_to_255_scale_is_rejected(run_attack):
    with pytest.raises(InputError, match="8/255"):
        run_attack(epsilon=8)


def test_replay_reproduces_counts_on_source_model_and_transfers_to_another(run_attack, sample_attack, sample_run):
    expected_counts = get_robust_counts(open_attack_output(sample_attack).result)
    assert get_robust_counts(run_attack(replay=sample_attack)) == expected_counts
    transfer = run_attack(replay=sample_attack, model=sample_run / EARLIER_CHECKPOINT)
    assert transfer.results[0].attack == "replay"
    assert transfer.clean_correct == transfer.results[0].robust_correct > transfer.results[-1].robust_correct


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_default_attack_produces_curve_consistent_with_outcomes(run_attack, tmp_path, norm):
    result = run_attack(limit=12, norm=norm, steps=10)
    outcomes = read_outcomes(tmp_path / "attack")
    curve = result.curve
    assert (curve.norm, curve.searched) == (norm, 12)
    assert curve.median == np.median(outcomes.smallest[outcomes.clean]) > 0
    assert curve.accuracies == [(outcomes.smallest > epsilon).mean() for epsilon in curve.epsilons]
    assert curve.get_accuracy_at(result.results[0].epsilon) == result.results[0].robust_accuracy
    assert "median smallest perturbation" in Attack.format_result(result, "")[-1]


@pytest.mark.parametrize("flags", [{"curve_images": 0}, {"attack": "pgd"}], ids=["no-curve-images", "pgd"])
def test_curve_is_absent_without_minimum_norm_search(run_attack, flags):
    assert run_attack(limit=2, steps=2, **flags).curve is None


def test_sample_is_independent_of_model_and_seed_and_can_be_replayed(run_attack, sample_dataset, sample_run, tmp_path):
    result = run_attack(attack="fgsm", sample=20)
    run_attack(attack="fgsm", sample=20, model=sample_run / EARLIER_CHECKPOINT, seed=1, out=tmp_path / "other")
    all_digests = sample_dataset.read_digests("test").tolist()
    sampled_digests = read_outcomes(tmp_path / "attack").digests.tolist()
    assert (result.count, result.sampled_from) == (20, len(all_digests))
    assert sampled_digests == read_outcomes(tmp_path / "other").digests.tolist() != all_digests[:20]
    replayed = run_attack(replay=tmp_path / "attack", out=tmp_path / "replay")
    assert replayed.results[0].class_correct == result.results[0].class_correct


def test_sample_and_limit_are_mutually_exclusive(run_attack):
    with pytest.raises(InputError, match="only one"):
        run_attack(sample=5, limit=5)


def test_large_images_are_sampled_by_default_and_stored_examples_are_capped(run_attack, tmp_path, monkeypatch):
    monkeypatch.setattr(chunked_attack, "MAX_STORED_ELEMENTS", 6 * 3 * 32 * 32)
    monkeypatch.setattr(chunked_attack, "MIN_DEFAULT_SAMPLE_SIZE", 15)
    assert run_attack(attack="fgsm").count == 15
    assert len(load_file(tmp_path / "attack/adversarial.safetensors")["images"]) == 6
    run_attack(replay=tmp_path / "attack", out=tmp_path / "replay")
    original = read_outcomes(tmp_path / "attack")
    replayed = read_outcomes(tmp_path / "replay")
    assert (replayed.robust == original.robust[:, chunked_attack.sample_by_digest(original.digests, 6)]).all()


def test_multiple_chunks_match_single_chunk(run_attack, tmp_path, request):
    flags = {"attack": "fgsm", "limit": 14, "epsilon": "1/255,16/255"}
    unchunked = run_attack(out=tmp_path / "unchunked", **flags)
    request.getfixturevalue("four_image_chunks")
    chunked = run_attack(**flags)
    assert chunked.forward_passes != unchunked.forward_passes
    assert (chunked.results, chunked.files[OUTCOMES_FILE]) == (unchunked.results, unchunked.files[OUTCOMES_FILE])
    assert len(load_file(tmp_path / "attack/examples.safetensors")["labels"]) == 8


@pytest.mark.usefixtures("four_image_chunks")
@pytest.mark.parametrize("use_progress_bucket", [False, True], ids=["checkpoints-in-output", "checkpoints-in-bucket"])
def test_interrupted_attack_resumes_to_identical_result(
    run_attack, tmp_path, monkeypatch, capsys, request, use_progress_bucket
):
    flags = {"limit": 8, "epsilon": "1/255,4/255", "steps": 5}
    expected = run_attack(out=tmp_path / "uninterrupted", **flags)
    if use_progress_bucket:
        flags["progress"] = f"{request.getfixturevalue('bucket')}/progress"
    original_save = AttackCheckpointStore.save
    saved_names = []

    def save_and_interrupt_second_chunk(store, name, tensors):
        original_save(store, name, tensors)
        saved_names.append(name)
        if "0" in saved_names[:-2]:  # "0" is the result of the first chunk
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises((KeyboardInterrupt, SystemExit)):
        patch.setattr(checkpoint, "SAVE_INTERVAL_SECONDS", 0)
        patch.setattr(AttackCheckpointStore, "save", save_and_interrupt_second_chunk)
        run_attack(**flags)
    if use_progress_bucket:
        shutil.rmtree(tmp_path / "attack", ignore_errors=True)

    with mock.patch.object(chunked_attack, "attack_model", wraps=chunked_attack.attack_model) as attack_spy:
        resumed = run_attack(**flags)

    assert "resuming the attack" in capsys.readouterr().err
    assert attack_spy.call_count == 1
    assert attack_spy.call_args.kwargs["resume_state"] is not None
    assert (resumed.results, resumed.curve, resumed.files) == (expected.results, expected.curve, expected.files)
    file_names = parse_storage_path(flags.get("progress", tmp_path)).list_files()
    assert not [name for name in file_names if "unfinished" in name]


def test_wilson_interval_matches_published_values():
    assert compute_wilson_interval(81, 263) == pytest.approx((0.2553, 0.3662), abs=1e-4)
    assert compute_wilson_interval(0, 20) == pytest.approx((0, 0.1611), abs=1e-4)
