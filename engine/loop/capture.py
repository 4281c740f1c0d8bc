"""A step's forward and backward pass as one CUDA graph, which the GPU runs without waiting for Python."""

import gc
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from coopkit.clip.shards import process_count
from coopkit.clip.streams import branching, stream
from coopkit.engine.method import Method
from coopkit.utils.errors import RunError
from coopkit.utils.logs import log

Pass = Callable[[Tensor, Tensor], dict[str, Tensor]]  # (pixels, labels) -> logged scalars; also sets the gradients


class Graphs:
    """Runs the forward and backward pass, as a CUDA graph if possible. The optimiser step is not captured."""

    def __init__(self, method: Method, wanted: bool) -> None:
        self.method = method
        self.possible = wanted and method.capturable and method.backbone.device.type == "cuda" and process_count() == 1
        self.by_shape: dict[torch.Size, CapturedPass] = {}

    def __call__(self, run: Pass, pixels: Tensor, labels: Tensor) -> dict[str, Tensor]:
        if self.possible and pixels.shape not in self.by_shape:
            batch = [tensor.to(self.method.backbone.device, copy=True) for tensor in (pixels, labels)]
            if obstacle := _rehearse(run, self.method, *batch):
                log.info("The training step is not captured as a CUDA graph, because %s", obstacle)
                self.possible = False
            else:
                self.by_shape[pixels.shape] = CapturedPass(run, self.method, *batch)
        return self.by_shape.get(pixels.shape, run)(pixels, labels)


class CapturedPass:
    """One captured graph. It reads its batch from `pixels` and `labels`, and reuses its output and gradient tensors."""

    def __init__(self, run: Pass, method: Method, pixels: Tensor, labels: Tensor) -> None:
        self.pixels, self.labels, self.graph = pixels, labels, torch.cuda.CUDAGraph()
        gc.collect()  # CUDA forbids freeing the graph of an earlier run in the middle of a capture
        try:
            # In the default error mode, the loader's pin-memory thread would invalidate the capture.
            recording = torch.cuda.graph(self.graph, stream=stream(pixels.device, 0), capture_error_mode="thread_local")
            with recording, branching():
                self.scalars = run(pixels, labels)
        except RuntimeError as error:
            raise RunError(
                f"Cannot capture the step of {type(method).__name__} as a CUDA graph: {str(error).splitlines()[0]}. "
                "Set TRAIN.CAPTURE False."
            ) from error
        self.gradients = {parameter: parameter.grad for parameter in method.parameters()}

    def __call__(self, pixels: Tensor, labels: Tensor) -> dict[str, Tensor]:
        self.pixels.copy_(pixels, non_blocking=True)
        self.labels.copy_(labels, non_blocking=True)
        self.graph.replay()
        for parameter, gradient in self.gradients.items():
            parameter.grad = gradient
        scalars = torch.stack(list(self.scalars.values()))  # a copy, since the next replay overwrites them
        return dict(zip(self.scalars, scalars, strict=True))


def _rehearse(run: Pass, method: Method, pixels: Tensor, labels: Tensor) -> str | None:
    """Run two warm-up passes without side effects, and return the reason why the step cannot be captured, if any.

    The first pass triggers lazy initialisation, on a single stream. The second behaves like any later step, and is
    checked for synchronisation with the GPU and for random numbers drawn on the CPU.
    """
    buffers = [(buffer, buffer.clone()) for buffer in method.buffers()]
    main, side = torch.cuda.current_stream(), stream(pixels.device, 0)
    side.wait_stream(main)
    with torch.cuda.stream(side), torch.random.fork_rng(devices=[]):
        run(pixels, labels)
        before = torch.get_rng_state()
        with branching(), _waits_for_the_gpu() as waits:
            run(pixels, labels)
        draws = not torch.equal(before, torch.get_rng_state())
    main.wait_stream(side)
    method.zero_grad()  # sets them to None, so that the graph overwrites the gradients instead of accumulating
    for buffer, saved in buffers:
        buffer.copy_(saved)
    return "it waits for the GPU" if waits else "it draws random numbers on the CPU" if draws else None


@contextmanager
def _waits_for_the_gpu() -> Iterator[list[warnings.WarningMessage]]:
    """Yield a list, which afterwards holds PyTorch's warning for each synchronisation with the device."""
    waits: list[warnings.WarningMessage] = []
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield waits
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    waits += [warning for warning in caught if "called a synchronizing CUDA operation" in str(warning.message)]
