"""Selects the device and precision of a run, and derives its random seeds."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from hashlib import sha256

import torch

from coopkit.clip.kernels import has_onednn
from coopkit.clip.shards import process_count
from coopkit.utils.errors import ConfigError
from coopkit.utils.generator import borrowed_generator

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
CPU_BATCH = 8  # evaluation batch size on a CPU; larger batches overflow the CPU cache and are no faster


def pick_device(use_accelerator: bool = True) -> torch.device:
    """Return CUDA, MPS or the CPU, in that order of preference.

    With several processes, each uses the GPU of its local rank. MPS is skipped then, because processes cannot exchange
    tensors on it.
    """
    alone = process_count() == 1
    if use_accelerator and torch.cuda.is_available():
        if not alone:
            if (index := int(os.environ["LOCAL_RANK"])) >= (gpus := torch.cuda.device_count()):
                raise ConfigError(f"Each process needs a GPU, and this machine has {gpus}. Lower --nproc-per-node.")
            torch.cuda.set_device(index)
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("mps" if use_accelerator and alone and torch.backends.mps.is_available() else "cpu")


def pick_precision(precision: str, device: torch.device) -> str:
    """Resolve `auto` to bf16 if the hardware supports it natively, and to fp32 otherwise.

    Emulated bf16 is several times slower than fp32.
    """
    if precision != "auto":
        if precision not in DTYPES:
            raise ConfigError(f"Unknown precision {precision!r}. Choose from: auto, {', '.join(DTYPES)}.")
        return precision
    if device.type == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp32"
    native = torch.cpu._is_avx512_bf16_supported() and has_onednn(device, torch.bfloat16)
    return "bf16" if native else "fp32"


@contextmanager
def own_precision() -> Iterator[None]:
    """Temporarily disable the caller's autocast and default dtype, so that only PRECISION sets the precision."""
    with ExitStack() as stack:
        for device in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            stack.enter_context(torch.autocast(device, enabled=False))
        if (default := torch.get_default_dtype()) != torch.float32:
            stack.callback(torch.set_default_dtype, default)
            torch.set_default_dtype(torch.float32)
        yield


def loader_workers(wanted: int, device: torch.device) -> int:
    """Limit the number of loader workers to what the machine can use.

    On a CPU, the encoder keeps every core busy and takes about 16 times as long as decoding the images.
    """
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(wanted, cores // 16 if device.type == "cpu" else cores)


def derive_seed(*parts: object) -> int:
    return int.from_bytes(sha256(repr(parts).encode()).digest()[:7], "little")


@contextmanager
def seeded(*parts: object) -> Iterator[None]:
    """Temporarily seed torch's CPU generator from `parts`, so that a resumed run has no random state to restore."""
    with borrowed_generator() as generator:
        generator.manual_seed(derive_seed(*parts))
        yield
