"""The prompts that are sent to a generator."""

import re
from collections.abc import Sequence

CANDIDATES = "{candidates}"
PROMPT = "Options: {candidates}.\nWhat is in the image? Answer with one of the options, and nothing else."
CAPTION_PROMPT, CAPTION = "Describe the image briefly.", "A photo of a {}"  # for the decoding `caption`

ANSWER_MARK = "Answer:"
THINK_FIRST = f'\nBefore that, reason briefly about what you see. Then write "{ANSWER_MARK}" and the class name.'
NAME_ALONE = "Now give the class name alone."
THINK_OPEN, THINK_CLOSE = "<think>", "</think>"
_CONTROL_TOKEN_START = re.compile(r"<(?=[^\s<>]+>)|\[(?=/?[a-z]?[A-Z]+\])")


def spoken(name: str) -> str:
    """Return a class name as the generator reads and writes it.

    A space goes into anything shaped like a control token (<image>, [INST], [gMASK]), so it stays text on a server too.
    """
    return _CONTROL_TOKEN_START.sub(r"\g<0> ", " ".join(name.replace("_", " ").split())) or name


def question_text(template: str, labels: Sequence[str], probabilities: Sequence[float] | None = None) -> str:
    if probabilities is not None:
        labels = [f"{label} ({100 * p:.1f}%)" for label, p in zip(labels, probabilities, strict=True)]
    return template.replace(CANDIDATES, ", ".join(labels))


def after_thinking(reply: str) -> str:
    """Remove the thought that a reasoning model puts before its reply. An unfinished thought leaves nothing."""
    return reply.rpartition(THINK_CLOSE)[2].partition(THINK_OPEN)[0].strip()
