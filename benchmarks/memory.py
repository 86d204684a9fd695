"""Measures the time and peak memory of each activation memory mode. Prints JSON.

python benchmarks/memory.py activations --batch-size 256
"""

import json
import statistics
import time
from collections.abc import Callable

import cyclopts
import torch
from torch import Tensor, nn

from trainyard.models.architectures import model_zoo
from trainyard.runtime.device import autocast, initialize_device, resolve_compute_dtype
from trainyard.schemas.settings.model_steps import DeviceName
from trainyard.training.activation_memory import ActivationOffloader, enable_activation_checkpointing
from trainyard.training.profiling import measure_peak_bytes

app = cyclopts.App(help=__doc__)


@app.command(name="activations")
def measure_activation_modes(
    *,
    network: str = "torchvision/inception_v3",
    image_size: int = 299,
    batch_size: int = 256,
    repeat_count: int = 3,
    device: DeviceName = "auto",
) -> None:
    """Measure a forward and backward pass in each mode. The offloading modes run only on a GPU."""
    torch_device = initialize_device(device)
    pixels = torch.rand(batch_size, 3, image_size, image_size, device=torch_device).contiguous(
        memory_format=torch.channels_last
    )

    def wrap_with_save_on_cpu(model: nn.Module) -> Callable[[Tensor], Tensor]:
        def forward(pixels: Tensor) -> Tensor:
            with torch.autograd.graph.save_on_cpu(pin_memory=True):
                return model(pixels)

        return forward

    wrappers = {
        "keep": lambda model: model,
        "recompute": lambda model: enable_activation_checkpointing(model, pixels[:2]) or model,
    }
    if torch_device.type == "cuda":
        wrappers |= {
            "offload": lambda model: ActivationOffloader(model, torch_device),
            "save_on_cpu": wrap_with_save_on_cpu,
        }
    results = {}
    for name, wrap_model in wrappers.items():
        model = model_zoo.build_zoo_network(network, model_zoo.ModelZooConfig(), (3, image_size, image_size), 1000)
        results[name] = _measure_step(
            wrap_model(model.to(torch_device, memory_format=torch.channels_last)), pixels, repeat_count
        )
    print(json.dumps(results, indent=1))


def _measure_step(forward: Callable[[Tensor], Tensor], pixels: Tensor, repeat_count: int) -> dict[str, int]:
    device, clock = pixels.device, time.perf_counter if pixels.is_cuda else time.process_time

    def time_step() -> float:
        start_time = clock()
        with autocast(device, resolve_compute_dtype(device)):
            loss = forward(pixels).float().sum()
        loss.backward()
        torch.get_device_module(device).synchronize()
        return clock() - start_time

    time_step()
    seconds = statistics.median(time_step() for _ in range(repeat_count))
    return {"ms": round(1000 * seconds), "MiB": round(measure_peak_bytes(time_step, device) / 2**20)}


if __name__ == "__main__":
    app()
