"""Writing a self-contained HTML page. A page extends frame.html, and draws with the macros of widgets.html."""

import os
from contextlib import suppress
from pathlib import Path, PurePath, PurePosixPath, PureWindowsPath
from typing import Any

import jinja2

from coopkit.report import charts
from coopkit.utils.errors import RunError
from coopkit.utils.files import write_text
from coopkit.utils.logs import clock
from coopkit.utils.text import printable

MARK = b"<!-- coopkit report -->"  # in the first lines of frame.html
COLOURS = 8  # the classes c0 to c7 of page.css


def write_page(template: str, output: Path, **context: Any) -> None:
    """Render `template`, a file in this folder, to `output`. All text in `context` is escaped."""
    page = _environment().get_template(template).render(**context)
    check_replaceable(output)
    write_text(output, page)


def check_replaceable(output: Path) -> None:
    """Raise unless `output` is new or an earlier report. Call this before slow work too, to fail early."""
    if not os.path.lexists(output):
        return
    with suppress(OSError):
        if output.is_file():
            with output.open("rb") as file:
                if MARK in file.read(64):
                    return
    raise RunError(f"{output} exists and is not a coopkit report, so it was not replaced. Give another file name.")


def public(value: str) -> str:
    """Remove machine-specific details from a setting: keep only the last part of a path, and hide a URL."""
    if "://" in value:
        return "(an address)"
    paths = (path for path in (PurePosixPath(value), PureWindowsPath(value)) if path.is_absolute())
    return next((f"…/{path.name}" for path in paths), value)


def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "clock": clock,
        "public": public,
        "printable": printable,
        "number": lambda value: f"{value:,.0f}",
        "percent": lambda value: f"{value:.1f}",
        "short": lambda text: printable(text if len(text) <= 120 else f"{text[:119]}…"),
        "file_name": lambda path: "/".join(PurePath(path).parts[-2:]),
    }
    environment.globals["plot"] = {name: getattr(charts, name) for name in ("LEFT", "RIGHT", "BOTTOM")}
    return environment
