"""DATASET.SKIP_UNREADABLE: finds damaged images before the run starts, so that its batches are fixed in advance."""

from collections.abc import Sequence

from coopkit.backbones import FeatureCache
from coopkit.datasets import Datum
from coopkit.engine.model.loading import decoder
from coopkit.engine.processes import divided
from coopkit.utils.digests import file_digests
from coopkit.utils.errors import DataError
from coopkit.utils.scan import image_faults

OPENED_MEGABYTES = 64  # size of the cache of files known to be readable, so that a refit need not decode them again


def readable(items: Sequence[Datum]) -> tuple[list[Datum], dict[str, str]]:
    """Return the readable items, and a dict that maps the path of each other item to its error."""
    pairs = list(zip(items, divided(_problems, [item.impath for item in items]), strict=True))
    kept = [item for item, problem in pairs if not problem]
    if items and not kept:
        raise DataError(f"None of the {len(items)} images of a split can be read. {pairs[0][1]}")
    return kept, {item.impath: problem for item, problem in pairs if problem}


def _problems(paths: Sequence[str]) -> list[str]:
    opened = FeatureCache(OPENED_MEGABYTES, "opened")
    keys = {path: f"{decoder()} {digest}".encode() for path, digest in zip(paths, file_digests(paths), strict=True)}
    known = opened.read(list(keys.values()))
    new = [path for path, key in keys.items() if key not in known]
    faults = dict(zip(new, image_faults(new), strict=True))
    opened.write({keys[path]: b"" for path in new if not faults[path] and not keys[path].endswith(b" ")})
    return [faults.get(path, "") for path in paths]
