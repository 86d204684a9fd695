"""An export serves exactly the model that was evaluated, and only allow-listed metadata."""

import io
import json
import shutil
import subprocess
import sys
import zipfile

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from torch import nn

import trainyard
from tests.fixtures.commands import REPOSITORY_ROOT, load_final_checkpoint, run_command
from trainyard.data.prepared_dataset import PreparedDataset
from trainyard.errors import CorruptDataError, InputError, TrainyardError
from trainyard.models.checkpoints.serialization import CheckpointMetadata
from trainyard.models.checkpoints.training_hashes import match_training_hashes, read_training_hashes
from trainyard.models.custom_code import call_factory
from trainyard.models.licenses import derive_licenses, resolve_licenses
from trainyard.models.loading.loader import get_embedded_graph, load_standalone_model
from trainyard.schemas.results.model import MAX_ONNX_IR_VERSION, MAX_ONNX_OPSET_VERSION, TRAINING_IMAGES_FILE
from trainyard.schemas.settings.model_steps import StandaloneModelSettings
from trainyard.storage import parse_storage_path

FORMATS_DIRECTORY = REPOSITORY_ROOT / "tests/fixtures/formats"
SECRET = "SEKRET-4711"
NETWORK = f"{__name__}:build_private_network"
OPTIONS = {"url": f"https://me:{SECRET}@127.0.0.1/a.pt?sig={SECRET}", "hub": {"token": SECRET}}
TRAINING_KEYS = {"steps": 40, "batch_size": 8, "threads": 1, "checkpoint_every": 40, "standardise": "channel"}


def build_private_network(num_classes, url, hub):
    if {"url": url, "hub": hub} != OPTIONS:
        raise PermissionError(f"{url} rejects the token {hub['token']}")
    return nn.Sequential(nn.Flatten(), nn.Linear(192, num_classes))


def load_checkpoint(reference, **settings):
    return load_standalone_model(str(reference), StandaloneModelSettings.parse(settings)).checkpoint


def read_unpacked(content):
    if not zipfile.is_zipfile(io.BytesIO(content)):
        return content
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        return b"".join(map(archive.read, archive.namelist()))


def find_files_containing(directory, text):
    files = (path for path in directory.rglob("*") if path.is_file())
    return {str(path.relative_to(directory)) for path in files if text.encode() in read_unpacked(path.read_bytes())}


def write_brightness_onnx(path, *, classes=None, opset=20, ir_version=10):
    nodes = [
        helper.make_node("GlobalAveragePool", ["x"], ["pooled"]),
        helper.make_node("Flatten", ["pooled"], ["features"]),
        helper.make_node("Gemm", ["features", "weight", "bias"], ["y"], transB=1),
    ]
    values = {"weight": [[0, 0, 0], [2, 2, 2]], "bias": [3, 0]}
    graph = helper.make_graph(
        nodes,
        "brightness",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, ["batch", 3, 8, 8])],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, ["batch", 2])],
        [numpy_helper.from_array(np.float32(value), name) for name, value in values.items()],
    )
    model = helper.make_model(graph, ir_version=ir_version, opset_imports=[helper.make_opsetid("", opset)])
    if classes:
        helper.set_model_props(model, {"classes": json.dumps(classes)})
    onnx.save(model, path)
    return path


@pytest.fixture(scope="module")
def private_outputs(brightness_data, tmp_path_factory):
    """The outputs from train to publish for a network that cannot be built without its credentials."""
    directory = tmp_path_factory.mktemp("private")
    keys = TRAINING_KEYS | {"model": {"name": NETWORK, **OPTIONS}}
    trainyard.train(data=brightness_data, recipe="mlp", set=keys, out=directory / "run")
    run_command("evaluate", data=brightness_data, run=directory / "run", network=NETWORK, out=directory / "scores")
    run_command("export", model=directory / "scores", network=NETWORK, out=directory / "export")
    run_command("report", evaluation=directory / "scores", export=directory / "export", out=directory / "report")
    run_command("publish", export=directory / "export", report=directory / "report", to=directory / "stable")
    return directory


def test_credentials_stay_in_the_files_that_rebuild_the_network(private_outputs):
    assert find_files_containing(private_outputs, SECRET) == {
        "run/run.json",
        "run/checkpoints/step-0000000040.safetensors",
        "scores/model.safetensors",
    }


def test_export_loads_with_the_credentials_passed_again(private_outputs):
    options = [f"url={OPTIONS['url']}", f"hub.token={SECRET}"]
    checkpoint = load_checkpoint(private_outputs / "stable", network=NETWORK, network_options=options)
    assert checkpoint.digest == load_final_checkpoint(private_outputs / "run").digest


def test_error_of_a_custom_function_does_not_quote_credentials():
    with pytest.raises(TrainyardError, match=r"PermissionError: https://\*\*\*@127") as caught:
        call_factory(NETWORK, OPTIONS | {"hub": {"token": "expired"}}, num_classes=2)
    assert SECRET not in str(caught.value)
    assert "expired" not in str(caught.value)


def test_served_files_do_not_reveal_training_images(private_outputs, tmp_path):
    packed_hashes = load_final_checkpoint(private_outputs / "run").metadata.trained_on
    assert not find_files_containing(private_outputs / "stable", packed_hashes[:32])
    assert not list((private_outputs / "stable/model").rglob(f"*{TRAINING_IMAGES_FILE}"))
    for name in ("model.onnx", "model.pt2"):
        file = private_outputs / "stable/model/1" / name
        assert load_checkpoint(file).metadata.trained_on == packed_hashes
        assert load_checkpoint(shutil.copy(file, tmp_path)).metadata.trained_on is None


@pytest.mark.parametrize("name", ["scores", "export", "stable", "stable/model/1"])
def test_training_images_are_read_from_every_output(private_outputs, brightness_data, name):
    hashes = read_training_hashes(parse_storage_path(private_outputs / name))
    dataset = PreparedDataset(parse_storage_path(brightness_data))
    assert match_training_hashes(dataset.read_digests("train"), hashes).all()
    assert not match_training_hashes(dataset.read_digests("test"), hashes).any()


def test_truncated_training_images_file_is_rejected(private_outputs, tmp_path):
    location = shutil.copytree(private_outputs / "stable", tmp_path / "stable")
    (file,) = location.rglob(f"*{TRAINING_IMAGES_FILE}")
    file.write_bytes(file.read_bytes()[:-6])
    with pytest.raises(CorruptDataError, match="checksum"):
        read_training_hashes(parse_storage_path(location))


def test_training_images_of_format_2_are_read_without_pytorch():
    script = (
        "import sys; from trainyard.storage import parse_storage_path;"
        "from trainyard.models.checkpoints.training_hashes import read_training_hashes;"
        "print(len(read_training_hashes(parse_storage_path(sys.argv[1]))), 'torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script, FORMATS_DIRECTORY / "2/publish"]) == b"200 False\n"


@pytest.mark.parametrize("name", ["model.onnx", "model.pt2"])
def test_imported_format_2_graph_does_not_embed_training_images(name):
    checkpoint = load_checkpoint(FORMATS_DIRECTORY / "2/export" / name)
    assert checkpoint.metadata.trained_on.encode() not in read_unpacked(get_embedded_graph(checkpoint))


@pytest.mark.parametrize(
    ("fit", "classes", "validation", "differences"),
    [
        ("stretch", ["dark", "light"], 0, "preprocessing of images"),
        ("crop", None, 0, "class names"),
        ("crop", ["dark", "light"], 0.4, "calibration"),
        ("crop", ["dark", "light"], 0, None),  # no images for a calibration
    ],
)
def test_export_of_a_bare_file_must_equal_its_evaluation(
    cli, brightness_data, tmp_path, fit, classes, validation, differences
):
    model = write_brightness_onnx(tmp_path / "model.onnx", classes=classes)
    source = shutil.copytree(brightness_data.parent / "source", tmp_path / "source")
    shutil.rmtree(source / "validation")
    cli("prepare", dataset="folder", source=source, fit=fit, validation=validation, out=tmp_path / "data")
    cli("evaluate", data=tmp_path / "data", run=model, out=tmp_path / "scores")
    cli("report", evaluation=tmp_path / "scores", out=tmp_path / "report")
    cli("export", model=model, out=tmp_path / "export")
    if differences:
        message = f"differ in their {differences}\\. .*export the output of evaluate"
        with pytest.raises(InputError, match=message):
            cli("report", evaluation=tmp_path / "scores", export=tmp_path / "export", out=tmp_path / "rejected")
        with pytest.raises(InputError, match=message):
            cli("publish", export=tmp_path / "export", report=tmp_path / "report", to=tmp_path / "stable")
        cli("export", model=tmp_path / "scores", out=tmp_path / "export")
    cli("publish", export=tmp_path / "export", report=tmp_path / "report", to=tmp_path / "stable")
    assert json.loads((tmp_path / "stable/model/1/classes.json").read_text()) == ["dark", "light"]
    assert json.loads((tmp_path / "stable/model/1/preprocessing.json").read_text())["fit"] == fit


def test_evaluation_of_format_1_cannot_verify_another_export(cli, tmp_path):
    with pytest.raises(InputError, match=r"not recorded.*run evaluate again"):
        cli("report", evaluation=FORMATS_DIRECTORY / "1/evaluate", export=FORMATS_DIRECTORY / "2/export", out=tmp_path)


@pytest.mark.parametrize(("opset", "expected"), [(20, (20, 10)), (28, (MAX_ONNX_OPSET_VERSION, MAX_ONNX_IR_VERSION))])
def test_imported_onnx_file_is_exported_in_a_version_that_triton_loads(cli, tmp_path, opset, expected):
    cli("export", model=write_brightness_onnx(tmp_path / "new.onnx", opset=opset, ir_version=14), out=tmp_path / "out")
    exported = onnx.load(tmp_path / "out/model.onnx")
    assert (exported.opset_import[0].version, exported.ir_version) == expected


@pytest.mark.parametrize(
    ("network", "weights", "expected"),
    [
        ("timm/resnet18.fb_swsl_ig1b_ft_in1k", "pretrained", "cc-by-nc-4.0"),
        ("torchvision/resnet18", "pretrained", "unknown"),
        ("timm/resnet18", "weights.pth", "unknown"),
        ("timm/resnet18", None, None),
    ],
)
def test_license_is_derived_from_the_recipe(network, weights, expected):
    licenses = derive_licenses({"model": {"name": network}, "init": {"weights": weights}})
    assert next(iter(licenses.values()), None) == expected


def test_license_reaches_the_export_of_a_warm_start(cli, brightness_data, tmp_path):
    licenses = {"timm/tiny": "cc-by-nc-4.0"}
    trainyard.train(data=brightness_data, recipe="mlp", set=TRAINING_KEYS, out=tmp_path / "first")
    checkpoint = load_final_checkpoint(tmp_path / "first")
    assert resolve_licenses(checkpoint.metadata) == {}
    (tmp_path / "weights").write_bytes(checkpoint.with_metadata(pretrained_licenses=licenses).to_bytes())
    keys = TRAINING_KEYS | {"init.weights": tmp_path / "weights"}
    trainyard.train(data=brightness_data, recipe="mlp", set=keys, out=tmp_path / "second")
    assert cli("export", model=tmp_path / "second", out=tmp_path / "export").pretrained_licenses == licenses
    assert "| timm/tiny, license: cc-by-nc-4.0 |" in (tmp_path / "export/model-card.md").read_text()
    properties = {entry.key: entry.value for entry in onnx.load(tmp_path / "export/model.onnx").metadata_props}
    assert json.loads(properties["pretrained_licenses"]) == licenses
    assert CheckpointMetadata.model_validate_json(properties["trainyard"]).pretrained_licenses == licenses
