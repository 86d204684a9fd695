"""The imports, output streams and exit codes of the `trainyard` command."""

import json
import subprocess
import sys

import pytest

from tests.fixtures.commands import run_command_in_subprocess


def list_imported_modules(*arguments):
    process = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "trainyard", *arguments], capture_output=True, text=True, check=True
    )
    return {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}


def test_help_imports_no_heavy_library():
    assert "trainyard.cli" in (modules := list_imported_modules("--help"))
    assert not modules & {"torch", "kfp", "kubernetes", "minio", "numpy"}


def test_local_training_imports_no_cluster_client_or_compiler(sample_data, tmp_path):
    modules = list_imported_modules(
        "train", f"--data={sample_data}", "--recipe=sample", "--set=steps=2", f"--out={tmp_path}"
    )
    assert "torch" in modules
    assert not modules & {"kfp", "kubernetes", "minio", "torchvision", "torch._dynamo"}


def test_json_flag_prints_only_the_result_on_stdout(tmp_path):
    process = run_command_in_subprocess("prepare", dataset="sample", out=tmp_path, json=True)
    assert json.loads(process.stdout) == json.loads((tmp_path / "result.json").read_text())


def test_output_of_custom_network_is_redirected_to_stderr(cli, tmp_path, capsys):
    cli("export", "--json", model="tests.fixtures.networks:build_printing_model", out=tmp_path)
    captured = capsys.readouterr()
    assert (json.loads(captured.out)["kind"], "building" in captured.err) == ("export", True)


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("prepare --dataset cifar11 --out x", "did you mean 'cifar10'"),
        ("prepare --datset sample --out x", "--dataset"),
        ("train --data x --set stpes=1 --out x", "did you mean 'steps'"),
        ("train --data x --workers 3:2 --out x", "MIN <= MAX"),
        ("attack --data x --model x --limit 2.5 --out x", "limit=2.5"),
        ("report --evaluation absent --out x", "not a finished output of evaluate"),
        ("prepare --dataset sample --out s3://bucket/{{$.pipeline_job_uuid}}", "placeholder"),
        ("prepare --dataset sample --out s3://bucket/x", "AWS_ENDPOINT_URL"),
        ("run recipie=sample", "did you mean 'recipe'"),
        ("run epsilon=0.03", "did you mean 'attack.epsilon'"),
        ("run gpus=1.5", "gpus=1.5"),
        ("run audit", "needs model="),
    ],
)
def test_invalid_arguments_exit_2_with_one_error_line(arguments, expected_message):
    process = run_command_in_subprocess(*arguments.split())
    assert (process.returncode, process.stdout, process.stderr.count("\n")) == (2, "", 1), process.stderr
    assert expected_message in process.stderr


def test_error_is_the_last_stderr_line_of_a_step_that_imports_triton(tmp_path):
    process = run_command_in_subprocess("export", model="absent_module:network", out=tmp_path)
    assert process.stderr.splitlines()[-1].startswith("[trainyard] error: ")
