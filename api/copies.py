"""Finding copies of an image, even resized or in another format. This compares pixels and uses no backbone."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from coopkit.engine.trust.bursts import folds_of
from coopkit.engine.trust.neighbours import nearest
from coopkit.utils.digests import file_digests
from coopkit.utils.images import open_image
from coopkit.utils.logs import progress_bar

SIDE, NEIGHBOURS, CHUNK, MOST_THREADS = 16, 4, 1024, 8
# Thumbnails of copies differ by at most this fraction of their contrast, plus one grey level if one was resized.
OF_CONTRAST, ROUNDING = 0.15, 1.0
# Copies of equal size are also closer than this fraction of the distance to the farthest of the NEIGHBOURS.
OF_CROWD = 0.5
# Downscaled 4 times, to at most 96 pixels, copies differ nowhere by more than 16 levels.
DETAIL, REDUCTION, ANYWHERE = 96, 4, 16


def find_originals(paths: Sequence[str]) -> list[int]:
    """Return, for each image, the index of its first copy, which may be the image itself."""
    first: dict[str, int] = {}
    links = [first.setdefault(digest, n) for n, digest in enumerate(file_digests(paths))]
    distinct = list(first.values())
    for one, other in _candidates(*_thumbnails([paths[n] for n in distinct])):
        earlier, later = sorted((distinct[one], distinct[other]))
        if earlier < links[later] and _same_in_detail(paths[earlier], paths[later]):
            links[later] = earlier
    return folds_of(torch.tensor(links), [0] * len(paths)).tolist()


def _thumbnails(paths: Sequence[str]) -> tuple[Tensor, Tensor]:
    """Return uint8 thumbnails [N, SIDE * SIDE, 3] and the images' sizes [N, 2]."""
    pixels, sizes = np.empty((len(paths), SIDE, SIDE, 3), np.uint8), np.empty((len(paths), 2), int)

    def read(n: int) -> None:
        image = open_image(paths[n])
        pixels[n], sizes[n] = np.asarray(image.resize((SIDE, SIDE), Image.Resampling.BILINEAR)), image.size

    threads = min(torch.get_num_threads(), MOST_THREADS)
    with ThreadPoolExecutor(threads) as pool, progress_bar("comparing", len(paths)) as bar:
        for _ in pool.map(read, range(len(paths))):
            bar.update()
    return torch.from_numpy(pixels).flatten(1, 2), torch.from_numpy(sizes)


def _candidates(pixels: Tensor, sizes: Tensor) -> Iterator[tuple[int, int]]:
    """Yield pairs of images with nearly equal thumbnails.

    Photos from a fixed camera can also differ only by noise. Unlike copies, they form a dense cluster of images of one
    size, so such clusters are excluded.
    """
    mean = torch.from_numpy(pixels.numpy().mean(0, dtype=np.float32))
    found = nearest(torch.cat([F.normalize((p - mean).flatten(1)).half() for p in pixels.split(CHUNK)]), NEIGHBOURS)
    for rows in torch.arange(len(pixels)).split(CHUNK):
        own, others = pixels[rows].float(), found.indices[rows]
        distances = (pixels[others] - own[:, None]).square().mean((2, 3)).sqrt()  # [B, NEIGHBOURS]
        distances.masked_fill_(found.distances[rows].isinf(), torch.inf)
        resized = (sizes[others] != sizes[rows, None]).any(2)
        alike = distances <= OF_CONTRAST * own.var(1).mean(1, keepdim=True).sqrt() + ROUNDING * resized
        apart = resized | (distances < OF_CROWD * distances.amax(1, keepdim=True))
        image, neighbour = torch.where(alike & apart)
        yield from zip(rows[image].tolist(), others[image, neighbour].tolist(), strict=True)


def _same_in_detail(*paths: str) -> bool:
    """Compare two images at a higher resolution, because a thumbnail can hide a small object that has moved."""
    images = list(map(open_image, paths))
    side = max(1, min(DETAIL, *(min(image.size) // REDUCTION for image in images)))
    one, other = (np.array(image.resize((side, side), Image.Resampling.BILINEAR), np.float32) for image in images)
    return bool(np.abs(one - other).mean(2).max() <= ANYWHERE)
