"""Images as a backbone needs them, loaded as suits its device."""

from collections.abc import Iterator, Sequence
from typing import Any

from yacs.config import CfgNode

from coopkit.clip import CLIP
from coopkit.datasets import Datum
from coopkit.datasets.loading import load_batches
from coopkit.datasets.transforms import build_transform
from coopkit.engine.device import CPU_BATCH, loader_workers
from coopkit.utils.errors import ConfigError


class Loader:
    def __init__(self, cfg: CfgNode, clip: CLIP, train: bool) -> None:
        size = (clip.visual.image_size,) * 2
        settings = cfg.INPUT.clone()
        settings.defrost()
        if settings.SIZE not in ((), size):
            raise ConfigError(f"INPUT.SIZE is {settings.SIZE}, but this backbone takes {size}. Set that, or no size.")
        settings.SIZE = size
        settings.PIXEL_MEAN, settings.PIXEL_STD = settings.PIXEL_MEAN or clip.mean, settings.PIXEL_STD or clip.std
        settings.INTERPOLATION = settings.INTERPOLATION or clip.interpolation
        self.transform = build_transform(settings, train)
        self.device = clip.device
        self.workers = loader_workers(cfg.DATALOADER.NUM_WORKERS, clip.device)
        self.test_batch = cfg.DATALOADER.TEST.BATCH_SIZE
        if clip.device.type == "cpu":
            self.test_batch = min(self.test_batch, CPU_BATCH)

    def __call__(
        self, items: Sequence[Datum], batches: Sequence[Sequence[int]] | None = None, seed: int | None = None
    ) -> Iterator[dict[str, Any]]:
        """Without `batches`, all items in order."""
        if batches is None:
            batches = [range(len(items))[n : n + self.test_batch] for n in range(0, len(items), self.test_batch)]
        pin = self.device.type == "cuda"
        return load_batches(items, batches, self.transform, seed=seed, workers=self.workers, pin_memory=pin)
