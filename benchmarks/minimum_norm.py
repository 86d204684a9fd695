"""Compares trainyard's minimum-norm perturbations with those of FMN and PDPGD from adv-lib. Prints JSON.

    python -m benchmarks.minimum_norm package.module:function --source cifar-10-batches-bin --norm l2

The first `--count` correctly classified images are attacked. Each reference runs 500 steps, which is PDPGD's default.
"""

import json
import math
import sys
from collections.abc import Callable
from pkgutil import resolve_name
from types import ModuleType
from typing import Literal

import cyclopts
import torch
from torch import Tensor, nn

from benchmarks.attack import count_passes, load_images
from trainyard.evaluation.attacks.api import attack_model
from trainyard.evaluation.attacks.threat_model import Norm, ThreatModel
from trainyard.runtime.device import initialize_device

_STEP_COUNT = 500
_FMN_STEP_SIZES = {"linf": 10, "l2": 1}


def main(
    model: str,
    *,
    source: str,
    dataset: Literal["cifar10", "cifar100"] = "cifar10",
    norm: Norm = "linf",
    count: int = 64,
) -> None:
    device = initialize_device()
    network = resolve_name(model)().to(device).eval().requires_grad_(False)
    images, labels = (tensor.to(device) for tensor in load_images(source, dataset, 8 * count))
    correct_indices = (network(images).argmax(1) == labels).nonzero()[:count, 0]
    images, labels = images[correct_indices], labels[correct_indices]

    all_images_mask = torch.ones(len(images), dtype=torch.bool)
    output = attack_model(
        network, images, labels, attack="auto", norm=norm, epsilons=[0], minimum_norm_mask=all_images_mask
    )
    norms = {"trainyard": output.minimum_norms.float()}
    pass_counts = {"trainyard": output.forward_passes + output.backward_passes}
    for name, reference_attack in _load_reference_attacks(norm).items():
        with count_passes(network) as batch_sizes:
            examples = reference_attack(network, images, labels)
        misclassified = network(examples).argmax(1) != labels
        norms[name] = ThreatModel(norm, 0).compute_norm(examples - images).where(misclassified, torch.inf).cpu()
        pass_counts[name] = sum(batch_sizes)
    ratios = norms["trainyard"] / norms["fmn"].minimum(norms["pdpgd"])
    metrics = {
        "median": {name: round(float(values.quantile(0.5)), 6) for name, values in norms.items()},
        "passes_per_image": {name: round(total / len(images)) for name, total in pass_counts.items()},
        "ratio_to_best_reference_per_image": {
            "geometric_mean": round(float(ratios.log().mean().exp()), 4),
            "worst": round(float(ratios.max()), 3),
        },
    }
    print(json.dumps({"model": model, "norm": norm, "images": len(images)} | metrics))


def _load_reference_attacks(norm: Norm) -> dict[str, Callable[[nn.Module, Tensor, Tensor], Tensor]]:
    sys.modules.setdefault("visdom", ModuleType("visdom"))  # adv-lib imports visdom, which no longer builds
    from adv_lib.attacks import fmn, pdpgd

    order = math.inf if norm == "linf" else 2
    return {
        "fmn": lambda *arguments: fmn(*arguments, order, False, _STEP_COUNT, _FMN_STEP_SIZES[norm]),
        "pdpgd": lambda *arguments: pdpgd(*arguments, order, num_steps=_STEP_COUNT),
    }


if __name__ == "__main__":
    cyclopts.run(main)
