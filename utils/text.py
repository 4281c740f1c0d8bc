"""Keeping users' text as text, in terminals and spreadsheets."""

import re


def printable(text: str, keep: str = "") -> str:
    """With escapes in the place of what would steer a terminal, or cannot be encoded, apart from `keep`."""
    return re.sub(
        "[\0-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]",
        lambda m: m[0] if m[0] in keep else ascii(m[0])[1:-1],
        text,
    )


def spreadsheet_text(text: str) -> str:
    """With an apostrophe before what could be taken for a formula, also where cells are split at semicolons."""
    if re.fullmatch(r"[+-]\d+(\.\d+)?", text):
        return text
    return re.sub(r"""(^|;)(?=[\s"]*[=+\-@])""", r"\1'", printable(text))
