"""Selects and initializes the compute device, and controls the floating-point precision used on it."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

import torch

from trainyard.errors import InputError
from trainyard.runtime.allocator import retain_freed_memory

DEVICE_DIRECTORY = Path("/dev")
DRIVER_VERSION_FILE = Path("/proc/driver/nvidia/version")

_MIN_DRIVER_VERSIONS = {"12": 525, "13": 580}  # by CUDA major version
_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

_cuda: Any = torch.backends.cuda
_cudnn: Any = torch.backends.cudnn
_mkldnn: Any = torch.backends.mkldnn
_GPU_OPERATORS = (_cuda.matmul, _cudnn.conv, _cudnn.rnn)
_CPU_OPERATORS = (_mkldnn.matmul, _mkldnn.conv, _mkldnn.rnn)


def initialize_device(name: Literal["auto", "cpu", "cuda"] = "auto", index: int = 0) -> torch.device:
    """Select a device, and configure the process for it. `index` selects among several GPUs.

    Raise `InputError` if `name` is "cuda" and there is no GPU, or if `name` is not "cpu" and the GPU is unusable.
    """
    if name != "cpu" and has_gpu():
        device = _initialize_gpu(index)
        torch.backends.cudnn.deterministic = True
        # TF32 makes fp32 operations several times faster.
        _set_fp32_precisions(_get_fp32_precisions() | dict.fromkeys(_GPU_OPERATORS, "tf32"))
        return device
    if name == "cuda":
        raise InputError("device is cuda, but PyTorch detects no GPU")
    retain_freed_memory()
    return torch.device("cpu")


def has_gpu() -> bool:
    """Return whether a CUDA device is available.

    Raise `InputError` if the machine has a GPU that PyTorch cannot use, because silently falling back to the CPU could
    add days to a run.
    """
    if torch.cuda.is_available():
        return True
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip().lower() in ("", "-1", "none")
    if is_hidden or not (any(DEVICE_DIRECTORY.glob("nvidia[0-9]*")) or torch.cuda.device_count()):
        return False
    raise InputError(f"this machine has an NVIDIA GPU, but {_describe_driver_mismatch()}; or pass --device cpu")


def resolve_compute_dtype(device: torch.device, precision: str = "auto") -> torch.dtype:
    """Return the dtype that `precision` names. "auto" selects the fastest dtype that `device` supports natively."""
    if precision != "auto":
        return _DTYPES[precision]
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    return torch.bfloat16 if torch.cpu.get_capabilities().get("avx512_bf16") else torch.float32


def resolve_inference_dtype(device: torch.device, precision: str = "auto") -> torch.dtype:
    """Return the dtype for inference, which differs from `resolve_compute_dtype` in that "auto" is fp16 on a GPU.

    Inference has no gradients that could underflow. fp16 is as fast as bf16, and its longer mantissa produces fewer
    near ties between logits.
    """
    return torch.float16 if precision == "auto" and device.type == "cuda" else resolve_compute_dtype(device, precision)


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    """Return an autocast context that is safe to capture in a CUDA graph. fp32 disables autocasting."""
    # A CUDA graph would capture the cached casts of the weights, which become stale when the weights change.
    return torch.autocast(device.type, dtype, enabled=dtype != torch.float32, cache_enabled=False)


@contextmanager
def exact_fp32() -> Iterator[None]:
    """Compute fp32 operations in IEEE fp32 on every device, and restore the previous settings on exit."""
    previous_precisions = _get_fp32_precisions()
    _set_fp32_precisions(dict.fromkeys(previous_precisions, "ieee"))
    try:
        yield
    finally:
        _set_fp32_precisions(previous_precisions)


def _get_fp32_precisions() -> dict[Any, str]:
    return {operator: operator.fp32_precision for operator in (*_GPU_OPERATORS, *_CPU_OPERATORS)}


def _set_fp32_precisions(precisions: dict[Any, str]) -> None:
    """Set whether each operator may round its fp32 operands to TF32 or bf16.

    PyTorch has two APIs for this, and a custom network may use either. Reading the legacy `allow_tf32` raises an error
    if it disagrees with `fp32_precision`, so this module writes both and reads only `fp32_precision`.
    """
    # The legacy setters come first, because they overwrite `fp32_precision`.
    _cudnn.allow_tf32 = precisions[_cudnn.conv] == "tf32"
    if precisions[_mkldnn.matmul] == "bf16":
        torch.set_float32_matmul_precision("medium")
    else:
        torch.set_float32_matmul_precision("high" if precisions[_cuda.matmul] == "tf32" else "highest")
    for operator, precision in precisions.items():
        operator.fp32_precision = precision


def _initialize_gpu(index: int) -> torch.device:
    """Select GPU `index` and launch one kernel, the only reliable test that this PyTorch build supports the GPU."""
    if index >= (gpu_count := torch.cuda.device_count()):
        raise InputError(
            f"this process needs the GPU with index {index}, but the number of visible GPUs is {gpu_count}"
        )
    device = torch.device("cuda", index)
    try:
        torch.cuda.set_device(index)
        torch.ones(1, device=device)
    except RuntimeError as error:
        major, minor = torch.cuda.get_device_capability(index)
        gpu = f"{torch.cuda.get_device_name(index)} (sm_{major}{minor}, driver {_read_driver_version()})"
        cause = str(error).partition("\n")[0]
        if "no kernel image" in cause:
            cause = f"its kernels are for {', '.join(torch.cuda.get_arch_list())}, so install a build for this GPU"
        raise InputError(f"PyTorch {torch.__version__} cannot use the {gpu}: {cause}; or pass --device cpu") from None
    return device


def _describe_driver_mismatch() -> str:
    driver_version = _read_driver_version()
    if not (cuda_version := torch.version.cuda):
        return (
            f"PyTorch {torch.__version__} is a CPU-only build and cannot use driver {driver_version}: "
            "install a CUDA build"
        )
    min_version = _MIN_DRIVER_VERSIONS.get(cuda_version.partition(".")[0])
    requirement = f"driver {min_version} or later" if min_version else f"a driver for CUDA {cuda_version}"
    return (
        f"PyTorch {torch.__version__} cannot use the GPU with driver {driver_version}: install {requirement}, "
        "with libcuda.so.1 on the library path"
    )


def _read_driver_version() -> str:
    text = DRIVER_VERSION_FILE.read_text("utf-8") if DRIVER_VERSION_FILE.exists() else ""
    match = re.search(r"\d{3,}\.[\d.]+", text)
    return match[0] if match else "unknown"
