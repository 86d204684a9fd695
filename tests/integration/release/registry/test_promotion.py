"""Tests the promotion decision with trained models, through the baseline, report and publish steps."""

import json
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import trainyard
from tests.fixtures.artifacts import read_all_files
from tests.fixtures.commands import REPOSITORY_ROOT
from trainyard.errors import InputError, TrainyardError
from trainyard.storage import parse_storage_path

FORMAT_1_DIRECTORY = REPOSITORY_ROOT / "tests/fixtures/formats/1"
#: The bright channel of each class. The stored format 1 model has the same classes.
CLASS_CHANNELS = {"blue": 2, "green": 1, "red": 0}
ATTACK_SETTINGS = {"attack": "fgsm", "epsilon": "1/255"}
UNTRAINED_OVERRIDES = {"steps": 1, "optimizer.lr": 1e-9}
WEAK_MODEL = "tests.fixtures.color_models:build_noise_sensitive_model"
TWO_CLASS_IMAGES = {
    "class_channels": {"green": 1, "red": 0},
    "train_seeds": range(400, 440),
    "test_seeds": range(500, 540),
}
CUSTOM_NETWORK_SOURCE = """
from torch import nn
def build_network(num_classes):
    return nn.Sequential(nn.Flatten(), nn.Linear(192, num_classes))
"""

with_and_without_baseline = pytest.mark.parametrize("has_baseline", [True, False], ids=["baseline", "no baseline"])


def prepare_data(
    directory, train_seeds=range(60), test_seeds=range(100, 190), class_channels=CLASS_CHANNELS, **settings
):
    """Prepare one image per seed, of noise with one bright channel. Equal seeds give identical images."""
    for split, seeds in {"train": train_seeds, "test": test_seeds}.items():
        for seed in seeds:
            class_name, channel = list(class_channels.items())[seed % len(class_channels)]
            pixels = np.random.default_rng(seed).integers(0, 100, (8, 8, 3), np.uint8)
            pixels[..., channel] += 150
            class_directory = directory / "images" / split / class_name
            class_directory.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(class_directory / f"{seed}.png")
    trainyard.prepare(dataset="folder", source=directory / "images", out=directory / "data", **settings)
    return directory / "data"


@dataclass
class Candidate:
    """A model with its evaluate, attack and export outputs, which are subdirectories of `directory`."""

    data: Path
    directory: Path

    def create_report(self, out, baseline_location=None, **settings):
        """Run report. With `baseline_location`, first run baseline on the model that is published there."""
        if baseline_location:
            settings["baseline"] = out.with_name(f"{out.name}-baseline")
            trainyard.baseline(
                data=self.data, production=baseline_location, out=settings["baseline"], **ATTACK_SETTINGS
            )
        return trainyard.report(
            evaluation=self.directory / "evaluation", attack=self.directory / "attack", out=out, **settings
        )

    def publish_model(self, to, report=None, *, has_baseline=False, **settings):
        """Run publish. Without `report`, first create one with `settings`."""
        if not report:
            report = to.with_name("report")
            self.create_report(report, to if has_baseline else None, **settings)
        return trainyard.publish(export=self.directory / "export", report=report, to=to)


def train_candidate(data, directory, network=None, **overrides):
    defaults = {"steps": 30, "batch_size": 16, "standardise": "channel", "optimizer.lr": 0.01, "precision": "fp32"}
    defaults |= {"model": network} if network else {"model.hidden": 8}
    trainyard.train(data=data, recipe="mlp", set=defaults | overrides, out=directory / "run")
    return evaluate_candidate(data, directory / "run", directory, network)


def evaluate_candidate(data, model, directory, network):
    evaluation = directory / "evaluation"
    trainyard.evaluate(data=data, run=model, network=network, out=evaluation)
    trainyard.attack(data=data, model=evaluation, network=network, out=directory / "attack", **ATTACK_SETTINGS)
    trainyard.export(model=evaluation, network=network, out=directory / "export")
    return Candidate(data, directory)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return prepare_data(tmp_path_factory.mktemp("colors"))


@pytest.fixture(scope="module")
def accurate_model(data, tmp_path_factory):
    return train_candidate(data, tmp_path_factory.mktemp("accurate"))


@pytest.fixture(scope="module")
def reseeded_model(data, tmp_path_factory):
    """A model with the accuracy of `accurate_model`, but other weights."""
    return train_candidate(data, tmp_path_factory.mktemp("reseeded"), seed=1)


@pytest.fixture(scope="module")
def untrained_model(data, tmp_path_factory):
    return train_candidate(data, tmp_path_factory.mktemp("untrained"), **UNTRAINED_OVERRIDES)


@pytest.fixture
def production(accurate_model, tmp_path):
    """A published location whose only version is `accurate_model`."""
    accurate_model.publish_model(tmp_path / "stable")
    return tmp_path / "stable"


@with_and_without_baseline
def test_each_outcome_reaches_publish(production, untrained_model, reseeded_model, has_baseline):
    original_files = read_all_files(parse_storage_path(production))
    with pytest.raises(TrainyardError, match=r"worse than production .* \d+% against 100% on the same 90 images"):
        untrained_model.publish_model(production, has_baseline=has_baseline)
    unchanged = reseeded_model.publish_model(production, has_baseline=has_baseline, promotion="better")
    assert (unchanged.version, unchanged.decision.outcome) == (1, "inconclusive")
    assert (
        "Inconclusive: version 1 stays" in production.with_name("report").joinpath("report.html").read_text()
    ) == has_baseline
    assert trainyard.gate(report=production.with_name("report")).passed
    with pytest.raises(TrainyardError, match="below the threshold"):
        untrained_model.publish_model(production, has_baseline=has_baseline, promotion="force", min_accuracy=0.9)
    assert read_all_files(parse_storage_path(production)) == original_files

    published = reseeded_model.publish_model(production, has_baseline=has_baseline)
    assert (published.version, published.decision.outcome, published.comparison.overall.kept) == (2, "promoted", 90)
    forced = untrained_model.publish_model(production, has_baseline=has_baseline, promotion="force")
    assert (forced.version, forced.promotion, bool(forced.decision.overridden)) == (3, "force", has_baseline)
    assert ("Promoted by force" in (production / "model/3/report.html").read_text()) == has_baseline


@with_and_without_baseline
def test_first_model_must_be_better_than_guessing(untrained_model, tmp_path, has_baseline):
    with pytest.raises(TrainyardError, match="no better than always predicting the largest class"):
        untrained_model.publish_model(tmp_path / "stable", has_baseline=has_baseline)
    assert not (tmp_path / "stable").exists()


@with_and_without_baseline
def test_republishing_current_model_adds_no_version(production, accurate_model, has_baseline):
    original_files = read_all_files(parse_storage_path(production / "model"))
    result = accurate_model.publish_model(production, has_baseline=has_baseline, promotion="better", run_name="x")
    assert result.history == [1]
    assert read_all_files(parse_storage_path(production / "model")) == original_files


@with_and_without_baseline
def test_added_class_needs_no_force_but_removed_class_does(accurate_model, tmp_path, has_baseline):
    two_class_model = train_candidate(prepare_data(tmp_path, **TWO_CLASS_IMAGES), tmp_path)
    location = tmp_path / "stable"
    two_class_model.publish_model(location)
    published = accurate_model.publish_model(location, has_baseline=has_baseline)
    assert (published.version, published.comparison.overall.kept, published.comparison.overall.gained) == (2, 60, 30)
    with pytest.raises(TrainyardError, match="lacks classes that production has: blue"):
        two_class_model.publish_model(location, has_baseline=has_baseline)
    assert trainyard.rollback(to=location).classes == ["green", "red"]


def test_swapped_class_directories_are_inconclusive(production, tmp_path):
    swapped_channels = {"green": 2, "blue": 1, "red": 0}
    candidate = train_candidate(prepare_data(tmp_path, class_channels=swapped_channels), tmp_path)
    decision = candidate.publish_model(production, has_baseline=True).decision
    assert decision.outcome == "inconclusive"
    assert "60 of its 90 test images, from blue, green, are in another class" in decision.reasons[0]


def test_comparison_is_valid_only_while_its_version_is_current(
    accurate_model, reseeded_model, untrained_model, tmp_path
):
    location, first_report, second_report = (tmp_path / name for name in ("stable", "first", "second"))
    reseeded_model.create_report(first_report, location)
    accurate_model.publish_model(location)
    with pytest.raises(TrainyardError, match=r"held no model, but .* now has another one \(version 1\)"):
        reseeded_model.publish_model(location, first_report)
    reseeded_model.create_report(second_report, location)
    untrained_model.publish_model(location, promotion="force")
    with pytest.raises(TrainyardError, match=r"compared with version 1 .* \(version 2\)"):
        reseeded_model.publish_model(location, second_report)
    trainyard.rollback(to=location)
    assert reseeded_model.publish_model(location, second_report).decision.outcome == "inconclusive"
    trainyard.rollback(to=location, release=True)
    assert [reseeded_model.publish_model(location, second_report).version for _ in range(2)] == [3, 3]


def test_rollback_holds_until_released_and_its_model_then_needs_force(production, reseeded_model):
    reseeded_model.publish_model(production)
    trainyard.rollback(to=production, reason="<b>too slow</b>")
    held = reseeded_model.publish_model(production, has_baseline=True, promotion="force")
    assert (held.version, held.decision.outcome) == (1, "inconclusive")
    assert "&lt;b&gt;too slow" in production.with_name("report").joinpath("report.html").read_text()
    trainyard.rollback(to=production, release=True)
    with pytest.raises(TrainyardError, match="no longer applies; run baseline and report again"):
        reseeded_model.publish_model(production, production.with_name("report"))
    shutil.rmtree(production / "model/2")
    with pytest.raises(TrainyardError, match="version 2, which was rolled back"):
        reseeded_model.publish_model(production)
    assert reseeded_model.publish_model(production, promotion="force").version == 3
    assert reseeded_model.publish_model(production).version == 3


def test_best_earlier_version_is_evaluated_until_a_version_is_forced(production, accurate_model, tmp_path):
    weak_model = evaluate_candidate(accurate_model.data, WEAK_MODEL, tmp_path, network=WEAK_MODEL)

    def get_best_version():
        flags = {"data": weak_model.data, "production": production, "skip_attack": True, "out": tmp_path / "baseline"}
        return trainyard.baseline(**flags).best_version

    report = tmp_path / "weak-report"
    weak_model.create_report(report, production, margin=1, class_margin=1)
    assert weak_model.publish_model(tmp_path / "other", report).comparison.best_version is None
    assert weak_model.publish_model(production, report).comparison.best_version == 1
    assert get_best_version() == 1
    comparison = accurate_model.create_report(tmp_path / "report", production).comparison
    assert (comparison.best.name, comparison.best.kept, comparison.best_version) == ("version 1", 90, None)
    accurate_model.publish_model(production)
    weak_model.publish_model(production, promotion="force")
    assert get_best_version() is None


def test_comparison_excludes_training_images_of_either_model(production, tmp_path):
    test_seeds = [*range(30), *range(300, 390)]
    data = prepare_data(tmp_path, train_seeds=range(200, 260), test_seeds=test_seeds, validation=0)
    candidate = train_candidate(data, tmp_path, **{"adversary.epsilon": "1/255"})
    baseline = trainyard.baseline(data=data, production=production, skip_attack=True, out=tmp_path / "baseline")
    assert 20 < baseline.left_out <= 30  # the rest of the 30 were in production's validation split
    # Production's published predictions cover none of these images, so publish must evaluate it too.
    for result in (candidate.create_report(tmp_path / "compared", production), candidate.publish_model(production)):
        assert result.comparison.overall.count == result.comparison.attacks[0].count == 120 - baseline.left_out


def test_deleted_data_is_inconclusive_unless_published_predictions_cover_it(production, tmp_path):
    data = prepare_data(tmp_path, test_seeds=range(100, 191))
    candidate = train_candidate(data, tmp_path, seed=2)
    shutil.rmtree(data)
    decision = candidate.publish_model(production).decision
    assert decision.outcome == "inconclusive"
    assert "no longer where evaluate read it" in decision.reasons[0]


@pytest.mark.parametrize("settings", [{"image_size": 4}, {"channels": 1}], ids=str)
def test_production_is_evaluated_with_its_own_preprocessing_on_new_images(production, tmp_path, settings):
    data = prepare_data(tmp_path, test_seeds=range(300, 330), **settings)
    result = trainyard.baseline(data=data, production=production, out=tmp_path / "baseline", **ATTACK_SETTINGS)
    assert (result.accuracy, result.count, result.attacked, result.obstacle) == (1, 30, 30, None)
    shutil.rmtree(tmp_path / "images")
    result = trainyard.baseline(data=data, production=production, out=tmp_path / "baseline")
    assert (result.accuracy, bool(result.obstacle)) == (None, True)


def test_corrupt_production_model_is_replaced_with_force(production, reseeded_model):
    for name in ("model.onnx", "answers.safetensors"):
        (production / "model/1" / name).write_bytes(b"truncated")
    assert "is corrupt" in reseeded_model.publish_model(production, has_baseline=True).decision.reasons[0]
    assert reseeded_model.publish_model(production, has_baseline=True, promotion="force").version == 2


def test_deleted_current_version_is_named_by_publish_and_versions(production, reseeded_model, caplog):
    shutil.rmtree(production / "model/1")
    assert "version 1 has been deleted" in reseeded_model.publish_model(production).decision.reasons[0]
    trainyard.versions(of=production)
    assert "the current version, 1, is missing" in caplog.text
    assert reseeded_model.publish_model(production, promotion="force").version == 2


def test_baseline_evaluates_custom_network_without_importing_its_code(data, tmp_path, monkeypatch):
    network, location = "promoted_network:build_network", tmp_path / "stable"
    monkeypatch.syspath_prepend(tmp_path)
    (source_file := tmp_path / "promoted_network.py").write_text(CUSTOM_NETWORK_SOURCE)
    published = train_candidate(data, tmp_path, network).publish_model(location)
    source_file.write_text("raise SystemExit('this must not run')")
    del sys.modules["promoted_network"]
    # A pipeline passes the candidate's attack settings to baseline, including those that describe the candidate.
    settings = ATTACK_SETTINGS | {"network": network, "mean": [0.5]}
    result = trainyard.baseline(data=data, production=location, out=tmp_path / "baseline", **settings)
    assert (result.accuracy, result.robustness) == (published.accuracy, published.robustness)


@with_and_without_baseline
def test_format_1_production_is_compared_replaced_and_restored(accurate_model, untrained_model, tmp_path, has_baseline):
    location = shutil.copytree(FORMAT_1_DIRECTORY / "publish", tmp_path / "stable")
    with pytest.raises(TrainyardError, match="worse than production"):
        untrained_model.publish_model(location, has_baseline=has_baseline)
    published = accurate_model.publish_model(location, has_baseline=has_baseline)
    assert published.history == [1, 2]
    assert "no complete record of its training images" in published.comparison.notes[0]
    assert trainyard.rollback(to=location).folder == "model/1"
    assert (location / "model/1/model.onnx").read_bytes() == (FORMAT_1_DIRECTORY / "publish/model.onnx").read_bytes()
    with pytest.raises(TrainyardError, match="worse than production"):
        untrained_model.publish_model(location, has_baseline=has_baseline)


def test_format_1_report_passes_as_the_same_model_but_cannot_replace_another(production, tmp_path):
    location = shutil.copytree(FORMAT_1_DIRECTORY / "publish", tmp_path / "format-1")
    result = trainyard.publish(export=FORMAT_1_DIRECTORY / "export", report=FORMAT_1_DIRECTORY / "report", to=location)
    assert (result.decision.outcome, result.comparison.same_model) == ("promoted", True)
    with pytest.raises(TrainyardError, match="of format 1, so evaluate again"):
        trainyard.publish(export=FORMAT_1_DIRECTORY / "export", report=FORMAT_1_DIRECTORY / "report", to=production)


def test_export_without_onnx_replaces_servable_model_only_with_force(production, reseeded_model, tmp_path, caplog):
    candidate = Candidate(reseeded_model.data, shutil.copytree(reseeded_model.directory, tmp_path / "model"))
    result_file = candidate.directory / "export/result.json"
    result = json.loads(result_file.read_text())
    del result["files"]["model.onnx"]
    result_file.write_text(json.dumps(result | {"left_out": {"model.onnx": "it is too large"}}))
    with pytest.raises(TrainyardError, match=r"No server can load it, unlike version 1: .*it is too large"):
        candidate.publish_model(production)
    assert candidate.publish_model(production, promotion="force").version == 2
    assert "no server can load this version" in caplog.text


def test_report_rejects_baseline_of_other_data(accurate_model, tmp_path):
    trainyard.baseline(data=FORMAT_1_DIRECTORY / "prepare", production=tmp_path / "empty", out=tmp_path / "baseline")
    with pytest.raises(InputError, match="differ in their data"):
        accurate_model.create_report(tmp_path / "report", baseline=tmp_path / "baseline")


def test_version_records_date_run_data_and_metrics(cli, accurate_model, data, tmp_path, capsys):
    report = accurate_model.create_report(tmp_path / "report", run_name="Monday")
    accurate_model.publish_model(tmp_path / "stable", tmp_path / "report")
    result = json.loads((tmp_path / "stable/model/1/result.json").read_text())
    assert (result["run"], result["accuracy"], result["robustness"]["attack"]) == ("Monday", 1, "fgsm")
    assert (result["data_sources"], result["data_splits"]["test"]) == ([str(data.with_name("images"))], 90)
    (version,) = cli("versions", of=tmp_path / "stable").published
    assert version.date >= report.date
    assert capsys.readouterr().out.splitlines()[-1].split()[:3] == ["1", "current", f"{version.date:%Y-%m-%d}"]


def test_steps_that_run_no_model_do_not_import_torch(production, data, reseeded_model, tmp_path):
    outputs = reseeded_model.directory
    script = f"""
import sys, trainyard
assert not trainyard.baseline(data="{data}", production="empty", out="baseline").production
trainyard.report(evaluation="{outputs}/evaluation", attack="{outputs}/attack", out="report")
trainyard.publish(export="{outputs}/export", report="report", to="{production}")
assert trainyard.rollback(to="{production}").history == [1, 2]
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
