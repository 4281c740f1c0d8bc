"""Where a generator is loaded from.

Given a repository's name, transformers asks the hub about every file, cached or not, and waits for minutes if no
answer comes. Given a folder it asks nothing, but takes a file that a stopped download left out for one that the
repository lacks.
"""

from contextlib import suppress
from pathlib import Path

from coopkit.clip.hub import cached, check_connection, fetch, revision_of
from coopkit.utils.errors import ModelError
from coopkit.utils.files import read_json

# A model has one file from each group.
WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
NEEDED = (("config.json",), ("tokenizer_config.json",), ("tokenizer.json", "tokenizer.model", "merges.txt"))
USUAL = (
    ("generation_config.json",),
    ("preprocessor_config.json",),
    ("processor_config.json",),
    ("chat_template.jinja", "chat_template.json"),
)
PATIENCE = 3.0  # seconds to wait for the hub to say whether an optional file exists


def find_generator(name: str) -> str:
    """Return a folder, which may be in the hub's cache, or else the name of a repository that can be downloaded."""
    if Path(name).expanduser().exists():
        return str(Path(name).expanduser())
    if name.startswith((".", "/", "~")):
        raise ModelError(f"The generator {name} does not exist. Check the path.")
    weights = cached(name, *WEIGHTS)
    missing = _missing(weights) if weights else [WEIGHTS[0]]
    if missing or not weights:
        check_connection(name, missing[0])
        fetch(name, *USUAL[0])  # transformers would leave it for last, when the download already looks whole
        return name
    with suppress(ModelError):
        for group in USUAL:
            fetch(name, *group, revision=revision_of(weights), patience=PATIENCE)
    return str(weights.parent)


def _missing(weights: Path) -> list[str]:
    shards = sorted(set(read_json(weights)["weight_map"].values())) if weights.suffix == ".json" else []
    groups = [*NEEDED, *((shard,) for shard in shards)]
    return [group[0] for group in groups if not any((weights.parent / name).is_file() for name in group)]
