"""Builds and installs the package. The dependencies come from this environment, which avoids gigabytes of downloads."""

import os
import shutil
import site
import subprocess
import sys
import zipfile

import pytest

from tests.fixtures.commands import REPOSITORY_ROOT

OFFLINE_PIP_OPTIONS = ["--no-deps", "--no-build-isolation", "--no-index"]


def run_checked(*command, **options):
    """Run `command`, assert that it succeeds, and return its stdout."""
    process = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert process.returncode == 0, process.stderr
    return process.stdout


def create_git_repository(directory):
    """Commit the package's sources to a new repository in `directory`, and return the URL for pip."""
    for name in ("src", "pipelines"):
        shutil.copytree(REPOSITORY_ROOT / name, directory / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(REPOSITORY_ROOT / name, directory)
    author_options = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for arguments in (["init"], ["add", "."], [*author_options, "commit", "-m", "Test"]):
        run_checked("git", *arguments, cwd=directory)
    return f"git+file://{directory}"


def read_wheel_files(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


@pytest.fixture(scope="module")
def wheel_path(tmp_path_factory):
    """A wheel that is built from the source distribution, so that a file missing from either fails the tests."""
    output_directory = tmp_path_factory.mktemp("dist")
    run_checked(sys.executable, "-m", "build", "--no-isolation", "--outdir", output_directory, REPOSITORY_ROOT)
    return next(output_directory.glob("*.whl"))


def test_installed_wheel_runs_the_pipeline_outside_the_checkout(wheel_path, tmp_path):
    venv_directory = tmp_path / "venv"
    python = venv_directory / "bin/python"
    run_checked(sys.executable, "-m", "venv", "--without-pip", venv_directory)
    site_packages = next(venv_directory.glob("lib/*/site-packages"))
    (site_packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    run_checked(python, "-m", "pip", "install", *OFFLINE_PIP_OPTIONS, "--ignore-installed", wheel_path)

    options = {"cwd": tmp_path, "env": {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}}
    package_path = run_checked(python, "-c", "import trainyard; print(trainyard.__file__)", **options)
    assert package_path.startswith(str(venv_directory))
    parameters = ["dataset=sample", "recipe=sample", "steps=2", "attack.limit=5", "attack.attack=fgsm"]
    assert "report.html" in run_checked(python.with_name("trainyard"), "run", *parameters, **options)


def test_git_url_builds_the_same_wheel_as_the_source_distribution(wheel_path, tmp_path):
    url = create_git_repository(tmp_path / "repository")
    run_checked(sys.executable, "-m", "pip", "wheel", *OFFLINE_PIP_OPTIONS, f"--wheel-dir={tmp_path}", url)
    actual, expected = read_wheel_files(tmp_path / wheel_path.name), read_wheel_files(wheel_path)
    assert {name for name, _ in actual.items() ^ expected.items()} == set()


def test_pip_rejects_python_3_15_before_it_resolves_dependencies(wheel_path, tmp_path):
    options = ["--python-version=3.15", "--only-binary=:all:", "--no-index", f"--dest={tmp_path / 'downloads'}"]
    command = [sys.executable, "-m", "pip", "download", *options, wheel_path]
    process = subprocess.run(command, capture_output=True, text=True, check=False)
    assert process.returncode == 1
    assert "requires a different Python: 3.15" in process.stderr


def test_python_version_matches_in_interpreter_dockerfile_and_pyproject():
    version = (REPOSITORY_ROOT / ".python-version").read_text().strip()
    assert version == f"{sys.version_info.major}.{sys.version_info.minor}"
    assert f"FROM python:{version}-" in (REPOSITORY_ROOT / "images/Dockerfile").read_text()
    assert f'requires-python = ">={version},' in (REPOSITORY_ROOT / "pyproject.toml").read_text()
