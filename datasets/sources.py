"""Download sources. A source's `names` are the entries it adds to the dataset's folder; folders end in /."""

from dataclasses import dataclass


@dataclass(frozen=True)
class File:
    """A single file, saved unchanged."""

    url: str
    name: str
    md5: str = ""

    @property
    def names(self) -> tuple[str, ...]:
        return (self.name,)


@dataclass(frozen=True)
class Archive:
    """A tar or zip file."""

    url: str
    names: tuple[str, ...]
    md5: str = ""
    member: str = "{}"  # a name's path inside the archive
    inner: str = ""  # an archive inside this one, which holds the members


@dataclass(frozen=True)
class Manual:
    """Files that must be fetched by hand, because they need a login or are no longer hosted."""

    names: tuple[str, ...]
    steps: str


Source = File | Archive | Manual


def drive(file_id: str) -> str:
    return f"https://drive.google.com/uc?id={file_id}"
