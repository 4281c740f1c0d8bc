"""From a user's images to scores, a batch at a time, and past the images that cannot be read."""

import copy
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import torch
from PIL.Image import Image
from torch import Tensor

from coopkit.backbones import FeatureCache, Images
from coopkit.clip import int8
from coopkit.datasets import Datum
from coopkit.engine import Model, Scores, Step
from coopkit.engine.device import own_precision
from coopkit.engine.steps import UNLABELLED, run_steps
from coopkit.inputs import ManyImages, each_image, picture
from coopkit.predictions import Unreadable
from coopkit.utils.digests import file_digests
from coopkit.utils.errors import DataError
from coopkit.utils.images import OwnPath
from coopkit.utils.logs import log, progress_bar

DECODED_AT_ONCE = 8  # each may take hundreds of megabytes while it is open
LOOKED_UP_AT_ONCE = 4096  # files, in the feature cache
FEWEST_FOR_WORKERS = 2000  # files; processes take time to start, and their gain was measured at about this number


class Scored(NamedTuple):
    """One image: its batch, and its row in that."""

    scores: Scores
    row: int

    @property
    def path(self) -> str | None:
        return str(self.scores.items[self.row].impath) or None

    @property
    def features(self) -> Tensor:
        assert self.scores.features is not None
        return self.scores.features[self.row]


def readable(results: Iterable[Scored | Unreadable], skip: bool = False) -> Iterator[Scored]:
    """Raises at an image that cannot be read, or with `skip` leaves it out with a warning."""
    for result in results:
        if isinstance(result, Scored):
            yield result
        elif skip:
            log.warning("%s", result.error)
        else:
            raise result.error


class _Read(NamedTuple):
    item: Datum
    pixels: Tensor
    picture: Image | None  # where there is no file, and a step needs it


# For each image of a chunk, its error or None. The scores are those of the images without an error.
Chunks = Iterator[tuple[list[Unreadable | None], Scores | None]]


@dataclass(frozen=True)
class Pipeline:
    """Reads images, has them scored, and takes the scores through the steps."""

    model: Model
    score: Callable[[Images], Scores]
    steps: Sequence[Step] = ()
    cache: FeatureCache | None = None

    @classmethod
    def of_features(cls, model: Model) -> "Pipeline":
        """Its scores hold unit features, and logits for no real class."""

        @torch.no_grad()
        def score(images: Images) -> Scores:
            with int8.products(model.settings["TEST.INT8"]), own_precision():
                features = model.method.image_features(images).flatten(1).float().cpu()
            return Scores.of(torch.zeros(len(features), 1), torch.nn.functional.normalize(features, dim=-1))

        return cls(model, score, cache=model.cache)

    def __call__(self, images: ManyImages) -> Iterator[Scored | Unreadable]:
        """In the order of the images."""
        outcomes: deque[Unreadable | None] = deque()  # None stands for an image that is on its way through the steps

        def scored() -> Iterator[Scores]:
            for chunk, scores in self._chunks(images):
                outcomes.extend(chunk)
                if scores:
                    yield scores

        for scores in run_steps(self.steps, scored()):
            for row in range(len(scores)):
                while unreadable := outcomes.popleft():
                    yield unreadable
                yield Scored(scores, row)
        yield from filter(None, outcomes)

    def with_bar(self, images: ManyImages, name: str) -> Iterator[Scored | Unreadable]:
        """The progress bar counts images as they are read, since a step may wait for all of them."""
        # Other collections may make their images as they go, such as a video's frames. Those are never all kept.
        sources = list(each_image(images)) if isinstance(images, str | Path | list | tuple) else images
        with progress_bar(name, len(sources) if isinstance(sources, list) else 0) as bar:

            def score(batch: Images) -> Scores:
                scores = self.score(batch)
                bar.update(len(scores))
                return scores

            yield from replace(self, score=score)(sources)

    @property
    def _size(self) -> int:
        return max([self.model.loader.test_batch, *(step.batch_size for step in self.steps)])

    def _chunks(self, images: ManyImages) -> Chunks:
        """Choose the fastest way to read the images. Only a list of files can be read ahead."""
        loader, given = self.model.loader, list(each_image(images)) if isinstance(images, str | Path) else images
        files = isinstance(given, list | tuple) and all(isinstance(path, str | Path) for path in given)
        if files and self._size == loader.test_batch:
            if self.cache and loader.device.type != "cuda":
                return self._cached(each_image(given))
            if loader.workers and loader.device.type != "cpu":
                given = list(each_image(given))
                if len(given) >= FEWEST_FOR_WORKERS:
                    return self._from_workers(given)
        return self._decoded(given)

    def _decoded(self, images: ManyImages) -> Chunks:
        """The files of a chunk are decoded side by side."""
        given = (image if isinstance(image, str) else self._read(image) for image in each_image(images))
        while chunk := list(islice(given, self._size)):
            with ThreadPoolExecutor(min(torch.get_num_threads(), DECODED_AT_ONCE)) as pool:
                done = list(pool.map(lambda image: self._read(image) if isinstance(image, str) else image, chunk))
            read = [image for image in done if isinstance(image, _Read)]
            yield [image if isinstance(image, Unreadable) else None for image in done], self._scores(read)

    def _from_workers(self, paths: list[str]) -> Chunks:
        """The loader's workers decode the next batches while the accelerator encodes this one."""
        loader, items = self.model.loader, [Datum(OwnPath(path), UNLABELLED) for path in paths]
        for batch, pixels in zip(loader.in_order(len(items)), loader.pixels_if_readable(items), strict=True):
            scores = None if pixels is None else self.score(Images(self.model.backbone, pixels, self.cache))
            yield from self._or_one_by_one([items[n] for n in batch], scores)

    def _cached(self, names: Iterator[str]) -> Chunks:
        """A file whose features are in the cache is not decoded."""
        loader = copy.copy(self.model.loader)
        loader.workers = 0  # they would decode every file, and stop at the first bad one
        while items := [Datum(OwnPath(name), UNLABELLED) for name in islice(names, LOOKED_UP_AT_ONCE)]:
            batches = loader.in_order(len(items))
            digests = file_digests([item.impath for item in items])
            whole = [batch for batch in batches if all(digests[n] for n in batch)]  # the loader stops at a missing file
            lazy = loader.images(items, whole, self.cache)
            for batch in batches:
                scores = None
                with suppress(DataError):
                    scores = self.score(next(lazy)) if batch in whole else None
                yield from self._or_one_by_one([items[n] for n in batch], scores)

    def _or_one_by_one(self, items: list[Datum], scores: Scores | None) -> Chunks:
        """Yield a batch's scores. If it has none, read its files again to find out which are unreadable."""
        if scores:
            yield [None] * len(items), replace(scores, items=items, pictures=[None] * len(items))
        else:
            yield from self._decoded([str(item.impath) for item in items])

    def _read(self, image: Any) -> _Read | Unreadable:
        """Convert the image at once, because an iterator may yield the same object again with the next frame in it."""
        path = image if isinstance(image, str) else None
        try:
            rgb = picture(image)
        except DataError as error:
            return Unreadable(path, DataError(*error.args))  # without the frames, which hold pixels
        keep = not path and any(step.needs_pictures for step in self.steps)
        return _Read(Datum(OwnPath(path or ""), UNLABELLED), self.model.loader.transform(rgb), rgb if keep else None)

    def _scores(self, images: list[_Read]) -> Scores | None:
        if not images:
            return None
        items, pixels, pictures = zip(*images, strict=True)
        batches = torch.stack(pixels).split(self.model.loader.test_batch)
        parts = [self.score(Images(self.model.backbone, batch, self.cache)) for batch in batches]
        return replace(Scores.joined(parts), items=items, pictures=pictures)
