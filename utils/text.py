"""Escaping users' text for terminals, spreadsheets and Markdown, and comparing names."""

import re
import sys
import unicodedata

# CLIP's tokenizer reads full-width letters and curly quotes as their plain forms. Invisible characters are removed.
_PLAIN = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)} | str.maketrans(
    "‘’“”_", "''\"\" ", "\u00ad\u200b\ufeff"
)


def name_key(name: str) -> str:
    """Return a key for comparing names that ignores letter case, spacing, underscores and a final full stop."""
    key = unicodedata.normalize("NFC", " ".join(name.translate(_PLAIN).split())).lower()
    return key.rstrip(". ") or key


def printable(text: str, keep: str = "") -> str:
    """Escape control characters and characters that cannot be encoded, except for those in `keep`."""
    return re.sub(
        "[\0-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]",
        lambda m: m[0] if m[0] in keep else ascii(m[0])[1:-1],
        text,
    )


def show(text: str) -> None:
    """Print lines that contain users' text, escaping any character that standard output cannot encode."""
    encoding = sys.stdout.encoding or "utf-8"
    print(printable(text, keep="\n").encode(encoding, "backslashreplace").decode(encoding))


def markdown_text(text: str) -> str:
    """Join the text into one line, and escape anything that Markdown could read as markup."""
    return re.sub(r"[\\`*|<>\[\]&#~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", printable(" ".join(text.split())))


def spreadsheet_text(text: str) -> str:
    """Put an apostrophe before anything that a spreadsheet could read as a formula, even after a semicolon."""
    if re.fullmatch(r"[+-]\d+(\.\d+)?", text):
        return text
    return re.sub(r"""(^|;)(?=[\s"]*[=+\-@])""", r"\1'", printable(text))
