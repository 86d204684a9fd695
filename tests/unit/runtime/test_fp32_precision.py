"""A custom network's module may set PyTorch's precision flags, through either API, when it is imported."""

import json
import os
import subprocess
import sys

import pytest

from tests.fixtures.commands import run_command_in_subprocess

ASSIGNMENTS = [
    "torch.backends.cuda.matmul.fp32_precision = 'tf32'",
    "torch.backends.cudnn.conv.fp32_precision = 'ieee'",
    "torch.backends.fp32_precision = 'tf32'",
    "torch.backends.mkldnn.fp32_precision = 'bf16'",
    "torch.backends.cuda.matmul.allow_tf32 = True",
    "torch.backends.cudnn.allow_tf32 = False",
    "torch.set_float32_matmul_precision('medium')",
]

CONTEXT_SCRIPT = """
import torch
from trainyard.runtime.device import exact_fp32

def get_precisions():
    cuda, cudnn, mkldnn = torch.backends.cuda, torch.backends.cudnn, torch.backends.mkldnn
    return [entry.fp32_precision for entry in (cuda.matmul, cudnn.conv, cudnn.rnn, mkldnn.matmul, mkldnn.conv)]

matrix = torch.randn(256, 256, generator=torch.Generator().manual_seed(0))
expected = matrix @ matrix
for assignment in {assignments}:
    exec(assignment)
    before = get_precisions()
    with exact_fp32():
        assert get_precisions() == ["ieee"] * 5, assignment
        assert not torch.backends.cudnn.allow_tf32 and not torch.backends.cuda.matmul.allow_tf32, assignment
        assert torch.equal(matrix @ matrix, expected), assignment
    assert get_precisions() == before, assignment
"""

NETWORK_SOURCE = f"""
import torch
from torch import nn

def create_network(num_classes=10):
    {"; ".join(ASSIGNMENTS[:4])}
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 32, 4, 4), nn.ReLU(), nn.Flatten(), nn.Linear(2048, num_classes))
"""


@pytest.mark.parametrize(
    "assignments", [ASSIGNMENTS, ASSIGNMENTS[::-1]], ids=["fp32_precision_first", "legacy_flags_first"]
)
def test_exact_fp32_overrides_and_restores_any_setting(assignments):
    # The script runs in a new process, because the flags are global and cannot all be reset.
    command = [sys.executable, "-c", CONTEXT_SCRIPT.format(assignments=assignments)]
    process = subprocess.run(command, capture_output=True, text=True, check=False)
    assert process.returncode == 0, process.stderr


def test_steps_accept_a_network_that_sets_fp32_precision(sample_data, tmp_path, monkeypatch):
    (tmp_path / "custom_network.py").write_text(NETWORK_SOURCE)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)

    def run_step(step, **flags):
        process = run_command_in_subprocess(
            step, "--json", model="custom_network:create_network", out=tmp_path / step, **flags
        )
        assert process.returncode == 0, process.stderr
        return json.loads(process.stdout)

    attack = run_step("attack", data=sample_data, attack="fgsm")
    assert attack["clean_correct"] / attack["count"] == run_step("evaluate", data=sample_data)["accuracy"]
    differences = run_step("export")["largest_difference"]
    assert differences.keys() == {"model.safetensors", "model.pt2", "model.onnx"}
    assert max(differences.values()) < 1e-5
