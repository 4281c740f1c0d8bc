"""The record type of dataset items."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Datum:
    """One labelled image. Labels count from 0."""

    impath: str
    label: int
    domain: int = 0
    classname: str = ""
