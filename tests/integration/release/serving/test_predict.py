"""Tests the predict step: agreement with evaluate, its inputs, and its CSV output."""

import csv
import io
import json
import os
import re
import shutil
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from tests.fixtures.color_models import CLASSES
from trainyard import predict
from trainyard.errors import InputError
from trainyard.schemas.results.predictions import decode_csv, encode_csv
from trainyard.storage import parse_storage_path


@pytest.mark.parametrize("model", ["export", "evaluation", "export/model.onnx", "export/model.pt2"])
def test_predictions_match_evaluate_on_every_image(color_model, model):
    network = color_model.network if model == "evaluation" else None
    result = predict(model=color_model.export.parent / model, pictures=color_model.images, network=network)
    predictions = {row.file: row for row in result.predictions}
    assert (len(predictions), result.warnings) == (240, [])
    assert len(color_model.predictions) == color_model.evaluation_result.count
    for expected in color_model.predictions:
        actual = predictions[f"{color_model.images}/{expected.file}"]
        assert (actual.label, actual.probability) == (expected.label, pytest.approx(expected.probability, abs=1e-4))


def test_onnx_model_returns_raw_logits_and_stores_temperature_as_metadata(color_model):
    session = onnxruntime.InferenceSession(color_model.export / "model.onnx")
    (logits,) = session.run(None, {"pixels": np.full((1, 3, 8, 8), 0.5, np.float32)})
    assert logits.round(2).tolist() == [[50, 50, 50]]
    calibration = json.loads(session.get_modelmeta().custom_metadata_map["calibration"])
    assert calibration == json.loads((color_model.export / "calibration.json").read_text())
    assert calibration["temperature"] == color_model.evaluation_result.calibration.temperature > 3


def test_model_card_script_computes_calibrated_probability(color_model, tmp_path, monkeypatch):
    expected = color_model.predictions[0]
    (script,) = re.findall(r"```python\n(.*?)```", (color_model.export / "model-card.md").read_text(), re.DOTALL)
    monkeypatch.chdir(shutil.copytree(color_model.export, tmp_path / "export"))
    shutil.copy(color_model.images / expected.file, re.search(r"\w+\.jpg", script)[0])
    exec(script, namespace := {})
    assert namespace["probability"] == pytest.approx(expected.probability, abs=1e-4)


def test_command_runs_export_without_importing_torch(color_model):
    expected_rows = color_model.predictions[:2]
    paths = [color_model.images / row.file for row in expected_rows]
    arguments = ["predict", paths[0], "--model", color_model.export, paths[1], "--json"]
    process = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "trainyard", *arguments], capture_output=True, text=True, check=True
    )
    assert json.loads(process.stdout)["predictions"] == [
        {"file": str(path), "label": row.label, "probability": pytest.approx(row.probability, abs=1e-4)}
        for path, row in zip(paths, expected_rows, strict=True)
    ]
    assert not re.search(r"\| +torch$", process.stderr, re.MULTILINE)


def test_softmax_is_not_applied_to_probability_outputs(tmp_path):
    Image.new("RGB", (8, 8), (153, 102, 102)).save(tmp_path / "red.png")
    result = predict(model="tests.fixtures.color_models:build_softmax_model", pictures=tmp_path, image_shape=(3, 8, 8))
    assert result.predictions[0].probability == pytest.approx(1 / (1 + 2 * np.exp(-4)), abs=1e-4)
    assert "not calibrated" in result.warnings[0]


def test_infinite_logit_gives_no_label(tmp_path):
    Image.new("RGB", (8, 8)).save(tmp_path / "black.png")
    result = predict(model="tests.fixtures.color_models:build_infinite_model", pictures=tmp_path, image_shape=(3, 8, 8))
    assert (result.predictions[0].label, result.predictions[0].probability) == ("", 0)


def test_files_directories_archives_and_buckets_are_read_in_argument_order(color_model, tmp_path, bucket):
    image = color_model.images / CLASSES[0] / "1.jpg"
    (subdirectory := tmp_path / "directory/nested").mkdir(parents=True)
    for name in ("b.JPG", "a, no extension", "._b.JPG", os.fsdecode(b"\xff.jpg")):
        shutil.copy(image, subdirectory / name)
    (subdirectory / "notes.txt").write_text("not an image")
    (tmp_path / "archive").mkdir()
    shutil.copy(image, tmp_path / "archive")
    archive = shutil.make_archive(tmp_path / "archive", "zip", tmp_path / "archive")
    parse_storage_path(f"{bucket}/new/c.jpg").write(image.read_bytes())
    result = predict(model=color_model.export, pictures=[image, f"{tmp_path}/directory/", archive, f"{bucket}/new"])
    nested_paths = [f"{subdirectory}/{name}" for name in ("a, no extension", "b.JPG", r"\xff.jpg")]
    expected_paths = [str(image), *nested_paths, f"{archive}/1.jpg", f"{bucket}/new/c.jpg"]
    assert [row.file for row in result.predictions] == expected_paths
    assert len({(row.label, round(row.probability, 4)) for row in result.predictions}) == 1


def test_corrupt_image_is_an_error_unless_skip_unreadable(color_model, tmp_path):
    directory = shutil.copytree(color_model.images / CLASSES[2], tmp_path / "images")
    all_predictions = predict(model=color_model.export, pictures=directory).predictions
    (directory / "11.jpg").write_bytes((directory / "11.jpg").read_bytes()[:300])
    with pytest.raises(InputError, match=r"11\.jpg is .*corrupt"):
        predict(model=color_model.export, pictures=directory, out=tmp_path / "out.csv")
    assert not (tmp_path / "out.csv").exists()
    result = predict(model=color_model.export, pictures=directory, skip_unreadable=True)
    assert [(row.file, row.label) for row in result.predictions] == [
        (row.file, row.label) for row in all_predictions if not row.file.endswith("/11.jpg")
    ]
    assert len(result.unreadable) == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"pictures": "missing.jpg"}, "missing.jpg does not exist"),
        ({"pictures": []}, "pictures"),
        ({"model": "missing"}, "there is no model"),
        ({"mean": (0.5,)}, "mean cannot be applied"),
    ],
)
def test_invalid_argument_raises_input_error(color_model, arguments, message):
    defaults = {"model": color_model.export, "pictures": color_model.images, "network": color_model.network}
    with pytest.raises(InputError, match=message):
        predict(**defaults | arguments)


@pytest.mark.parametrize(("out", "csv_name"), [("out.csv", "out.csv"), ("out", "out/predictions.csv")])
def test_csv_replaces_previous_output_but_not_user_file(color_model, tmp_path, out, csv_name):
    arguments = {"model": color_model.export, "pictures": color_model.images, "out": tmp_path / out}
    for _ in range(2):
        result = predict(**arguments)
    rows = list(csv.DictReader(io.StringIO((tmp_path / csv_name).read_text("utf-8-sig"))))
    assert [float(row["probability"]) for row in rows] == [row.probability for row in result.predictions]
    assert {row["label"] for row in rows} == {f"'{CLASSES[0]}", *CLASSES[1:]}
    (tmp_path / csv_name).write_text("file,label\ncat.jpg,cat\n")
    with pytest.raises(InputError, match="move it"):
        predict(**arguments)


@given(st.lists(st.text("=+-@'\",; \t\r\naé1"), min_size=1))
def test_csv_round_trips_names_and_escapes_formulas(names):
    content = encode_csv(["name"], ([name] for name in names))
    assert [row["name"] for row in decode_csv(content)] == names
    cells = [cell for row in csv.reader(io.StringIO(content.decode("utf-8-sig"), newline="")) for cell in row]
    assert not any(cell.lstrip().startswith(("=", "+", "-", "@")) for cell in cells)
