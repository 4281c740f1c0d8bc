"""Short digests of values, and of the contents of files."""

import json
import os
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from hashlib import sha256
from itertools import chain
from pathlib import Path

from coopkit.utils.errors import DataError, RunError
from coopkit.utils.files import atomic_write, cache_dir, read_json
from coopkit.utils.logs import progress_bar

SETTLED_NS = 2_000_000_000  # a file that changed more recently could change again within its timestamps' resolution
READERS, FILES_A_TASK = 8, 32


def digest_of(value: object) -> str:
    return sha256(repr(value).encode(errors="backslashreplace")).hexdigest()[:16]


def file_digests(paths: Sequence[str]) -> list[str]:
    """Return a digest of each file's contents, or "" for a file that cannot be read.

    Digests are cached. A file is read again only if its inode, size, modification time or change time differs.
    """
    folders: dict[str, dict[str, str]] = {}
    for path in paths:
        folder, name = os.path.split(path)
        folders.setdefault(folder, {})[name] = path
    digests: dict[str, str] = {}
    with ThreadPoolExecutor(READERS) as pool, progress_bar("identifying", len(paths)) as bar:
        for folder, files in folders.items():
            digests |= _in_folder(folder, files, pool)
            bar.update(len(files))
    return [digests.get(path, "") for path in paths]


def _in_folder(folder: str, files: dict[str, str], pool: ThreadPoolExecutor) -> dict[str, str]:
    """Return the digests of one folder's files by path. `files` maps their names to their paths.

    A damaged cache or a full disk is not an error: the files are simply read again.
    """
    store = cache_dir() / "digests" / f"{digest_of(Path(folder).absolute())}.json"
    known: dict[str, tuple[str, str]] = {}
    with suppress(DataError, AttributeError, TypeError, ValueError):
        known = {name: (stamp, str(digest)) for name, (stamp, digest) in read_json(store).items()}
    digests, unknown, now = {}, {}, time.time_ns()
    for name, path in files.items():
        with suppress(OSError, ValueError):
            stat = os.stat(path)  # noqa: PTH116 (twice as fast)
            stamp = f"{stat.st_ino} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"
            if name in known and known[name][0] == stamp:
                digests[path] = known[name][1]
            else:
                unknown[name] = stamp if now - max(stat.st_mtime_ns, stat.st_ctime_ns) > SETTLED_NS else ""
    paths = [files[name] for name in unknown]
    tasks = pool.map(lambda n: list(map(_read, paths[n : n + FILES_A_TASK])), range(0, len(paths), FILES_A_TASK))
    for (name, stamp), digest in zip(unknown.items(), chain.from_iterable(tasks), strict=True):
        digests[files[name]] = digest
        if stamp and digest:
            known[name] = (stamp, digest)
    if any(unknown.values()):
        with suppress(RunError), atomic_write(store, durable=False) as file:
            file.write(json.dumps(known).encode())
    return digests


def _read(path: str) -> str:
    digest = sha256()
    if Path(path).is_file():  # a pipe would block
        with suppress(OSError), Path(path).open("rb") as file:
            while block := file.read(1 << 20):
                digest.update(block)
            return digest.hexdigest()[:16]
    return ""
