"""The `profile` command."""

import json

import pytest
import torch
from safetensors.torch import load_file
from torch.nn import functional

from trainyard.errors import InputError


def test_layer_costs_match_closed_form_values(cli, capsys):
    result = cli(
        "profile", recipe="cnn-smallnorb", set="precision=fp32", image_shape="1,48,48", classes=5, parts="layers"
    )
    costs = {
        layer.name: (layer.parameters, layer.multiply_accumulates, layer.activation_bytes) for layer in result.layers
    }
    assert costs["network.conv2"] == (25 * 32 * 64 + 64, 25 * 32 * 64 * 16 * 16, 4 * 64 * 16 * 16)
    assert costs["network.flatten"] == (0, 0, 0)
    assert sum(layer.parameters for layer in result.layers) == result.parameters == 4_252_549
    assert "4,252,549" in capsys.readouterr().out


def test_layer_costs_include_attention(cli):
    result = cli("profile", recipe="sample", set="model=timm/test_vit", parts="layers")
    attention = next(layer for layer in result.layers if layer.name == "network.blocks.0.attn")
    assert attention.multiply_accumulates == 2 * 5 * 5 * 64  # five tokens: four patches and the class token


def test_profile_reports_consistent_dump_trace_and_throughput(cli, sample_data, tmp_path):
    result = cli(
        "profile",
        recipe="mlp",
        set=["precision=fp32", "batch_size=8"],
        data=sample_data,
        parts="input,network,trace,dump",
        repeats=1,
        out=tmp_path,
    )

    dump = load_file(tmp_path / "dump.safetensors")
    features, logits = dump["activations/network.activation1"], dump["scores"]
    torch.testing.assert_close(
        functional.linear(features, dump["weights/network.head.weight"], dump["weights/network.head.bias"]), logits
    )
    torch.testing.assert_close(dump["gradients/scores"].mean(0), dump["gradients/network.head.bias"])
    assert dump["activations/network.dense1"].min() < 0  # captured before the in-place ReLU
    label_fractions = logits.softmax(1).mean(0) - dump["gradients/network.head.bias"]
    torch.testing.assert_close(8 * label_fractions, (8 * label_fractions).round())

    trace_events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert sum(event.get("name") == "step" for event in trace_events) >= 3
    assert min(result.input_images_per_second, result.network_images_per_second) > 0
    assert result.peak_step_bytes > 4 * result.parameters


def test_dump_requires_output_location(cli):
    with pytest.raises(InputError, match="--out"):
        cli("profile", recipe="sample", parts="dump")
