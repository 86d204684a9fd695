"""The step functions of the `trainyard` package, and their equivalence to the commands."""

import gc
import inspect
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import trainyard
from trainyard.cli.app import app
from trainyard.runtime import process
from trainyard.schemas.results.training import TrainResult
from trainyard.steps import registry


def test_package_import_loads_no_heavy_library():
    code = "import json, sys, trainyard; print(json.dumps(list(sys.modules)))"
    module_names = json.loads(subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout)
    assert not {"torch", "numpy", "kfp", "kubernetes", "minio", "cyclopts"} & set(module_names)


def test_every_step_has_a_function_and_a_command_with_matching_parameters():
    assert sorted(registry.__all__) == sorted(registry.STEPS)
    for name in registry.STEPS:
        keywords = set(inspect.signature(getattr(trainyard, name)).parameters)
        flags = set(inspect.signature(app[name].default_command).parameters)
        assert keywords == flags - ({"settings", "overrides", "json"} - keywords)


def test_function_and_command_train_identical_runs(sample_data, tmp_path, cli, monkeypatch):
    # An earlier test may have run a component in this process, which marks the process as standalone.
    monkeypatch.setattr(process, "_is_standalone_process", False)
    monkeypatch.setattr(gc, "freeze", lambda: pytest.fail("gc.freeze() must not be called in the caller's process"))
    network = "tests.fixtures.networks:build_tiny_cnn"
    overrides = {"model": network, "model.width": 4, "steps": 3, "optimizer": {"lr": 0.01}}
    with ThreadPoolExecutor() as executor:  # Servers and notebook widgets call the API outside the main thread.
        future = executor.submit(trainyard.train, data=sample_data, recipe="sample", set=overrides, out=tmp_path / "a")
    function_result = future.result()
    override_pairs = [f"model={network}", "model.width=4", "steps=3", "optimizer.lr=1e-2"]
    command_result = cli("train", data=sample_data, recipe="sample", set=override_pairs, out=tmp_path / "b")
    assert isinstance(function_result, TrainResult)
    assert (function_result.steps, function_result.loss) == (3, command_result.loss)


@pytest.mark.parametrize(
    ("keywords", "error_pattern"),
    [
        ({"epsilom": 0.1}, "did you mean 'epsilon'"),
        ({"epsilon": 8}, "write 8/255"),
        ({"limit": 2.5}, "limit=2.5"),
        ({"out": None}, "out=None"),
    ],
)
def test_invalid_keyword_raises_input_error_that_names_the_keyword(keywords, error_pattern, tmp_path):
    with pytest.raises(trainyard.InputError, match=error_pattern):
        trainyard.attack(**{"data": tmp_path, "model": tmp_path, "out": tmp_path} | keywords)
