"""The model that the serving tests share."""

from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.fixtures.color_models import write_tinted_images
from tests.fixtures.commands import run_command
from trainyard.schemas.results.evaluation import EvaluateResult
from trainyard.schemas.results.predictions import StoredPrediction, read_stored_predictions
from trainyard.storage import parse_storage_path
from trainyard.storage.reader import ArtifactReader


@dataclass(frozen=True)
class ExportedModel:
    network: str
    images: Path
    data: Path
    evaluation: Path
    export: Path
    evaluation_result: EvaluateResult
    predictions: list[StoredPrediction]


@pytest.fixture(scope="session")
def color_model(tmp_path_factory):
    """An overconfident model that has been evaluated on tinted images and exported. Tests must not modify its files."""
    network = "tests.fixtures.color_models:build_overconfident_model"
    root = tmp_path_factory.mktemp("color-model")
    images, data, evaluation, export = (root / name for name in ("images", "data", "evaluation", "export"))
    write_tinted_images(images)
    run_command("prepare", dataset="folder", source=images, image_size=8, fit="pad", test=0.3, validation=0.4, out=data)
    result = run_command("evaluate", data=data, model=network, out=evaluation)
    run_command("export", model=evaluation, network=network, out=export)
    predictions = read_stored_predictions(ArtifactReader.open(parse_storage_path(evaluation), EvaluateResult))
    return ExportedModel(network, images, data, evaluation, export, result, predictions)
