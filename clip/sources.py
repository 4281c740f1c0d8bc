"""Finding a backbone's files, on disk or on the Hugging Face hub."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from coopkit.clip.architecture import OtherArchitecture, has_key, read_architecture
from coopkit.clip.hub import cached, fetch, revision_of
from coopkit.utils.errors import ModelError, unknown_name

DEFAULT_BACKBONE = "ViT-B/16"
BACKBONES = {
    "ViT-B/16": "timm/vit_base_patch16_clip_224.openai",
    "ViT-B/32": "timm/vit_base_patch32_clip_224.openai",
    "ViT-L/14": "timm/vit_large_patch14_clip_224.openai",
    "ViT-L/14@336px": "timm/vit_large_patch14_clip_336.openai",
    "RN50": "timm/resnet50_clip.openai",
    "RN101": "timm/resnet101_clip.openai",
}
TOKENIZER = "tokenizer.json"
WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt")

Find = Callable[..., Path | None]  # returns the first of the given file names that exists


@dataclass(frozen=True)
class Layout:
    config: str
    weights: tuple[str, ...]
    preprocessing: tuple[str, ...] = ()

    def find_config(self, find: Find) -> Path | None:
        """Find this layout's config. timm and others also use the name config.json, so its content is checked."""
        file = find(self.config)
        return file if file and (self is OPEN_CLIP or has_key(file, "model_type")) else None


OPEN_CLIP = Layout("open_clip_config.json", ("open_clip_model.safetensors", "open_clip_pytorch_model.bin"))
TRANSFORMERS = Layout(
    "config.json", ("model.safetensors", "pytorch_model.bin"), ("processor_config.json", "preprocessor_config.json")
)
LAYOUTS = (OPEN_CLIP, TRANSFORMERS)
SHARDED = tuple(f"{name}.index.json" for name in TRANSFORMERS.weights)


@dataclass(frozen=True)
class Files:
    """Only the weights are certain to exist. `read_weights` decides whether it needs the other files."""

    weights: Path
    config: Path | None = None
    tokenizer: Path | None = None
    preprocessing: Path | None = None


def is_local(name: str) -> bool:
    return bool(name) and name not in BACKBONES and Path(name).expanduser().exists()


def find_files(name: str) -> Files:
    """`name` is one of `BACKBONES`, a local file or folder, or a repository id."""
    if is_local(name):
        return _on_disk(Path(name).expanduser())
    if name.startswith((".", "/", "~")) or name.endswith(WEIGHT_SUFFIXES):
        raise ModelError(f"The backbone {name} does not exist. Check the path.")
    if name not in BACKBONES and (name.count("/") != 1 or name.lower().startswith("vit-")):
        raise ModelError(f"{unknown_name('backbone', name, BACKBONES)} No such file or folder exists either.")
    return _on_hub(BACKBONES.get(name, name))


def stamp_of(files: Iterable[Path]) -> str:
    """Return a string that changes whenever one of the files changes."""
    return repr([(str(file.resolve()), file.stat().st_size, file.stat().st_mtime_ns) for file in files])


def standard_tokenizer() -> Path:
    """The tokenizer that all of OpenAI's CLIPs share, and that open_clip uses unless a config names another."""
    if file := _cached_tokenizer() or fetch(BACKBONES[DEFAULT_BACKBONE], TOKENIZER):
        return file
    raise ModelError(f"The weights have no tokenizer. Put CLIP's {TOKENIZER} beside them.")


def find_in(folder: Path, *names: str) -> Path | None:
    return next((folder / name for name in names if (folder / name).is_file()), None)


def _on_disk(path: Path) -> Files:
    find = partial(find_in, path if path.is_dir() else path.parent)
    usual = [name for layout in LAYOUTS for name in layout.weights]
    weights = find(*usual) if path.is_dir() else path
    if not find(OPEN_CLIP.config) and (path.is_dir() or path.name in TRANSFORMERS.weights):
        _leave_to_library(find(TRANSFORMERS.config), sharded=bool(find(*SHARDED)) and not weights)
    if weights is None:
        raise ModelError(f"The folder {path} holds none of {', '.join(usual)}. Give the weights file itself.")
    layouts = sorted(LAYOUTS, key=lambda layout: weights.name not in layout.weights)
    return _with_companions(weights, next((layout for layout in layouts if layout.find_config(find)), layouts[0]), find)


def _on_hub(repository: str) -> Files:
    """Find a repository's files. A layout with cached weights is tried first, so runs start fast and work offline."""
    if cached(repository, *SHARDED) and not cached(repository, *OPEN_CLIP.weights, *TRANSFORMERS.weights):
        _leave_to_library(cached(repository, TRANSFORMERS.config), sharded=True)
    for layout in sorted(LAYOUTS, key=lambda layout: not cached(repository, *layout.weights)):
        known = cached(repository, *layout.weights)
        find = partial(_beside, repository, known) if known else partial(fetch, repository)
        try:
            config = layout.find_config(find)
        except ModelError:  # a cached timm model can still load when the hub cannot be asked for open_clip's files
            if repository not in BACKBONES.values() and cached(repository, *TRANSFORMERS.weights):
                _leave_to_library(cached(repository, TRANSFORMERS.config))
            raise
        if config:
            read_architecture(config)  # reject an unsupported model before downloading its weights
            if weights := find(*layout.weights):
                return _with_companions(weights, layout, partial(_beside, repository, weights))
    _leave_to_library(cached(repository, TRANSFORMERS.config), sharded=True)
    raise ModelError(
        f"The repository {repository} holds no model with a config and weights in the layout of transformers, "
        "open_clip or timm. Choose another."
    )


def _leave_to_library(config: Path | None, sharded: bool = False) -> None:
    """Raise `OtherArchitecture` for a timm config or a sharded transformers model, so that its library loads it."""
    if config and (has_key(config, "architecture", "pretrained_cfg") or (sharded and has_key(config, "model_type"))):
        raise OtherArchitecture(f"The backbone of {config} is not a CLIP with its weights in one file.", config)


def _beside(repository: str, weights: Path, *names: str) -> Path | None:
    """Fetch a file from the same revision as `weights`.

    open_clip caches OpenAI's weights without a tokenizer, so the cached tokenizer of any OpenAI model is reused.
    """
    shared = names == (TOKENIZER,) and repository in BACKBONES.values()
    return (_cached_tokenizer(repository) if shared else None) or fetch(
        repository, *names, revision=revision_of(weights)
    )


def _cached_tokenizer(*first: str) -> Path | None:
    return next(filter(None, (cached(repository, TOKENIZER) for repository in (*first, *BACKBONES.values()))), None)


def _with_companions(weights: Path, layout: Layout, find: Find) -> Files:
    preprocessing = find(*layout.preprocessing)
    # An older processor_config.json has no image settings.
    if preprocessing and not has_key(preprocessing, "image_processor", "image_mean", "size"):
        preprocessing = find(layout.preprocessing[-1])
    return Files(weights, layout.find_config(find), find(TOKENIZER), preprocessing)
