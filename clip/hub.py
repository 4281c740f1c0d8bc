"""Fetches files from Hugging Face repositories. The hub is contacted only if the local cache has no answer.

A file enters the cache only once it is complete. `revision` is a commit hash. Files that accompany cached weights are
fetched from the same commit, because fetching the latest one would mix two uploads and hide the cached weights from
later runs.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tqdm import tqdm

from coopkit.utils.errors import ModelError
from coopkit.utils.logs import log


def cached(repository: str, *names: str, revision: str | None = None) -> Path | None:
    """Return the first of these files that is in the cache, or None."""
    entries = (_entry(repository, name, revision) for name in names)
    return next((Path(entry) for entry in entries if isinstance(entry, str)), None)


def fetch(repository: str, *names: str, revision: str | None = None, patience: float | None = None) -> Path | None:
    """Return the first of these files that is cached, or else download the first that the repository has."""
    if file := cached(repository, *names, revision=revision):
        return file
    unknown = (name for name in names if _entry(repository, name, revision) is None)
    return next(filter(None, (_download(repository, name, revision, patience) for name in unknown)), None)


def revision_of(cached_file: Path) -> str:
    return cached_file.parent.name


def check_connection(
    repository: str, name: str, revision: str | None = None, patience: float | None = None
) -> int | None:
    """Check that the hub answers, and return the file's size in bytes.

    A download retries for minutes when the hub is unreachable, whereas this fails at once or after `patience` seconds.

    For a missing file the result is 0. It is None if the 404 response lacks the hub's error code, as a mirror's may,
    because the hub's client would raise an error on such a response.
    """
    from huggingface_hub import constants, get_hf_file_metadata, hf_hub_url
    from huggingface_hub.errors import HfHubHTTPError, RemoteEntryNotFoundError

    with _explained(repository, name):
        try:
            url = hf_hub_url(repository, name, revision=revision)
            return get_hf_file_metadata(url, timeout=patience or constants.HF_HUB_ETAG_TIMEOUT).size or 0
        except RemoteEntryNotFoundError:
            return 0
        except HfHubHTTPError as error:
            if error.response.status_code == 404 and "X-Error-Code" not in error.response.headers:
                return None
            raise


def _entry(repository: str, name: str, revision: str | None) -> object:
    """Look up the cache. Return a path, a marker that the file is known not to exist, or None if it is unknown."""
    from huggingface_hub import try_to_load_from_cache
    from huggingface_hub.errors import HFValidationError

    try:
        return try_to_load_from_cache(repository, name, revision=revision)
    except HFValidationError as error:
        raise ModelError(f"The model {repository!r} is not a file, folder or repository id. Check it.") from error


def _download(repository: str, name: str, revision: str | None, patience: float | None) -> Path | None:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import RemoteEntryNotFoundError

    size = check_connection(repository, name, revision, patience)
    if size is None:
        return None
    if size:
        log.info("Downloading %s of %s (%s)", name, repository, tqdm.format_sizeof(size, "B"))
    with _explained(repository, name), suppress(RemoteEntryNotFoundError):
        return Path(hf_hub_download(repository, name, revision=revision))  # this also caches that a file is missing
    return None


@contextmanager
def _explained(repository: str, name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the hub's client raises its HTTP library's errors as well as its own
        raise ModelError(f"Cannot fetch {name} of {repository} from the Hugging Face hub: {_advice(error)}") from error


def _advice(error: Exception) -> str:
    from huggingface_hub.errors import OfflineModeIsEnabled

    elsewhere = "or download the repository elsewhere and give its folder in place of its name."
    status = getattr(getattr(error, "response", None), "status_code", None)
    if isinstance(error, OfflineModeIsEnabled):
        return f"it is not cached, and HF_HUB_OFFLINE is set. Unset that, {elsewhere}"
    if status in (401, 403, 404):
        return f"it was not found, or you lack access ({status}). Check the name or path, or run `hf auth login`."
    if status:
        return f"the hub answered {status}. Try again later, {elsewhere}"
    if isinstance(error, OSError) and error.strerror:
        return f"{error.strerror}. Set HF_HOME to a folder that you can write to and that has room."
    return f"no connection, or it was lost ({type(error).__name__}). Connect and run again, {elsewhere}"
