"""Files of Hugging Face repositories. The hub is asked only for what its cache does not know."""

from contextlib import suppress
from pathlib import Path

from coopkit.utils.errors import ModelError


def cached(repository: str, *names: str) -> Path | None:
    """The first of these files that has been downloaded."""
    return next((Path(entry) for name in names if isinstance(entry := _entry(repository, name), str)), None)


def fetch(repository: str, *names: str) -> Path | None:
    """One of these files: a cached one, or else the first that the repository has."""
    if file := cached(repository, *names):
        return file
    unknown = (name for name in names if _entry(repository, name) is None)
    return next(filter(None, (_download(repository, name) for name in unknown)), None)


def _entry(repository: str, name: str) -> object:
    """A path, a mark that the repository has no such file, or None."""
    from huggingface_hub import try_to_load_from_cache
    from huggingface_hub.errors import HFValidationError

    try:
        return try_to_load_from_cache(repository, name)
    except HFValidationError as error:
        raise ModelError(f"The backbone {repository!r} is no file, folder or repository id. Check the name.") from error


def _download(repository: str, name: str) -> Path | None:
    from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url
    from huggingface_hub.errors import RemoteEntryNotFoundError

    try:
        # The download retries for half a minute when there is no network; this request fails at once.
        with suppress(RemoteEntryNotFoundError):
            get_hf_file_metadata(hf_hub_url(repository, name))
        return Path(hf_hub_download(repository, name))  # which also notes in the cache that a file is absent
    except RemoteEntryNotFoundError:
        return None
    except Exception as error:  # the hub's client raises its HTTP library's errors as well as its own
        raise ModelError(f"Cannot fetch {name} of {repository} from the Hugging Face hub: {_advice(error)}") from error


def _advice(error: Exception) -> str:
    from huggingface_hub.errors import OfflineModeIsEnabled

    elsewhere = "or download the repository elsewhere and give its folder as the backbone."
    status = getattr(getattr(error, "response", None), "status_code", None)
    if isinstance(error, OfflineModeIsEnabled):
        return f"it is not cached, and HF_HUB_OFFLINE is set. Unset that, {elsewhere}"
    if status in (401, 403, 404):
        return f"it is unknown there, or closed to you ({status}). Check the name or path, or run `hf auth login`."
    if status:
        return f"the hub answered {status}. Try again later, {elsewhere}"
    if isinstance(error, OSError) and error.strerror:
        return f"{error.strerror}. Set HF_HOME to a folder that you can write to and that has room."
    return f"no connection ({type(error).__name__}). Connect, {elsewhere}"
