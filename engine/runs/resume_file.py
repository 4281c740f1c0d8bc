"""Makes training resumable without a run folder."""

from contextlib import suppress
from pathlib import Path

from coopkit.engine.loop.callbacks import Callbacks, State
from coopkit.engine.model.checkpoint import load_tensors, save_tensors
from coopkit.engine.runs.identity import Identity
from coopkit.utils.errors import RunError


class ResumeFile(Callbacks):
    """Keeps the state in one file, and refuses a file that another training or another program wrote."""

    def __init__(self, path: Path, identity: Identity) -> None:
        self.path, self.identity, self.name = path, identity, str(path)

    def load_state(self) -> State | None:
        if not self.path.exists():
            return None
        state = load_tensors(self.path)
        if not {"settings", "inputs"} <= state.keys():
            raise RunError(f"{self.path} is not a resume point, and would be overwritten. Choose another output name.")
        if differences := self.identity.differences(state["settings"], state["inputs"]):
            raise RunError(
                f"{self.path} holds an interrupted training run that differs in {', '.join(differences)}. "
                "Choose another output name, or delete that file."
            )
        return state

    def save_state(self, state: State) -> None:
        save_tensors(self.path, state | {"settings": self.identity.settings, "inputs": self.identity.inputs})

    def remove(self) -> None:
        """Remove the file once the model is saved, along with any partial file that a killed process left."""
        with suppress(OSError):
            for file in self.path.parent.iterdir():
                if file == self.path or (file.name.startswith(f".{self.path.name}.") and file.suffix == ".partial"):
                    file.unlink()
