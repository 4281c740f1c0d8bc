"""Finding a backbone's files, on disk or on the Hugging Face hub."""

from dataclasses import dataclass
from pathlib import Path

from coopkit.utils.errors import ModelError, unknown_name

DEFAULT_BACKBONE = "ViT-B/16"
BACKBONES = {
    "ViT-B/16": "timm/vit_base_patch16_clip_224.openai",
    "ViT-B/32": "timm/vit_base_patch32_clip_224.openai",
    "ViT-L/14": "timm/vit_large_patch14_clip_224.openai",
    "ViT-L/14@336px": "timm/vit_large_patch14_clip_336.openai",
}
WEIGHTS, CONFIG, TOKENIZER = "open_clip_model.safetensors", "open_clip_config.json", "tokenizer.json"


@dataclass(frozen=True)
class Files:
    weights: Path
    config: Path
    tokenizer: Path


def is_local(name: str) -> bool:
    return name not in BACKBONES and Path(name).expanduser().exists()


def find_files(name: str) -> Files:
    """`name` is one of `BACKBONES`, a local file or folder, or a repository id."""
    if is_local(name):
        path = Path(name).expanduser()
        folder = path if path.is_dir() else path.parent
        files = Files(folder / WEIGHTS if path.is_dir() else path, folder / CONFIG, folder / TOKENIZER)
        if missing := [file.name for file in vars(files).values() if not file.is_file()]:
            raise ModelError(f"The backbone in {folder} lacks {' and '.join(missing)}. Copy that beside the weights.")
        return files
    if name not in BACKBONES and (name.count("/") != 1 or name.lower().startswith(("vit-", ".", "/", "~"))):
        raise ModelError(f"{unknown_name('backbone', name, BACKBONES)} No such file or folder exists either.")
    config, tokenizer, weights = (_fetch(BACKBONES.get(name, name), file) for file in (CONFIG, TOKENIZER, WEIGHTS))
    return Files(weights, config, tokenizer)


def _fetch(repository: str, file: str) -> Path:
    """A cached file is used without asking the hub, so that runs start fast and work offline."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    try:
        cached = try_to_load_from_cache(repository, file)
        return Path(cached if isinstance(cached, str) else hf_hub_download(repository, file))
    except Exception as error:  # the hub's client raises its HTTP library's errors as well as its own
        raise ModelError(
            f"Cannot fetch {file} of {repository} from huggingface.co ({type(error).__name__}). Check the name and the "
            "connection, or download the repository elsewhere and give its folder as MODEL.BACKBONE.NAME."
        ) from error
