"""The model identity, and the source files that it includes for custom code."""

import hashlib
import importlib
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from trainyard.errors import InputError
from trainyard.models import custom_code
from trainyard.models.custom_code import call_factory, compute_code_cache_key, hash_source_files, import_callable
from trainyard.schemas.results.model import PACKAGE_DIGEST_KEY, find_changed_sources
from trainyard.storage.ownership import LEASE_FILE

MODULE_REFERENCE = "custom_network:build"
PACKAGE_REFERENCE = "custom_package.network:build"
PACKAGE_FILES = {"custom_package/__init__.py": "", "custom_package/network.py": ""}
NETWORK_SOURCE = """from torch import nn
from custom_layers import transform_logits
class Network(nn.Linear):
    def forward(self, pixels):
        return transform_logits(super().forward(pixels.flatten(1)))
def build(num_classes=2):
    return Network(192, num_classes)
"""


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    """An empty working directory on `sys.path`."""
    (directory := tmp_path / "work").mkdir()
    monkeypatch.chdir(directory)
    monkeypatch.syspath_prepend(directory)
    yield directory
    unload_custom_modules()


def write_files(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    importlib.invalidate_caches()


def unload_custom_modules():
    """Simulate a restart of the interpreter."""
    for name in [name for name in sys.modules if name.startswith("custom_")]:
        del sys.modules[name]


def compute_sha256(text):
    return hashlib.sha256(text.encode()).hexdigest()


@pytest.mark.parametrize(
    ("reference", "file_name"),
    [
        (MODULE_REFERENCE, "custom_network.py"),
        (MODULE_REFERENCE, "custom_layers.py"),
        (MODULE_REFERENCE, "custom_package/blocks/attention.py"),
        (MODULE_REFERENCE, "custom_package/widths.json"),
        (PACKAGE_REFERENCE, "custom_package/__init__.py"),
        (PACKAGE_REFERENCE, "custom_package/blocks/attention.py"),
        *((PACKAGE_REFERENCE, f"custom_package/configs/a.{suffix}") for suffix in ("json", "yaml", "toml", "ini")),
    ],
)
def test_edit_of_source_file_changes_digests_and_cache_key(reference, file_name):
    write_files({"custom_network.py": "", **PACKAGE_FILES, file_name: ""})
    digests, cache_key = hash_source_files(reference), compute_code_cache_key(reference)
    write_files({file_name: "\n"})
    assert find_changed_sources(digests, hash_source_files(reference)) == [file_name]
    assert compute_code_cache_key(reference) != cache_key


@pytest.mark.parametrize("reference", [MODULE_REFERENCE, PACKAGE_REFERENCE])
def test_outputs_environments_hidden_files_and_adjacent_data_are_excluded(brightness_data, reference):
    write_files({"custom_network.py": "", **PACKAGE_FILES})
    digests, cache_key = hash_source_files(reference), compute_code_cache_key(reference)
    shutil.copytree(brightness_data, "custom_package/data")
    excluded_files = [
        *("labels.json", "result.json", "recipe.yaml", "scripts/plot.py"),
        *("custom_package/.cache/state.json", "custom_package/.settings.json"),
        *("custom_package/venv/pyvenv.cfg", "custom_package/conda/conda-meta/python.json"),
    ]
    write_files(dict.fromkeys(excluded_files, ""))
    assert hash_source_files(reference) == digests
    assert compute_code_cache_key(reference) == cache_key


def test_output_written_into_module_directory_is_excluded():
    result_json = '{"files": {"preprocess.py": ""}}'
    write_files({"custom_network.py": "", "preprocess.py": "", "result.json": result_json, LEASE_FILE: "{}"})
    assert hash_source_files(MODULE_REFERENCE).keys() == {PACKAGE_DIGEST_KEY, "custom_network.py"}


def test_package_digests_exclude_sibling_modules_and_survive_relocation(tmp_path, monkeypatch):
    write_files({**PACKAGE_FILES, "plot.py": ""})
    digests = hash_source_files(PACKAGE_REFERENCE)
    assert digests.keys() == {PACKAGE_DIGEST_KEY, *PACKAGE_FILES}
    monkeypatch.syspath_prepend(shutil.copytree(".", tmp_path / "moved"))
    assert hash_source_files(PACKAGE_REFERENCE) == digests


def test_symlinked_subpackage_is_included_and_symlink_cycle_is_skipped(tmp_path, working_directory):
    write_files({**PACKAGE_FILES, "../shared/__init__.py": ""})
    Path("custom_package/shared").symlink_to(tmp_path / "shared")
    Path("custom_package/cycle").symlink_to(working_directory / "custom_package")
    expected_keys = {PACKAGE_DIGEST_KEY, *PACKAGE_FILES, "custom_package/shared/__init__.py"}
    assert hash_source_files(PACKAGE_REFERENCE).keys() == expected_keys


@pytest.mark.parametrize("reference", ["pytest:main", "copy:copy"])
def test_installed_code_has_only_package_digest(reference):
    assert hash_source_files(reference) == {PACKAGE_DIGEST_KEY: compute_code_cache_key(reference)}


@pytest.mark.parametrize(
    ("reference", "file_name"), [(MODULE_REFERENCE, "weights.pt"), (PACKAGE_REFERENCE, "custom_package/weights.pt")]
)
def test_data_file_changes_cache_key_but_not_digests(reference, file_name):
    write_files({"custom_network.py": "WEIGHTS_FILE = 'weights.pt'", **PACKAGE_FILES, file_name: "old"})
    digests, cache_key = hash_source_files(reference), compute_code_cache_key(reference)
    write_files({file_name: "new"})
    assert hash_source_files(reference) == digests
    assert compute_code_cache_key(reference) != cache_key


@pytest.mark.parametrize("limit_name", ["MAX_SOURCE_FILE_COUNT", "MAX_SOURCE_BYTES"])
def test_source_above_limit_is_rejected(monkeypatch, limit_name):
    write_files({**PACKAGE_FILES, "custom_package/annotations.json": "[0]"})
    monkeypatch.setattr(custom_code, limit_name, 2)
    with pytest.raises(InputError, match=r"exceeds the limit.*annotations\.json"):
        hash_source_files(PACKAGE_REFERENCE)


def test_format_1_digest_is_compared_with_package_digest():
    write_files({"custom_network.py": "import custom_layers", "custom_layers.py": ""})
    stored_digests = {"code": compute_sha256("custom_network.py" + "import custom_layers")}
    assert find_changed_sources(stored_digests, hash_source_files(MODULE_REFERENCE)) == []
    write_files({"custom_network.py": "import custom_layers  # edited"})
    assert find_changed_sources(stored_digests, hash_source_files(MODULE_REFERENCE)) == ["its package"]


def test_format_2_digests_of_imported_files_remain_comparable():
    """Format 2 recorded only the imported modules, and settings files under the string literal that named them."""
    recorded_files = {"custom_network.py": "import custom_layers", "custom_layers.py": "", "widths.json": "[]"}
    write_files({**recorded_files, "plot.py": ""})
    stored_digests = {name: compute_sha256(text) for name, text in recorded_files.items()}
    stored_digests["code"] = compute_sha256("custom_network.py" + "import custom_layers")
    assert find_changed_sources(stored_digests, hash_source_files(MODULE_REFERENCE)) == []
    write_files({"custom_layers.py": "# edited"})
    assert find_changed_sources(stored_digests, hash_source_files(MODULE_REFERENCE)) == ["custom_layers.py"]


def test_added_file_does_not_prevent_resume(run_training, brightness_data, tmp_path):
    write_files({"custom_network.py": NETWORK_SOURCE, "custom_layers.py": "transform_logits = abs"})
    overrides = [f"model={MODULE_REFERENCE}", "batch_size=8"]
    run_training(*overrides, data=brightness_data)
    (tmp_path / "run/result.json").unlink()
    max((tmp_path / "run/checkpoints").iterdir()).unlink()
    write_files({"plot.py": "", "labels.json": "[]"})
    assert run_training(*overrides, data=brightness_data).checkpoints == [4, 8, 12]


@pytest.mark.parametrize("importer", ["trainyard", "factory", "caller"])
def test_edit_after_import_requires_interpreter_restart(monkeypatch, importer):
    # An import by the caller is detected through the .pyc file. The other two cases must work without one.
    monkeypatch.setattr(sys, "dont_write_bytecode", importer != "caller")
    source = "def build():\n    import custom_layers" if importer == "factory" else "import custom_layers\nbuild = None"
    write_files({"custom_network.py": source, "custom_layers.py": ""})
    if importer == "trainyard":
        import_callable(MODULE_REFERENCE)
    elif importer == "factory":
        call_factory(MODULE_REFERENCE, {})
    else:
        importlib.import_module("custom_network")
    write_files({"custom_layers.py": "# edited"})
    with pytest.raises(InputError, match=r"custom_layers\.py.*Restart the Python interpreter"):
        hash_source_files(MODULE_REFERENCE)
    unload_custom_modules()
    importlib.import_module("custom_layers")
    assert hash_source_files(MODULE_REFERENCE)["custom_layers.py"] == compute_sha256("# edited")


def test_edit_of_unimported_file_requires_no_restart():
    write_files({"custom_network.py": "build = None", "plot.py": ""})
    import_callable(MODULE_REFERENCE)
    write_files({"plot.py": "# edited"})
    assert hash_source_files(MODULE_REFERENCE)["plot.py"] == compute_sha256("# edited")


def test_script_hashes_itself_without_importing_torch():
    script = "import sys\nfrom trainyard.models.custom_code import hash_source_files\n"
    script += "print(*hash_source_files('__main__:build'), 'torch' in sys.modules)"
    write_files({"script.py": script})
    process = subprocess.run([sys.executable, "script.py"], capture_output=True, text=True, check=True)
    assert process.stdout.split() == [PACKAGE_DIGEST_KEY, "__main__.py", "False"]


def test_code_edit_invalidates_earlier_metrics(cli, run_training, brightness_data, tmp_path):
    write_files({"custom_network.py": NETWORK_SOURCE, "custom_layers.py": "transform_logits = lambda logits: logits"})
    overrides = [f"model={MODULE_REFERENCE}", "batch_size=8", "optimizer.lr=0.01"]
    run_training(*overrides, data=brightness_data)
    evaluate_flags = {"data": brightness_data, "network": MODULE_REFERENCE, "model": tmp_path / "run"}
    assert cli("evaluate", out="evaluation", **evaluate_flags).accuracy == 1
    cli("report", evaluation="evaluation", min_accuracy=0.9, out="report")

    write_files({"custom_layers.py": "transform_logits = lambda logits: -logits"})
    with pytest.raises(InputError, match="Restart the Python interpreter"):
        cli("evaluate", out="stale", **evaluate_flags)

    unload_custom_modules()
    export_result = cli("export", network=MODULE_REFERENCE, model="evaluation", out="export")
    assert export_result.warnings == [
        f"{MODULE_REFERENCE} has changed since these weights were saved: custom_layers.py."
    ]
    assert "| Test accuracy | not measured |" in Path("export/model-card.md").read_text()
    with pytest.raises(InputError, match=r"code \(custom_layers.py\)"):
        cli("report", evaluation="evaluation", export="export", out="mixed")
    with pytest.raises(InputError, match="custom_layers"):
        cli("publish", export="export", report="report", to="stable")
    with pytest.raises(InputError, match=r"cannot be resumed.*custom_layers"):
        run_training(*overrides, data=brightness_data)
    assert cli("evaluate", out="reevaluation", **evaluate_flags).accuracy == 0


@pytest.mark.parametrize(
    ("overrides", "expected_difference"),
    [({"mean": 0.4}, "preprocessing"), ({"network_options": "source=numpy"}, "network's options")],
)
def test_identity_depends_on_normalization_and_options(load_reference, overrides, expected_difference):
    reference = "tests.fixtures.external_networks:NoisyNetwork"
    identity = load_reference(reference, mean=0.5).identity
    modified_identity = load_reference(reference, **{"mean": 0.5} | overrides).identity
    assert expected_difference in identity.find_differences(modified_identity)
    assert identity.find_differences(identity) == []
