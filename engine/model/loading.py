"""Images as a backbone needs them, loaded as suits its device."""

from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from itertools import tee
from pathlib import Path
from typing import Any

import PIL
import torch
from torch import Tensor

from coopkit.backbones import Backbone, FeatureCache, Images
from coopkit.clip.shards import gather, own_part
from coopkit.datasets import Datum, augmentations, transforms
from coopkit.datasets.loading import batches_or_errors, load_batches
from coopkit.datasets.transforms import build_transform
from coopkit.engine.device import CPU_BATCH, loader_workers
from coopkit.engine.model.settings import section
from coopkit.utils import colour, depth, images, seeding
from coopkit.utils.config import flatten
from coopkit.utils.digests import digest_of, file_digests
from coopkit.utils.errors import ConfigError, DataError
from coopkit.utils.hardware import to_device

PLAIN_KEYS = ("SIZE", "RESIZE", "INTERPOLATION", "PIXEL_MEAN", "PIXEL_STD")


class Loader:
    """`preprocessing` holds the INPUT keys, with the backbone's values for those that are not set."""

    def __init__(self, settings: Mapping[str, Any], backbone: Backbone, train: bool) -> None:
        settings, size = flatten(settings), (backbone.image_size,) * 2
        self.preprocessing = keys = section(settings, "INPUT")
        if keys.SIZE not in ((), size):
            raise ConfigError(f"INPUT.SIZE is {keys.SIZE}, but this backbone takes {size}. Set that, or no size.")
        keys.SIZE, keys.RESIZE = size, keys.RESIZE or backbone.resize
        keys.PIXEL_MEAN, keys.PIXEL_STD = keys.PIXEL_MEAN or backbone.mean, keys.PIXEL_STD or backbone.std
        keys.INTERPOLATION = keys.INTERPOLATION or backbone.interpolation
        self.transform = build_transform(keys, train)
        self.backbone, self.device, self.train = backbone, backbone.device, train
        self.workers = loader_workers(settings["DATALOADER.NUM_WORKERS"], self.device)
        self.pins = self.device.type == "cuda"
        self.test_batch = settings["DATALOADER.TEST.BATCH_SIZE"]
        if self.device.type == "cpu":
            self.test_batch = min(self.test_batch, CPU_BATCH)

    def in_order(self, count: int) -> list[range]:
        """Test batches of so many items."""
        return [range(count)[n : n + self.test_batch] for n in range(0, count, self.test_batch)]

    def __call__(
        self,
        items: Sequence[Datum],
        batches: Iterable[Sequence[int]] | None = None,
        seed: int | Iterable[int | None] | None = None,
    ) -> Iterator[dict[str, Any]]:
        """Without `batches`, all items in order."""
        batches = self.in_order(len(items)) if batches is None else batches
        return load_batches(items, batches, self.transform, seed=seed, workers=self.workers, pin_memory=self.pins)

    def pixels_if_readable(self, items: Sequence[Datum]) -> Iterator[Tensor | None]:
        """Yield the pixels of each batch of `in_order`, or None for a batch with an unreadable image."""
        for batch in batches_or_errors(items, self.in_order(len(items)), self.transform, None, self.workers, self.pins):
            yield None if isinstance(batch, DataError) else batch["img"]

    def images(
        self, items: Sequence[Datum], batches: Sequence[range], features: FeatureCache | None, seed: int | None = None
    ) -> Iterator[Images]:
        """With a cache, an image is known by its file, and is decoded only if its pixels are needed after all."""
        if not features or self.device.type == "cuda":
            yield from (Images(self.backbone, batch["img"]) for batch in self(items, batches, seed))
            return
        wanted = [n for batch in batches for n in batch]
        form = self._form(seed)
        digests = dict(zip(wanted, file_digests([items[n].impath for n in wanted]), strict=True))

        def key(n: int) -> bytes:
            """A user's picture is read with its colour profile, and an augmentation depends on the position."""
            return repr((form, digests[n], isinstance(items[n].impath, images.OwnPath), self.train and n)).encode()

        def read(batch: range, positions: tuple[int, ...]) -> Tensor:
            singles, threads = [[batch[n]] for n in positions], min(torch.get_num_threads(), len(positions))
            with ThreadPoolExecutor(threads) as pool:
                return torch.cat(list(pool.map(lambda one: next(self(items, [one], seed))["img"], singles)))

        ahead = (batch["img"] for batch in self(items, batches, seed))  # workers cannot wait to learn of a miss
        for batch in batches:
            if not all(digests[n] for n in batch):  # reading the files will say what is wrong
                yield Images(self.backbone, next(ahead) if self.workers else read(batch, tuple(range(len(batch)))))
            else:
                pixels = next(ahead) if self.workers else partial(read, batch)
                yield Images(self.backbone, pixels, features, list(map(key, batch)))

    def _form(self, seed: int | None) -> str:
        """Identifies the way from a file to pixels. Plain images are shared by recipes with other augmentations."""
        keys = dict(self.preprocessing)
        if not self.train:
            steps = sorted(set(keys["TRANSFORMS"]) & set(transforms.TEST_STEPS))
            keys = {key: keys[key] for key in PLAIN_KEYS} | {"TRANSFORMS": steps}
        return digest_of((sorted(keys.items()), self.train, seed, decoder()))

    def together(
        self, items: Sequence[Datum], batches: Iterable[tuple[Sequence[int], int | None]]
    ) -> Generator[tuple[Tensor, Tensor], None, None]:
        """The pixels and labels of each batch, given with its seed. Every process decodes a part, and gets it all."""
        for_parts, for_seeds, wholes = tee(batches, 3)
        parts = self(items, (batch[own_part(len(batch))] for batch, _ in for_parts), (seed for _, seed in for_seeds))
        for part, (batch, _) in zip(parts, wholes, strict=True):
            labels = gather(part["label"], len(batch))  # on the CPU, where a process that has ended is noticed at once
            yield gather(to_device(part["img"], self.device), len(batch)), labels


@cache
def decoder() -> str:
    """Identifies the code that turns a file into pixels."""
    modules = (images, colour, depth, transforms, augmentations, seeding)
    return digest_of(([Path(str(module.__file__)).read_bytes() for module in modules], PIL.__version__))
