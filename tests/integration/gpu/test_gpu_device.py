"""Tests device initialization errors and TF32 control."""

import pytest
import torch

from tests.fixtures.toy_models import LambdaLayer, make_linear_model, make_random_images
from trainyard.errors import InputError
from trainyard.evaluation.attacks.iterative_attack import log_odds_loss
from trainyard.evaluation.attacks.target_model import TargetModel
from trainyard.evaluation.evaluator import Evaluator
from trainyard.runtime import device as device_module
from trainyard.runtime.device import exact_fp32, initialize_device


@pytest.fixture
def unusable_gpu(tmp_path, monkeypatch):
    (tmp_path / "nvidia3").touch()
    (tmp_path / "version").write_text("NVRM version: NVIDIA UNIX x86_64 Kernel Module  535.104.05  Sat Aug 19 2023\n")
    monkeypatch.setattr(device_module, "DEVICE_DIRECTORY", tmp_path)
    monkeypatch.setattr(device_module, "DRIVER_VERSION_FILE", tmp_path / "version")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


@pytest.mark.parametrize("name", ["auto", "cuda"])
@pytest.mark.parametrize(("cuda", "expected_advice"), [("13.0", "driver 580 or later"), (None, "install a CUDA build")])
def test_incompatible_driver_error_names_version_and_fix(unusable_gpu, monkeypatch, name, cuda, expected_advice):
    monkeypatch.setattr(torch.version, "cuda", cuda)
    with pytest.raises(InputError, match=rf"driver 535\.104\.05.*{expected_advice}"):
        initialize_device(name)


def test_cpu_can_be_selected_despite_unusable_gpu(unusable_gpu, monkeypatch):
    assert initialize_device("cpu").type == "cpu"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert initialize_device().type == "cpu"


def test_unsupported_gpu_architecture_error_names_gpu(gpu, monkeypatch):
    def raise_missing_kernel(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device\nmore")

    with monkeypatch.context() as patch, pytest.raises(InputError, match=r"Simulated GPU \(sm_90.*for sm_100"):
        patch.setattr(torch, "ones", raise_missing_kernel)
        patch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_100"])
        initialize_device()


def test_exact_fp32_temporarily_disables_tf32(gpu):
    def get_tf32_flags():
        return [torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32]

    initialize_device()
    with exact_fp32():
        assert get_tf32_flags() == [False, False]
    assert get_tf32_flags() == [True, True]


def test_attack_verification_and_evaluation_disable_tf32(gpu):
    observations = set()

    def record_tf32_flag(logits):
        observations.add((phase, torch.backends.cudnn.allow_tf32))
        return logits

    device, phase = initialize_device(), "setup"
    model = make_linear_model().append(LambdaLayer(record_tf32_flag)).to(device)
    images = make_random_images(4).to(device)
    labels = torch.zeros(4, dtype=torch.int64, device=device)
    with torch.no_grad():
        target_model = TargetModel(model, images)
        observations.clear()
        phase = "verification"
        target_model.compute_reference_logits(images)
        phase = "attack"
        target_model.evaluate_surrogate(images, labels, labels, "fp32", log_odds_loss, compute_gradient=True)
    phase = "evaluation"
    Evaluator(model, device, torch.float32)(images, labels)
    assert observations == {("verification", False), ("attack", True), ("evaluation", False)}
