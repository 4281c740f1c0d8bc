"""Downloads a dataset's missing files. A file gets its final name only once complete, and is never overwritten."""

import hashlib
import json
import shutil
import tarfile
import zipfile
import zlib
from gzip import BadGzipFile
from pathlib import Path

from coopkit.datasets.published import PublishedDataset
from coopkit.datasets.sources import Archive, File, Manual
from coopkit.utils.errors import DataError, RunError

TIMEOUT = 60  # seconds without receiving data
RETRIES = 3


def download(dataset: type[PublishedDataset], root: str | Path) -> None:
    """Download everything that is available, then raise an error for the rest. Calling it again resumes."""
    from filelock import FileLock, Timeout

    folder = dataset.location(root)
    problems = []
    for source in dataset.sources:
        missing = [name for name in source.names if not dataset.find(folder, name).exists()]
        if not missing:
            if not isinstance(source, Manual):
                # Left behind if a download was killed just before finishing.
                shutil.rmtree(_workplace(source, folder), ignore_errors=True)
            continue
        wanted = f"{', '.join(missing)} in {folder}"
        if isinstance(source, Manual):
            problems.append(f"{wanted} cannot be downloaded. {source.steps}")
            continue
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with FileLock(folder / ".download.lock", timeout=0):
                _install(source, folder)
        except DataError as error:
            problems.append(f"Cannot get {wanted}: {error} Run the command again, or fetch {source.url} by hand.")
        except Timeout as error:
            raise RunError(f"Another download into {folder} is running. Wait for it.") from error
        except OSError as error:
            raise RunError(
                f"Cannot write into {folder}: {error.strerror or error}. Free some space, or choose another --root."
            ) from error
    if problems:
        raise DataError("\n".join(problems))


def _workplace(source: File | Archive, folder: Path) -> Path:
    return folder / f".download-{hashlib.sha256(source.url.encode()).hexdigest()[:12]}"


def _install(source: File | Archive, folder: Path) -> None:
    work = _workplace(source, folder)
    file = work / "file"
    _fetch(source.url, file)
    try:
        if source.md5 and _md5(file) != source.md5:
            raise DataError("the file has the wrong checksum.")
        if isinstance(source, File):
            _check_file(file.read_bytes(), source.name)
        found = _unpack(source, file, work / "unpacked") if isinstance(source, Archive) else {source.name: file}
    except DataError:
        shutil.rmtree(work)  # otherwise the next attempt would treat the bad file as complete
        raise
    for name, path in found.items():
        if not (folder / name).exists():
            path.rename(folder / name)
    shutil.rmtree(work, ignore_errors=True)


def _fetch(url: str, file: Path) -> None:
    import gdown
    from gdown.exceptions import DownloadError
    from requests import RequestException

    file.parent.mkdir(exist_ok=True)
    for restarted in (False, True):
        try:
            gdown.download(url, str(file), resume=True, use_cookies=False, timeout=TIMEOUT, retries=RETRIES)
            return
        except (DownloadError, RequestException) as error:
            if restarted or "byte range" not in str(error):
                raise DataError(f"{' '.join(str(error).split())[:300].rstrip('.')}.") from error
            for partial in file.parent.iterdir():  # this server cannot resume a download
                partial.unlink()


def _md5(file: Path) -> str:
    digest = hashlib.md5(usedforsecurity=False)
    with file.open("rb") as stream:
        while block := stream.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def _check_file(content: bytes, name: str) -> None:
    """Reject truncated files and web pages. Some servers send no length, and a network's login page has status 200."""
    if content.lstrip()[:1] in (b"", b"<"):
        raise DataError("the server sent a web page, or nothing.")
    if name.endswith(".json"):
        try:
            json.loads(content)
        except ValueError as error:
            raise DataError(f"the file is cut short or damaged ({error}).") from error


def _unpack(source: Archive, file: Path, target: Path) -> dict[str, Path]:
    """Unpack the archive, and return the path of each of the source's names."""
    shutil.rmtree(target, ignore_errors=True)
    _extract(file, target, verified=bool(source.md5))
    if source.inner:
        _extract(_member(target, source.inner), target, verified=bool(source.md5))
    return {name: _member(target, source.member.format(name)) for name in source.names}


def _member(target: Path, member: str) -> Path:
    if not (target / member).exists():
        raise DataError(f"the archive holds no {member}.")
    return target / member


def _extract(file: Path, target: Path, verified: bool) -> None:
    """Extract an archive, writing nothing outside `target`.

    The format is detected from the content, because ImageNetV2's .tar.gz is not compressed.
    """
    from tqdm import tqdm

    if not hasattr(tarfile, "data_filter"):
        raise RunError("This Python cannot unpack archives safely. Use 3.10.12, 3.11.4 or a newer one.")
    try:
        if tarfile.is_tarfile(file):
            with tarfile.open(file) as tar:
                tar.extractall(target, tqdm(tar, "Unpacking", unit=" files"), filter="data")
                if not verified:
                    _check_end(tar)
        else:
            with zipfile.ZipFile(file) as archive:  # ZipFile drops a leading / and every .. from the names
                archive.extractall(target, tqdm(archive.infolist(), "Unpacking", unit=" files"))
    except (tarfile.TarError, zipfile.BadZipFile, zlib.error, BadGzipFile, EOFError) as error:
        raise DataError(f"the archive is damaged or unsafe ({error}).") from error


def _check_end(tar: tarfile.TarFile) -> None:
    """Check that a tar archive is complete.

    tarfile treats a missing or damaged header as the end, and never reads the checksum of a compressed archive.
    """
    stream = tar.fileobj
    # tarfile has read the first of the two empty blocks that end an archive.
    stream.seek(tar.offset + tarfile.BLOCKSIZE)
    if stream.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
        raise tarfile.ReadError("it ends too early")
    while stream.read(1 << 20):
        pass
