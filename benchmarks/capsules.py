"""Times a training step of trainyard's capsule network and of the yl-1993 implementation. Prints JSON.

    python benchmarks/capsules.py --reference Matrix-Capsules-EM-PyTorch/model/capsules.py

Both run in fp32 at the widths 64/8/16/16 on 32x32 grayscale images. On a CPU, the clock is process CPU time.
"""

import json
import runpy
import statistics
import time
from pathlib import Path

import cyclopts
import torch
from torch import nn

from trainyard.models.architectures import capsules
from trainyard.runtime.device import initialize_device
from trainyard.schemas.settings.model_steps import DeviceName
from trainyard.training.profiling import measure_peak_bytes


def main(
    *, reference: Path, batch_size: int = 64, iterations: int = 2, repeat_count: int = 3, device: DeviceName = "auto"
) -> None:
    torch_device = initialize_device(device)
    if torch_device.type == "cpu":
        torch.cuda.FloatTensor = torch.FloatTensor  # the reference hard-codes the CUDA tensor type
    networks = {
        "trainyard": capsules.CapsuleNetwork(capsules.CapsuleNetworkConfig(iterations=iterations), (1, 32, 32), 5),
        "yl-1993": runpy.run_path(str(reference))["capsules"](A=64, B=8, C=16, D=16, E=5, iters=iterations),
    }
    images = torch.rand(batch_size, 1, 32, 32, device=torch_device)
    print(
        json.dumps(
            {name: measure_step(network.to(torch_device), images, repeat_count) for name, network in networks.items()},
            indent=1,
        )
    )


def measure_step(network: nn.Module, images: torch.Tensor, repeat_count: int) -> dict[str, float]:
    clock = time.perf_counter if images.is_cuda else time.process_time

    def time_step() -> float:
        start_time = clock()
        network(images).square().sum().backward()
        torch.get_device_module(images.device).synchronize()
        return clock() - start_time

    peak_bytes = measure_peak_bytes(time_step, images.device)
    return {
        "ms": round(1000 * statistics.median(time_step() for _ in range(repeat_count)), 1),
        "MiB": round(peak_bytes / 2**20),
    }


if __name__ == "__main__":
    cyclopts.run(main)
