"""Commands work, and lose no data, where the terminal or the locale cannot encode a class name."""

import csv
import io
import json
import os
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

CLASSES = ["café", "猫"]
ENVIRONMENTS = {
    "ascii_stdout": {"PYTHONIOENCODING": "ascii"},
    "c_locale": {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"},
}
RECIPE = "title: Modèle\nmodel: {name: mlp, hidden: [8]}\nsteps: 20\nbatch_size: 8\n"


@pytest.fixture(params=ENVIRONMENTS)
def run_trainyard(request, tmp_path):
    """Return a function that runs a command in `tmp_path` and returns its process, after checking the exit code."""
    rng = np.random.default_rng(0)
    for class_index, class_name in enumerate(CLASSES):
        (tmp_path / "images" / class_name).mkdir(parents=True)
        for image_index in range(40):
            pixels = rng.integers(0, 100, (8, 8, 3), np.uint8)
            pixels[..., class_index] += 150
            Image.fromarray(pixels).save(tmp_path / "images" / class_name / f"é{image_index}.png")
    (tmp_path / "recipe.yaml").write_text(RECIPE, encoding="utf-8")

    def run_command_line(command_line, expected_exit_code=0):
        command = [sys.executable, "-m", "trainyard", *command_line.split()]
        environment = os.environ | ENVIRONMENTS[request.param]
        process = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, check=False)
        assert process.returncode == expected_exit_code, process.stderr
        assert b"Traceback" not in process.stderr
        return process

    return run_command_line


def test_summary_is_escaped_and_json_stays_valid(run_trainyard):
    command_line = "prepare --dataset folder --source images --out data"
    assert rb"caf\xe9" in run_trainyard(command_line).stdout
    assert json.loads(run_trainyard(f"{command_line} --json").stdout.decode("ascii"))["classes"] == CLASSES


def test_non_ascii_argument_is_stored_unchanged(run_trainyard, tmp_path):
    (tmp_path / "images").rename(tmp_path / "données")
    process = run_trainyard("prepare --dataset folder --source données --out résultat --json")
    assert json.loads(process.stdout)["settings"]["source"] == ["données"]


def test_help_and_errors_are_printed(run_trainyard):
    assert b"prepare" in run_trainyard("--help").stdout
    assert b"does not exist" in run_trainyard("prepare --dataset folder --source absént --out data", 2).stderr


def test_printed_recipe_is_utf8(run_trainyard):
    assert run_trainyard("recipes recipe.yaml").stdout.decode() == RECIPE


# In the C locale, the command restarts itself with an ASCII stdout, so one pipeline run covers both environments.
@pytest.mark.parametrize("run_trainyard", ["c_locale"], indirect=True)
@pytest.mark.slow
def test_pipeline_publishes_a_model_whose_printed_predictions_are_utf8(run_trainyard):
    process = run_trainyard("run dataset=folder source=images recipe=recipe.yaml threat=none publish_to=modèle --out é")
    assert b"+ prepare" in process.stderr
    rows = list(csv.DictReader(io.StringIO(run_trainyard("predict --model modèle images").stdout.decode("utf-8-sig"))))
    assert {(row["file"].split("/")[-2], row["label"]) for row in rows} == {(name, name) for name in CLASSES}
