"""The export step: model files, the model card and tensor dumps."""

import io
import re
import shutil
import zipfile

import numpy as np
import onnxruntime
import pytest
import scipy.io
import torch
from PIL import ExifTags, Image
from safetensors.numpy import load_file

from tests.fixtures import external_networks, networks
from tests.fixtures.commands import REPOSITORY_ROOT
from trainyard.data.prepared_dataset import PreparedDataset
from trainyard.errors import InputError
from trainyard.models.export import auxiliary_files, formats
from trainyard.models.loading.loader import load_model
from trainyard.schemas.settings.model_steps import ModelSettings
from trainyard.storage import parse_storage_path


@pytest.mark.parametrize("batch_size", [1, 7])
def test_exported_files_run_standalone_with_any_batch_size(sample_export, sample_evaluation, tmp_path, batch_size):
    pixels = torch.rand(batch_size, 3, 32, 32)
    expected = load_model(str(sample_evaluation), ModelSettings(), (3, 32, 32), []).module(pixels).detach()
    session = onnxruntime.InferenceSession(shutil.copy(sample_export / "model.onnx", tmp_path))
    assert session.get_inputs()[0].shape == ["batch", 3, 32, 32]
    np.testing.assert_allclose(session.run(["scores"], {"pixels": pixels.numpy()})[0], expected, atol=1e-3)
    torch.testing.assert_close(torch.export.load(sample_export / "model.pt2").module()(pixels), expected)


def test_exported_program_accepts_non_contiguous_input(cli, tmp_path):
    cli("export", model="tests.fixtures.networks:build_contiguous_only_model", out=tmp_path)
    pixels = torch.rand(3, 32, 32, 3).permute(0, 3, 1, 2)
    logits = torch.export.load(tmp_path / "model.pt2").module()(pixels)
    torch.testing.assert_close(logits, networks.build_contiguous_only_model()(pixels.contiguous()))


def run_model_card_script(export, image_file, monkeypatch, capsys):
    """Run the model card's script on `image_file`, and return the printed class and the logits."""
    monkeypatch.chdir(export)
    shutil.copy(image_file, "picture.jpg")
    script = re.findall(r"```python\n(.*?)```", (export / "model-card.md").read_text(), re.DOTALL)[0]
    variables = {}
    capsys.readouterr()
    exec(script, variables)
    return capsys.readouterr().out.strip(), torch.as_tensor(variables["scores"])[0].detach()


def test_unsupported_formats_are_omitted_with_reason(cli, sample_data, tmp_path, capfd):
    network = "tests.fixtures.networks:build_branching_model"
    cli("evaluate", data=sample_data, run=network, limit=5, out=(evaluation := tmp_path / "evaluation"))
    result = cli("export", "--json", model=evaluation, network=network, out=tmp_path / "export")
    assert result.left_out.keys() == {"model.pt2", "model.onnx"}
    assert re.fullmatch(r"torch.export fails at networks\.py:\d+: [^\n]*", result.left_out["model.pt2"])
    assert [name for name in result.files if name.startswith("model.")] == ["model.safetensors"]
    assert len(capfd.readouterr().err.splitlines()) < 5
    report = cli("report", evaluation=evaluation, export=tmp_path / "export", out=tmp_path / "report")
    assert [warning.split()[0] for warning in report.warnings[-2:]] == ["model.pt2", "model.onnx"]


def test_model_card_script_uses_pt2_when_onnx_is_unavailable(cli, tmp_path, monkeypatch, capsys):
    result = cli(
        "export",
        model="tests.fixtures.external_networks:build_adaptive_pool_model",
        image_shape="3,8,8",
        out=tmp_path / "export",
    )
    assert list(result.left_out) == ["model.onnx"]
    Image.new("RGB", (20, 9), "white").save(tmp_path / "white.png")
    _, logits = run_model_card_script(tmp_path / "export", tmp_path / "white.png", monkeypatch, capsys)
    torch.testing.assert_close(logits, external_networks.build_adaptive_pool_model()(torch.ones(1, 3, 8, 8))[0])


def save_images_in_every_format(directory, rng):
    def generate_noise(*shape, upper_bound=256, dtype=np.uint8):
        return Image.fromarray(rng.integers(0, upper_bound, shape, dtype))

    directory.mkdir(parents=True)
    rotation_exif = Image.Exif()
    rotation_exif[ExifTags.Base.Orientation] = 6
    generate_noise(90, 140, 3).save(directory / "large.jpg")
    generate_noise(20, 31, 3).save(directory / "rotated.jpg", exif=rotation_exif)
    generate_noise(17, 9, 4).save(directory / "transparent.png")
    generate_noise(5, 7).save(directory / "small.bmp")
    generate_noise(12, 30, 3).quantize(16).save(directory / "palette.gif")
    generate_noise(14, 11, upper_bound=4096, dtype=np.uint16).save(directory / "16-bit.png")
    Image.fromarray(rng.normal(5, 40, (13, 21)).astype(np.float32)).save(directory / "floats.tiff")


@pytest.mark.parametrize("fit", ["crop", "pad", "stretch"])
def test_model_card_script_matches_evaluate_for_every_image_format(cli, tmp_path, monkeypatch, capsys, fit):
    rng = np.random.default_rng(0)
    network = "tests.fixtures.external_networks:build_linear_model"
    for directory in ("train/a", "train/b", "test/a", "test/b"):
        save_images_in_every_format(tmp_path / "source" / directory, rng)
    cli("prepare", dataset="folder", source=tmp_path / "source", image_size=8, fit=fit, out=tmp_path / "data")
    evaluation_result = cli("evaluate", data=tmp_path / "data", run=network, out=tmp_path / "evaluation")
    assert (
        cli("export", model=tmp_path / "evaluation", network=network, out=tmp_path / "export").preprocessing.fit == fit
    )
    data = PreparedDataset(parse_storage_path(tmp_path / "data"))
    expected_logits = external_networks.build_linear_model()(torch.from_numpy(data.load_splits("test")[0]) / 255)
    confusion = [[0, 0], [0, 0]]
    for image_file in tmp_path.glob("source/test/*/*"):
        prediction, logits = run_model_card_script(tmp_path / "export", image_file, monkeypatch, capsys)
        assert (expected_logits - logits).abs().amax(1).min() < 1e-5
        confusion["ab".index(image_file.parent.name)]["ab".index(prediction)] += 1
    assert (confusion, evaluation_result.count) == (evaluation_result.confusion, 14)


@pytest.mark.parametrize("network", ["SqueezingNetwork", "SingleProbabilityNetwork", "EpsilonDivisionNetwork"])
def test_nonstandard_network_exports_one_logit_per_class(cli, tmp_path, network):
    result = cli("export", model=f"tests.fixtures.external_networks:{network}", image_shape="3,8,8", out=tmp_path)
    assert (result.left_out, len(result.classes)) == ({}, 2)
    for batch_size in (1, 3):
        assert formats.load_onnx((tmp_path / "model.onnx").read_bytes())(torch.rand(batch_size, 3, 8, 8)).shape == (
            batch_size,
            2,
        )


@pytest.mark.parametrize("setting", [{"image_shape": "3,8,8"}, {"classes": 4}])
def test_conflicting_shape_setting_is_rejected(cli, sample_run, tmp_path, setting):
    with pytest.raises(InputError, match=f"{next(iter(setting))}.* cannot be applied"):
        cli("export", model=sample_run, out=tmp_path, **setting)


def test_exported_files_contain_no_local_paths(sample_export):
    with zipfile.ZipFile(sample_export / "model.pt2") as program:
        contents = [*map(program.read, program.namelist()), *(file.read_bytes() for file in sample_export.iterdir())]
    assert not any(str(REPOSITORY_ROOT).encode() in content or b"site-packages" in content for content in contents)


def test_model_card_reports_accuracy_and_synthetic_data(sample_export):
    card = (sample_export / "model-card.md").read_text()
    assert "synthetic data" in card
    assert "%, without test-time augmentation" in card


def test_selected_tensors_are_written_in_matlab_format(cli, sample_run, tmp_path):
    result = cli("export", model=sample_run, tensors="*.bn*.weight", tensors_format="mat", out=tmp_path)
    matlab_arrays, weights = scipy.io.loadmat(tmp_path / "tensors.mat"), load_file(tmp_path / "model.safetensors")
    assert len(result.tensors) == 7
    assert all(np.array_equal(matlab_arrays[name.replace(".", "_")].ravel(), weights[name]) for name in result.tensors)


def test_tensor_names_are_preserved_in_npz_and_unique_in_mat():
    arrays = auxiliary_files.select_tensor_arrays(
        {"0.a": torch.ones(1), "x.y": torch.ones(2), "x_y": torch.ones(3), "z" * 99: torch.ones(4)}, ["*"]
    )
    assert list(np.load(io.BytesIO(auxiliary_files.encode_tensor_arrays(arrays, "npz")))) == list(arrays)
    matlab_arrays = scipy.io.loadmat(io.BytesIO(auxiliary_files.encode_tensor_arrays(arrays, "mat")))
    assert [array.size for name, array in matlab_arrays.items() if name[0].isalpha()] == [1, 2, 3, 4]


@pytest.mark.parametrize(
    ("patterns", "expected_names"),
    [
        (["bias"], ["network.head.bias"]),
        (["head.*"], ["network.head.weight", "network.head.bias"]),
        (["*.weight", "!head.*"], ["network.stem.weight"]),
        (["!weight"], ["network.head.bias"]),
    ],
)
def test_tensor_patterns_use_recipe_pattern_syntax(patterns, expected_names):
    weights = dict.fromkeys(["network.stem.weight", "network.head.weight", "network.head.bias"], torch.ones(1))
    assert list(auxiliary_files.select_tensor_arrays(weights, patterns)) == expected_names


def test_unmatched_tensor_pattern_is_rejected(cli, sample_run, tmp_path):
    with pytest.raises(InputError, match="matches no tensor; names look like"):
        cli("export", model=sample_run, tensors="gamma", out=tmp_path)


def test_file_with_mismatched_logits_is_omitted(cli, tmp_path, monkeypatch):
    original_load_onnx = formats.load_onnx
    monkeypatch.setattr(formats, "load_onnx", lambda content: lambda pixels: original_load_onnx(content)(pixels) + 0.1)
    result = cli(
        "export", model="tests.fixtures.external_networks:build_linear_model", image_shape="3,8,8", out=tmp_path
    )
    assert result.left_out == {"model.onnx": "the file's logits differ from the model's by up to 0.1"}
    assert not (tmp_path / "model.onnx").exists()
