"""The settings that preflight derives from the thresholds and from the published model."""

import json
import shlex
import shutil

import pytest

import trainyard
from tests.fixtures.commands import REPOSITORY_ROOT, run_command
from tests.fixtures.image_sources import make_image_names, write_files
from trainyard.errors import InputError
from trainyard.kubeflow.task_reporting import format_rerun_command


@pytest.fixture
def production(tmp_path):
    return shutil.copytree(REPOSITORY_ROOT / "tests/fixtures/formats/2/publish", tmp_path / "production")


@pytest.fixture
def plan_steps(tmp_path):
    """Return a function that plans a pipeline for two classes of 20 images and one of 4."""
    source = write_files(tmp_path / "source", [*make_image_names("cat dog", 20), *make_image_names("rare", 4)])

    def plan_steps(**parameters):
        return trainyard.preflight(**{"dataset": "folder", "source": str(source), "recipe": "mlp"} | parameters).steps

    return plan_steps


def test_prepare_prefers_the_size_of_production_unless_the_user_sets_one(plan_steps, production, tmp_path):
    def get_preferred_size(publish_to=production, **parameters):
        return plan_steps(publish_to=str(publish_to), **parameters)["prepare"].get("preferred_image_size")

    preprocessing = json.loads((production / "model/2/preprocessing.json").read_text())
    assert get_preferred_size() == [preprocessing["height"], preprocessing["width"]]
    assert get_preferred_size(overrides="prepare.preferred_image_size=5") == [5]
    assert get_preferred_size(overrides="prepare.image_size=5") is None
    assert get_preferred_size(dataset="sample", source="") is None
    assert get_preferred_size(tmp_path / "empty") is None


@pytest.mark.parametrize(
    ("is_production_adversarial", "parameters", "is_attacked"),
    [
        (False, {}, False),
        (False, {"min_robust_accuracy": 0.1}, True),
        (False, {"overrides": "adversary.method=nfgsm"}, True),
        (False, {"model": "tests.fixtures.networks:build_seeded_model"}, True),
        (True, {}, True),
        (None, {}, True),
        (True, {"threat": "none"}, False),
    ],
)
def test_baseline_attacks_only_if_robustness_can_veto(
    plan_steps, production, is_production_adversarial, parameters, is_attacked
):
    for path in production.rglob("result.json"):
        result = json.loads(path.read_text())
        result["model"]["identity"]["calibration"] = None  # marks a result that needs no migration
        result["model"]["adversarial"] = is_production_adversarial
        path.write_text(json.dumps(result))
    assert plan_steps(publish_to=str(production), **parameters)["baseline"]["skip_attack"] is not is_attacked


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"min_class_accuracy": 0.5}, "no model can meet min_class_accuracy.*rare"),
        ({"overrides": "report.class_floors=dgo=0.5"}, "class_floors names 'dgo'"),
        ({"overrides": "report.class_floors=cat=0.5,dog=0.5 evaluate.limit=5"}, "evaluate.limit=5 leaves too few"),
    ],
)
def test_prepare_rejects_unmeasurable_threshold(plan_steps, tmp_path, parameters, message):
    settings = plan_steps(**parameters)["prepare"]
    paths = {"source": str(tmp_path / "source"), "out": str(tmp_path / "data")}
    with pytest.raises(InputError, match=message):
        run_command("prepare", settings=json.dumps(settings), **paths)  # as the Argo template does
    with pytest.raises(InputError, match=message):
        run_command(*shlex.split(format_rerun_command("prepare", settings | paths))[1:])


def test_prepare_accepts_measurable_thresholds(plan_steps, tmp_path):
    settings = plan_steps(min_class_accuracy=0.5, overrides="report.class_floors=rare=0 evaluate.limit=10")["prepare"]
    assert settings["thresholds"] == {"min_class_accuracy": 0.5, "class_floors": {"rare": 0}, "limit": 10}
    result = trainyard.prepare(**settings, source=tmp_path / "source", out=tmp_path / "data")
    assert result.class_counts["test"] == [5, 5, 1]
