"""Where this machine keeps the models that probes were trained on. A probe file holds no local path."""

from contextlib import suppress
from pathlib import Path

from probe_monitor.files.atomic import replacing
from probe_monitor.files.locations import state_folder
from probe_monitor.probes.card import ModelIdentity


def without_path(model: ModelIdentity) -> ModelIdentity:
    """Name a local model `./<its folder's name>`, and note on this machine where that folder is."""
    folder = Path(model.name)
    if not folder.is_absolute():
        return model
    named = model.model_copy(update={"name": f"./{folder.name}"})
    # Without the note the probe still works, once the user names the folder.
    with suppress(OSError), replacing(_note(named)) as scratch:
        scratch.write_bytes(bytes(folder))
    return named


def find_model(model: ModelIdentity) -> str:
    """The folder that was noted for a card's model, if it is still there, or else the card's name."""
    note = _note(model)
    if not model.name.startswith("./") or not note.is_file():
        return model.name
    folder = note.read_text("utf-8")
    return folder if Path(folder).is_dir() else model.name


def _note(model: ModelIdentity) -> Path:
    name = Path(f"{model.fingerprint}-{Path(model.name).name}").name
    return state_folder() / "models" / name
