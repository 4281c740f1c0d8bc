"""Checkpoints: the learned tensors, and what is needed to use them. See docs/researchers/outputs.md."""

import io
import re
import zipfile
from dataclasses import dataclass, field, fields, replace
from hashlib import sha256
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor

from coopkit.engine.classes import Classes
from coopkit.engine.method import Method, code_digest
from coopkit.engine.outline import Outline, is_plain
from coopkit.utils.config import Settings, without_retired
from coopkit.utils.errors import ModelError
from coopkit.utils.files import atomic_write, read_text

FORMAT = 2
POINTER = "checkpoint"  # written beside the checkpoints when training ends; holds the final model's file name
BEST = "model-best.pth.tar"
DOS_FOLDER = 0x10  # the directory flag among a zip entry's attributes
OWN_CLASSES = (
    "learned parameters for each of its training classes, so it cannot score others. "
    "Evaluate it on the classes that it was trained on."
)


def file_name(epoch: int) -> str:
    return f"model.pth.tar-{epoch}"


@dataclass(frozen=True)
class Checkpoint:
    state_dict: dict[str, Tensor]
    epoch: int
    settings: Settings
    backbone: str  # the backbone's fingerprint
    classnames: list[str]
    template: str
    descriptions: list[list[str]]
    val_result: float | None = None
    # The remaining fields were added in format 2.
    outline: Outline = field(default_factory=dict)
    code: str = ""
    class_features: Tensor | None = None
    trained_on: list[str] | None = None
    extras: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, method: Method, settings: Settings, epoch: int, val_result: float | None = None) -> "Checkpoint":
        state = {name: tensor.to("cpu", copy=True) for name, tensor in method.state_dict().items()}
        classes = method.classes
        descriptions = [list(texts) for texts in classes.descriptions]
        words = (list(classes.names), classes.template, descriptions)
        code = code_digest(type(method))
        return cls(state, epoch, settings, method.backbone.fingerprint, *words, val_result, method.outline(), code)

    @classmethod
    def from_content(cls, content: Any, path: Path) -> "Checkpoint":
        version, names = _take_format(content, path), [f.name for f in fields(cls)]
        names = names[: names.index("outline")] if version == 1 else names
        if content.keys() != set(names) or not (saved := cls(**content))._is_well_formed():
            raise ModelError(f"{path} is not a model checkpoint. Give the output folder of a training run.")
        return replace(saved, settings=without_retired(saved.settings))

    def _is_well_formed(self) -> bool:
        return (
            are_named_tensors(self.state_dict)
            and isinstance(self.settings, dict)
            and {"TRAINER.NAME", "DATASET.NAME", "MODEL.BACKBONE.NAME"} <= self.settings.keys()
            and isinstance(self.classnames, list)
            and isinstance(self.descriptions, list)
            and len(self.descriptions) in (0, len(self.classnames))
            and isinstance(self.outline, dict)
            and isinstance(self.class_features, Tensor | None)
            and isinstance(self.trained_on, list | None)
            and isinstance(self.extras, dict)
        )

    def save(self, path: Path) -> None:
        if not is_plain(self.extras, (Tensor,)):
            raise ModelError(f"Cannot save {path}: its extras must be tensors and plain data, or it would not load.")
        save_tensors(path, vars(self))

    def digest(self) -> str:
        return digest_of_tensors(self.state_dict)

    def describe(self, classes: Classes, settings: Settings) -> Classes:
        """Give `classes` the saved descriptions, if the dataset is the training one and no description file is set."""
        elsewhere = self.settings["DATASET.NAME"] != settings["DATASET.NAME"]
        if settings["DATASET.DESCRIPTIONS"] or elsewhere or not self.descriptions:
            return classes
        own = dict(zip(self.classnames, self.descriptions, strict=True))
        shipped = classes.descriptions or [[]] * len(classes)
        return replace(
            classes, descriptions=[own.get(n, texts) for n, texts in zip(classes.names, shipped, strict=True)]
        )

    def load_into(self, method: Method, source: str | Path) -> None:
        """Load every tensor into `method`, or raise an error that explains the mismatch."""
        trainer = self.settings["TRAINER.NAME"]
        if trainer != type(method).__name__:
            raise ModelError(
                f"{source} holds a {trainer} model, not a {type(method).__name__}. Pass --trainer {trainer}."
            )
        if self.backbone != method.backbone.fingerprint:
            raise ModelError(
                f"{source} was trained on other CLIP weights ({self.settings['MODEL.BACKBONE.NAME']}). "
                "Give those as MODEL.BACKBONE.NAME."
            )
        if method.class_specific and self.classnames != list(method.classes.names):
            raise ModelError(f"{source} {OWN_CLASSES}")
        state, fix = self.state_dict, "Use the TRAINER keys that it was trained with."
        try:
            method.rebuild(self.outline, state)
            # `carried_over` may assume that all keys are present. If they are not, `check_shapes` reports it.
            if state.keys() == method.state_dict().keys():
                state = method.carried_over(state, self.classnames)
                method.rebuild(self.outline, state)  # `carried_over` may have dropped rows
        except (AttributeError, LookupError, RuntimeError, TypeError) as error:
            raise ModelError(f"The tensors of {source} do not fit its classes or these settings. {fix}") from error
        check_shapes(state, method.state_dict(), source, fix)
        if wrong := [name for name, tensor in state.items() if tensor.isnan().any()]:
            raise ModelError(f"The tensor {wrong[0]} of {source} holds NaN. Use an earlier checkpoint.")
        method.load_state_dict(state)


def are_named_tensors(state: Any) -> bool:
    return isinstance(state, dict) and all(isinstance(name, str) and torch.is_tensor(t) for name, t in state.items())


def check_shapes(saved: dict[str, Tensor], needed: dict[str, Tensor], source: str | Path, fix: str) -> None:
    found, wanted = ({name: list(tensor.shape) for name, tensor in state.items()} for state in (saved, needed))
    if wrong := sorted(name for name in wanted | found if wanted.get(name) != found.get(name)):
        raise ModelError(
            f"{source} does not fit these settings: its tensor {wrong[0]} is {found.get(wrong[0], 'missing')}, "
            f"and should be {wanted.get(wrong[0], 'absent')}. {fix}"
        )


def digest_of_tensors(tensors: dict[str, Tensor]) -> str:
    digest = sha256()
    for name, tensor in sorted(tensors.items()):
        digest.update(name.encode() + tensor.contiguous().view(-1).view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()[:16]


def save_tensors(path: Path, content: dict[str, Any]) -> None:
    write_pickle(path, {"format": FORMAT, **content})


def write_pickle(path: Path, content: Any) -> None:
    buffer = io.BytesIO()  # torch.save would report a full disk as an internal error
    torch.save(content, buffer)
    with atomic_write(path) as file:
        file.write(buffer.getbuffer())


def unpickle(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            _verify_checksums(file)
            file.seek(0)
            return torch.load(file, map_location="cpu", weights_only=True)
    except PermissionError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from error
    except Exception as error:  # a damaged archive or pickle fails in many ways
        if refused := re.search(r"GLOBAL ([\w.]{1,200})", str(error)):
            raise ModelError(
                f"Cannot load {path}: it refers to {refused[1]}, and loading that could run code. "
                "Use a checkpoint that holds tensors and plain data only."
            ) from error
        raise ModelError(
            f"Cannot load {path}: it is cut short, damaged or not a coopkit file ({type(error).__name__}). "
            "Restore it from a copy, or remove it and train again."
        ) from error


def _verify_checksums(file: BinaryIO) -> None:
    """Verify the CRC-32 of each entry in the zip archive.

    torch writes these checksums but never checks them, so it would load corrupted weights.
    """
    if file.read(4) != b"PK\x03\x04":  # files from torch before 1.6 are not zip archives and have no checksums
        return
    with zipfile.ZipFile(file) as archive:
        parts = archive.infolist()
        if any(part.external_attr & DOS_FOLDER and not part.is_dir() for part in parts):
            raise zipfile.BadZipFile  # torch would skip that entry and leave its tensor uninitialised
        if any(part.CRC for part in parts) and archive.testzip():  # torch can be configured not to write checksums
            raise zipfile.BadZipFile


def load_tensors(path: Path) -> dict[str, Any]:
    _take_format(content := unpickle(path), path)
    return content


def _take_format(content: Any, path: Path) -> int:
    if not isinstance(content, dict) or not isinstance(content.get("format"), int):
        raise ModelError(f"{path} is not a coopkit checkpoint. Give the output folder of a training run.")
    if (version := content.pop("format")) > FORMAT:
        raise ModelError(f"{path} has format {version}, and this coopkit reads up to {FORMAT}. Upgrade coopkit.")
    return version


def read_checkpoint(path: Path) -> Checkpoint:
    return Checkpoint.from_content(unpickle(path), path)


def find_checkpoint(model_dir: str | Path, epoch: int = 0) -> Path:
    """Return the checkpoint of `epoch` in a run's folder, or the final model for 0. A file path is returned as is."""
    folder = Path(model_dir).expanduser()
    if folder.is_file():
        return folder
    if not folder.is_dir():
        raise ModelError(f"The model folder {folder} does not exist. Give the --output-dir of a training run.")
    wanted = file_name(epoch) if epoch else POINTER
    found = [*folder.glob(wanted), *folder.glob(f"*/{wanted}")]
    if len(found) == 1:
        if not epoch and found[0].with_name(BEST).is_file():  # CoOp's pointer file names the last file saved
            return found[0].with_name(BEST)
        path = found[0] if epoch else found[0].with_name(Path(read_text(found[0]).strip()).name)
        if not path.is_file():
            raise ModelError(f"The final model {path} is missing. Restore it, or train again.")
        return path
    saved = sorted(str(path.relative_to(folder)) for path in folder.glob("*/model*.pth.tar*"))
    if not saved:
        raise ModelError(f"{folder} holds no checkpoint. Give the --output-dir of a training run, and let that finish.")
    missing = f"no checkpoint of epoch {epoch}" if epoch else "no single final model"
    raise ModelError(
        f"{folder} has {missing}. Let its training finish, or choose with --load-epoch: {', '.join(saved)}."
    )
