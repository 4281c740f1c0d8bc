"""Naming the compute device, and copying tensors to it."""

import platform
from contextlib import suppress
from pathlib import Path

import torch


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    name = platform.processor() or platform.machine()
    with suppress(OSError, IndexError):
        name = Path("/proc/cpuinfo").read_text().split("model name")[1].splitlines()[0].strip("\t :")
    if device.type == "mps":
        return f"{name} (MPS)"
    return f"{name} ({torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads)"


def to_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy a tensor to the device, asynchronously only on CUDA. On MPS, an asynchronous copy can read freed memory."""
    return tensor.to(device, non_blocking=device.type == "cuda")
