"""Tests training accuracy and attack strength on a real GPU."""

import json
import runpy
from fractions import Fraction

import pytest
import torch

from trainyard.data.prepared_dataset import PreparedDataset
from trainyard.evaluation.attacks.api import attack_model
from trainyard.runtime.device import initialize_device
from trainyard.storage import parse_storage_path


@pytest.mark.parametrize(
    "overrides", [[f"precision={name}"] for name in ("fp16", "bf16", "fp32")] + [["compile=always"]], ids=str
)
def test_network_converges_and_gpu_evaluation_matches_cpu(cli, sample_data, tmp_path, overrides):
    if "precision=bf16" in overrides and not torch.cuda.is_bf16_supported(including_emulation=False):
        pytest.skip("this GPU does not support bf16")
    training = cli("train", data=sample_data, recipe="sample", set=overrides, device="cuda", out=tmp_path / "run")
    flags = {"data": sample_data, "run": tmp_path / "run", "checkpoints": "latest"}
    gpu_evaluation = cli("evaluate", **flags, device="cuda", out=tmp_path / "gpu")
    cpu_evaluation = cli("evaluate", **flags, device="cpu", precision="fp32", out=tmp_path / "cpu")
    assert training.dropped_steps <= 10
    assert gpu_evaluation.accuracy > 0.9
    assert gpu_evaluation.confusion == cpu_evaluation.confusion


def test_gpu_adversarial_examples_are_misclassified_on_cpu(cli, sample_data, sample_evaluation, tmp_path):
    flags = {"data": sample_data, "model": sample_evaluation}
    gpu_attack = cli("attack", **flags, attack="pgd", limit=50, device="cuda", out=tmp_path / "attack")
    cpu_replay = cli("attack", **flags, replay=tmp_path / "attack", device="cpu", out=tmp_path / "replay")
    assert cpu_replay.results[0].robust_correct == gpu_attack.results[0].robust_correct < gpu_attack.clean_correct


@pytest.mark.parametrize("name", ["resnet", "resnet_l2"])
def test_auto_is_as_strong_as_autoattack(real_data_directory, cifar_data, name):
    device = initialize_device("cuda")
    model = runpy.run_path(str(real_data_directory / "attack-cases/attack_cases.py"))[name]().to(device)
    autoattack_result = json.loads((real_data_directory / "attack-cases/autoattack.json").read_text())[name]
    images, labels = (
        torch.tensor(array, device=device)
        for array in PreparedDataset(parse_storage_path(cifar_data)).load_splits("test", limit=1000)
    )
    threat_options = {
        "norm": autoattack_result["norm"].lower(),
        "epsilons": [float(Fraction(autoattack_result["epsilon"]))],
    }
    output = attack_model(model, images / 255, labels, attack="auto", **threat_options)
    assert (output.clean_correct.sum(), output.masking) == (autoattack_result["clean"], "none")
    assert output.robust.sum() <= autoattack_result["robust"] + 2


def test_speedrun_reaches_target_accuracy(cli, cifar_data, tmp_path):
    training = cli("train", data=cifar_data, recipe="speedrun", device="cuda", out=tmp_path / "run")
    evaluation = cli(
        "evaluate", data=cifar_data, run=tmp_path / "run", checkpoints="latest", out=tmp_path / "evaluation"
    )
    print(f"speedrun: {evaluation.accuracy:.2%}, {evaluation.tta_accuracy:.2%} with TTA, in {training.seconds:.1f} s")
    assert evaluation.accuracy > 0.925
    assert evaluation.tta_accuracy > 0.935
