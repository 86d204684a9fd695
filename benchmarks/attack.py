"""Runs a trainyard attack and its reference implementation on the same model and CIFAR test images. Prints JSON.

    python -m benchmarks.attack package.module:function --source cifar-10-batches-bin --limit 500

The reference is pyautoattack, or torchattacks for `--attack pgd`. Its startup time is never counted. If `--data` names
a prepared dataset, `trainyard attack` is also timed in a new process, in both precisions, with and without the
robustness curve.

AutoAttack's cost is proportional to the number of robust images. `--reference-limit` runs it on fewer images, and
scales its cost by the ratio of the robust counts.
"""

import json
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from importlib import import_module
from itertools import product
from pkgutil import resolve_name
from typing import Literal

import cyclopts
import numpy as np
import torch
from torch import Tensor, nn

from trainyard.evaluation.attacks.api import attack_model
from trainyard.evaluation.attacks.threat_model import Norm, ThreatModel
from trainyard.runtime.device import initialize_device
from trainyard.schemas.settings.prepare import PrepareSettings
from trainyard.schemas.settings.registry import DATASETS

AttackName = Literal["auto", "apgd", "apgd-targeted", "square", "pgd"]
# The mask of robust images, and the number of forward and backward passes.
AttackOutcome = tuple[Tensor, int]

AUTOATTACK_NAMES = {"apgd": "apgd-ce", "apgd-targeted": "apgd-t", "square": "square"}
REFERENCE_BATCH_SIZE = 250  # pyautoattack's default


def main(
    model: str,
    *,
    source: str,
    dataset: Literal["cifar10", "cifar100"] = "cifar10",
    attack: AttackName = "auto",
    norm: Norm = "linf",
    epsilon: str = "8/255",
    limit: int = 1000,
    reference_limit: int | None = None,
    data: str = "",
) -> None:
    device = initialize_device()
    network = resolve_name(model)().to(device).eval().requires_grad_(False)
    images, labels = (tensor.to(device) for tensor in load_images(source, dataset, limit))
    threat_model = ThreatModel(norm, float(Fraction(epsilon)))

    import_module("torchattacks" if attack == "pgd" else "pyautoattack")  # exclude the import from the timing
    trainyard_metrics = measure_attack(
        lambda: run_trainyard_attack(network, images, labels, attack, threat_model), reference_limit
    )
    reference_metrics = measure_attack(
        lambda: run_reference_attack(network, images[:reference_limit], labels[:reference_limit], attack, threat_model)
    )
    if reference_limit:
        reference_metrics["scaled_by"] = trainyard_metrics["robust"] / reference_metrics["robust"]
        reference_metrics |= {
            key: round(reference_metrics[key] * reference_metrics["scaled_by"], 1)
            for key in ("passes", "seconds", "cpu_seconds")
        }
    cost_ratios = {
        key: round(reference_metrics[key] / trainyard_metrics[key], 1) for key in ("passes", "seconds", "cpu_seconds")
    }
    hardware = torch.cuda.get_device_name() if images.is_cuda else f"CPU, {torch.get_num_threads()} threads"
    configuration = {
        "model": model,
        "attack": attack,
        "norm": norm,
        "epsilon": epsilon,
        "images": len(images),
        "hardware": hardware,
    }
    print(
        json.dumps(
            configuration | {"trainyard": trainyard_metrics, "reference": reference_metrics, "cost_ratios": cost_ratios}
        ),
        flush=True,
    )
    for precision, curve_flags in product(["fp32", "auto"] if data else [], [[], ["--curve-images=0"]]):
        flags = [f"--precision={precision}", *curve_flags]
        command_metrics = measure_command(
            f"--data={data}",
            f"--model={model}",
            f"--attack={attack}",
            f"--norm={norm}",
            f"--epsilon={epsilon}",
            f"--limit={limit}",
            *flags,
        )
        cost_ratios = {
            key: round(reference_metrics[key] / command_metrics[key], 1) for key in ("passes", "cpu_seconds")
        }
        print(json.dumps({"command": flags, "trainyard": command_metrics, "cost_ratios": cost_ratios}), flush=True)


def load_images(source: str, dataset: str, limit: int) -> tuple[Tensor, Tensor]:
    test_split = resolve_name(DATASETS[dataset])(PrepareSettings(source=(source,))).test
    indices = np.arange(len(test_split))[:limit]
    return torch.tensor(test_split.read(indices)) / 255, torch.tensor(test_split.labels[indices])


def measure_command(*flags: str) -> dict[str, float]:
    """Run `trainyard attack` in a new process, and return its robust count, pass count and CPU time."""
    start_cpu_time = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    with tempfile.TemporaryDirectory() as output_directory:
        command = [sys.executable, "-m", "trainyard", "attack", *flags, f"--out={output_directory}", "--json"]
        result = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    return {
        "robust": result["results"][0]["robust_correct"],
        "passes": result["forward_passes"] + result["backward_passes"],
        "cpu_seconds": round(sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - start_cpu_time, 3),
    }


def measure_attack(run_attack: Callable[[], AttackOutcome], subset_size: int | None = None) -> dict[str, float]:
    """Time `run_attack`. If `subset_size` is set, also report the robust count among that many leading images."""
    start_time, start_cpu_time = time.perf_counter(), time.process_time()
    robust, pass_count = run_attack()
    return {
        "robust": int(robust.sum()),  # synchronizes with the GPU before the clocks are read
        **({f"robust_of_the_first_{subset_size}": int(robust[:subset_size].sum())} if subset_size else {}),
        "passes": pass_count,
        "seconds": round(time.perf_counter() - start_time, 3),
        "cpu_seconds": round(time.process_time() - start_cpu_time, 3),
    }


def run_trainyard_attack(
    model: nn.Module, images: Tensor, labels: Tensor, attack: AttackName, threat_model: ThreatModel
) -> AttackOutcome:
    output = attack_model(model, images, labels, attack=attack, norm=threat_model.norm, epsilons=[threat_model.epsilon])
    return output.robust[0], output.forward_passes + output.backward_passes


def run_reference_attack(
    model: nn.Module, images: Tensor, labels: Tensor, attack: AttackName, threat_model: ThreatModel
) -> AttackOutcome:
    with count_passes(model) as batch_sizes:
        if attack == "pgd":
            predictions = run_torchattacks_pgd(model, images, labels, threat_model)
        else:
            predictions = run_autoattack(model, images, labels, attack, threat_model)
    return predictions == labels, sum(batch_sizes)


@contextmanager
def count_passes(model: nn.Module) -> Iterator[list[int]]:
    """Yield a list that records the batch size of each forward and backward pass through `model`."""
    batch_sizes: list[int] = []

    def record_batch_size(_: nn.Module, __: object, logits: Tensor) -> None:
        batch_sizes.append(len(logits))
        if logits.requires_grad:
            logits.register_hook(lambda gradient: batch_sizes.append(len(gradient)))

    with model.register_forward_hook(record_batch_size):
        yield batch_sizes


def run_autoattack(
    model: nn.Module, images: Tensor, labels: Tensor, attack: AttackName, threat_model: ThreatModel
) -> Tensor:
    from pyautoattack import AutoAttack

    reference_attack = AutoAttack(
        model, norm=threat_model.norm.capitalize(), eps=threat_model.epsilon, seed=0, device=images.device
    )
    if attack != "auto":
        reference_attack.attacks_to_run = [AUTOATTACK_NAMES[attack]]
    return reference_attack.run_standard_evaluation(images, labels, batch_size=REFERENCE_BATCH_SIZE)[1]


def run_torchattacks_pgd(model: nn.Module, images: Tensor, labels: Tensor, threat_model: ThreatModel) -> Tensor:
    import torchattacks

    attack_class = torchattacks.PGD if threat_model.norm == "linf" else torchattacks.PGDL2
    reference_attack = attack_class(model, eps=threat_model.epsilon, alpha=threat_model.epsilon / 4, steps=20)
    batches = zip(images.split(REFERENCE_BATCH_SIZE), labels.split(REFERENCE_BATCH_SIZE), strict=True)
    return torch.cat([model(reference_attack(*batch)).argmax(1) for batch in batches])


if __name__ == "__main__":
    cyclopts.run(main)
