"""Finding the image file that a cell of a label table refers to."""

import os
import re
import unicodedata
from collections import defaultdict
from functools import cache, cached_property
from itertools import takewhile
from pathlib import Path
from urllib.parse import unquote

from coopkit.utils.images import IMAGE_SUFFIXES, SYSTEM_NAMES

DEEPEST = 4  # the number of folder levels that are searched
# Siblings of the image folder.
TABLE_FOLDERS = {"annotations", "annotation", "labels", "meta", "metadata", "csv", "splits"}
UPLOADED = re.compile(r"/data/upload/(?:\d+/)?(?:[0-9a-f]{8}-)?([^/]+)$")  # by Label Studio
SERVED = re.compile(r"/data/local-files/\?d=(.+)|^\w{2,5}://([^?]+)")


class ImageSearch:
    """Resolves a table's paths, which may differ in letter case or separators, or omit folders and suffixes."""

    def __init__(self, folder: Path, of_table: bool = False) -> None:
        self.folder = folder
        self.root = folder.parent if of_table and folder.name.lower() in TABLE_FOLDERS else folder
        self._entries = cache(_entries)

    def at(self, cell: str) -> list[str]:
        """Return the files that match the cell as an absolute path, or as a path relative to the folder."""
        if os.path.isfile(path := str(self.folder / cell)):  # noqa: PTH113 (Path raises if a name is too long)
            return [path]
        found = [""]
        for part in Path(self.folder, re.sub(r"^~(?=/)", lambda _: str(Path.home()), cell.replace("\\", "/"))).parts:
            found = [path for parent in found for path in self._children(parent, part)]
        return list(filter(os.path.isfile, found))

    def below(self, cell: str) -> list[str]:
        """Return the images anywhere below the root whose paths share the longest ending with the cell."""
        if uploaded := UPLOADED.search(cell):
            names = (unquote(cell.rpartition("/")[2]), unquote(uploaded[1]))
            return next(filter(None, (self._images.get(_fold(name)) for name in names)), [])
        served = SERVED.search(cell)
        *folders, name = _fold(unquote(served[1] or served[2]) if served else cell).replace("\\", "/").split("/")
        # A path from another machine, whose folders need not exist here.
        foreign = served or re.match(r"[/\\~]|\.\.|\w:", cell)
        folders = [folder for folder in reversed(folders) if folder != "."]
        matches: dict[int, list[str]] = defaultdict(list)
        for path in self._images.get(name, []):
            own = [_fold(part) for part in reversed(Path(path).parts[len(self.root.parts) : -1])]
            shared = sum(takewhile(bool, map(str.__eq__, folders, own)))
            if foreign or shared == min(len(folders), len(own)):
                matches[shared].append(path)
        return matches[max(matches, default=0)]

    def _children(self, parent: str, name: str) -> list[str]:
        exact = os.path.join(parent, name)  # noqa: PTH118
        return [exact] if os.path.exists(exact) else self._entries(parent).get(_fold(name), [])  # noqa: PTH110

    @cached_property
    def _images(self) -> dict[str, list[str]]:
        images = defaultdict(list)
        for parent, folders, files in os.walk(self.root, followlinks=True):
            deeper = len(Path(parent).parts) - len(self.root.parts) < DEEPEST
            folders[:] = sorted(filter(is_visible, folders)) if deeper else []
            for name in sorted(filter(_is_image, files)):
                uploaded = re.sub(r"[^-\w.]", "", name.replace(" ", "_"))  # as Label Studio renames it
                for key in {*_keys(name), _fold(uploaded)}:
                    images[key].append(f"{parent}{os.sep}{name}")
        return images


def is_visible(name: str) -> bool:
    return not name.startswith(".") and name.lower() not in SYSTEM_NAMES


def _is_image(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES) and is_visible(name)


def _fold(name: str) -> str:
    return unicodedata.normalize("NFC", name).lower()


def _keys(name: str) -> list[str]:
    return [_fold(name), _fold(name.rpartition(".")[0])] if _is_image(name) else [_fold(name)]


def _entries(parent: str) -> dict[str, list[str]]:
    entries = defaultdict(list)
    for name in sorted(os.listdir(parent)) if os.path.isdir(parent) and os.access(parent, os.R_OK) else []:  # noqa: PTH112, PTH208
        for key in _keys(name):
            entries[key].append(os.path.join(parent, name))  # noqa: PTH118
    return entries
