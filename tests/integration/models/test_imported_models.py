"""Loading of torch.export programs and ONNX files as models."""

import json
import zipfile

import numpy as np
import onnx
import pytest
import timm
import torch
from onnx import helper, numpy_helper

from tests.fixtures import external_networks
from trainyard.errors import InputError
from trainyard.models.loading.loader import load_model
from trainyard.schemas.settings.model_steps import ModelSettings

PIXELS = torch.rand(5, 3, 8, 8, generator=torch.Generator().manual_seed(0))
REFERENCE_MODEL = external_networks.with_fixed_seed(external_networks.build_cnn)()


def assert_same_function(module, original, pixels=PIXELS):
    for batch in (pixels, pixels[:1]):
        with torch.no_grad():
            torch.testing.assert_close(module(batch), original(batch), atol=1e-5, rtol=1e-4)
    batch = pixels.clone().requires_grad_()
    actual_gradient, expected_gradient = (
        torch.autograd.grad(model(batch)[:, 0].sum(), batch)[0] for model in (module, original)
    )
    torch.testing.assert_close(actual_gradient, expected_gradient, atol=1e-5, rtol=1e-3)


def save_onnx_graph(file, nodes, shape, **initializers):
    tensors = [numpy_helper.from_array(np.float32(value), name) for name, value in initializers.items()]
    graph_input = helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, shape)
    graph = helper.make_graph(nodes, "net", [graph_input], [helper.make_empty_tensor_value_info("y")], tensors)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8), file)
    return file


@pytest.mark.parametrize("batch_size", [None, 1, 3])
def test_program_accepts_any_batch_size_regardless_of_traced_size(load_reference, tmp_path, batch_size):
    torch.export.save(external_networks.build_program(batch_size), tmp_path / "model.pt2")
    assert_same_function(load_reference(tmp_path / "model.pt2").module, REFERENCE_MODEL)
    assert_same_function(
        load_reference(
            "tests.fixtures.external_networks:build_program", network_options=f"batch_size={batch_size or 0}"
        ).module,
        REFERENCE_MODEL,
    )


def test_program_nested_in_module_is_supported(load_reference):
    assert_same_function(
        load_reference("tests.fixtures.external_networks:build_nested_program").module, REFERENCE_MODEL
    )


def test_transformer_matches_original_as_pt2_and_onnx(tmp_path):
    network = timm.create_model("test_vit", num_classes=2, img_size=32, depth=1).eval()
    pixels = torch.rand(3, 3, 32, 32)
    program = torch.export.export(network, (pixels,), dynamic_shapes=[{0: torch.export.Dim("batch")}])
    torch.export.save(program, tmp_path / "model.pt2")
    torch.onnx.export(program, f=tmp_path / "model.onnx", verbose=False)
    assert (tmp_path / "model.onnx.data").exists()
    for name in ("model.pt2", "model.onnx"):
        model = load_model(str(tmp_path / name), ModelSettings(), (3, 8, 8), ["a", "b"])
        assert model.spec.image_shape == (3, 32, 32)
        assert_same_function(model.module, network, pixels)


def test_program_with_cond_and_no_grad_blocks_runs(load_reference, tmp_path):
    class BranchingLinear(torch.nn.Linear):
        def forward(self, pixels):
            with torch.no_grad():
                shift = self.bias.abs().sum()
            logits = super().forward(pixels.flatten(1) + shift).masked_fill(self.bias > 9, -torch.inf)
            return torch.cond(self.bias.sum() > 9, torch.sin, torch.cos, (logits,))

    network = BranchingLinear(192, 2)
    torch.export.save(torch.export.export(network, (PIXELS,)), tmp_path / "model.pt2")
    expected = torch.nn.Linear.forward(network, PIXELS.flatten(1) + network.bias.abs().sum()).cos()
    torch.testing.assert_close(load_reference(tmp_path / "model.pt2").module(PIXELS), expected)


def test_program_exported_in_training_mode_is_rejected(load_reference, tmp_path):
    torch.export.save(torch.export.export(external_networks.build_cnn(), (PIXELS,)), tmp_path / "model.pt2")
    with pytest.raises(InputError, match=r"call model\.eval"):
        load_reference(tmp_path / "model.pt2")


@pytest.mark.parametrize("target", ["torch.save", "torch.ops.aten.from_file.default", "_operator.call"])
def test_program_with_disallowed_operator_is_rejected(load_reference, tmp_path, target):
    torch.export.save(external_networks.build_program(1), tmp_path / "valid.pt2")
    with zipfile.ZipFile(tmp_path / "valid.pt2") as valid, zipfile.ZipFile(tmp_path / "modified.pt2", "w") as modified:
        for name in valid.namelist():
            modified.writestr(
                name, valid.read(name).replace(b'"torch.ops.aten.relu.default"', json.dumps(target).encode())
            )
    with pytest.raises(InputError, match=target):
        load_reference(tmp_path / "modified.pt2")


@pytest.mark.parametrize("name", ["model.onnx", "model.pt2"])
def test_exported_file_matches_checkpoint_in_evaluation_and_attack(
    cli, sample_data, sample_export, sample_evaluation, tmp_path, name
):
    def evaluate_and_attack(model, output_directory):
        evaluation = cli("evaluate", data=sample_data, run=model, limit=40, out=output_directory / "evaluation")
        attack_settings = {"attack": "fgsm", "epsilon": "4/255", "limit": 20}
        attack_result = cli(
            "attack",
            data=sample_data,
            model=output_directory / "evaluation",
            out=output_directory / "attack",
            **attack_settings,
        )
        return evaluation.confusion, attack_result.results[0].robust_correct

    assert evaluate_and_attack(sample_export / name, tmp_path / "file") == evaluate_and_attack(
        sample_evaluation, tmp_path / "checkpoint"
    )
    with pytest.raises(InputError, match="mean cannot be applied"):
        cli("evaluate", data=sample_data, run=sample_export / name, mean=0.3, out=tmp_path / "rejected")


def test_onnx_model_with_nhwc_input_and_sigmoid_output_is_evaluated(cli, brightness_data, tmp_path):
    nodes = [
        helper.make_node("ReduceMean", ["x"], ["mean"], axes=[1, 2], keepdims=0),
        helper.make_node("MatMul", ["mean", "weight"], ["logit"]),
        helper.make_node("Sigmoid", ["logit"], ["y"]),
    ]
    file = save_onnx_graph(tmp_path / "keras.onnx", nodes, [1, 8, 8, 3], weight=np.ones((3, 1)))
    assert cli("evaluate", data=brightness_data, run=file, mean=0.5, out=tmp_path / "centered").accuracy == 1
    assert cli("evaluate", data=brightness_data, run=file, out=tmp_path / "raw").accuracy == 0.5


def test_imported_onnx_model_is_exported_with_normalization_and_classes(cli, load_reference, brightness_data, tmp_path):
    nodes = [helper.make_node("Flatten", ["x"], ["flat"]), helper.make_node("MatMul", ["flat", "weight"], ["y"])]
    file = save_onnx_graph(tmp_path / "model.onnx", nodes, ["n", 3, 8, 8], weight=np.ones((192, 1)) * [-1, 1])
    cli("evaluate", data=brightness_data, run=file, mean=0.5, out=tmp_path / "evaluation")
    assert list(cli("export", model=tmp_path / "evaluation", out=tmp_path / "export").left_out) == ["model.pt2"]
    assert (
        cli(
            "evaluate", data=brightness_data, run=tmp_path / "export/model.onnx", out=tmp_path / "reevaluation"
        ).accuracy
        == 1
    )


def test_onnx_model_with_unsupported_operator_is_attacked_without_gradients(cli, brightness_data, tmp_path):
    nodes = [
        helper.make_node("Flatten", ["x"], ["flat"]),
        helper.make_node("Atan", ["flat"], ["atan"]),
        helper.make_node("MatMul", ["atan", "weight"], ["y"]),
    ]
    file = save_onnx_graph(tmp_path / "model.onnx", nodes, ["n", 3, 8, 8], weight=np.ones((192, 1)) * [-1, 1])
    result = cli("attack", data=brightness_data, model=file, mean=0.5, epsilon=0.4, limit=4, out=tmp_path / "attack")
    assert (result.clean_correct, result.results[0].robust_correct) == (4, 0)


def test_stochastic_onnx_model_is_flagged_and_evaluated_reproducibly(cli, brightness_data, tmp_path):
    nodes = [
        helper.make_node("Flatten", ["x"], ["flat"]),
        helper.make_node("MatMul", ["flat", "weight"], ["logits"]),
        helper.make_node("RandomUniformLike", ["logits"], ["y"]),
    ]
    file = save_onnx_graph(tmp_path / "model.onnx", nodes, ["n", 3, 8, 8], weight=np.ones((192, 2)))
    first, second = (cli("evaluate", data=brightness_data, run=file, out=tmp_path / "evaluation") for _ in range(2))
    assert first.model.random
    assert first.checkpoints == second.checkpoints


@pytest.mark.parametrize("name", ["model.onnx", "model.pt2"])
def test_truncated_file_is_rejected(load_reference, sample_export, tmp_path, name):
    content = (sample_export / name).read_bytes()
    (tmp_path / name).write_bytes(content[: len(content) // 2])
    with pytest.raises(InputError, match="corrupt"):
        load_reference(tmp_path / name)
