"""Writing a folder that `from_pretrained` reads, from weights that are spread over the ranks."""

import re
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from laplacer.errors import LaplacerError
from laplacer.problem.files import PathLike, as_path, cannot_write
from laplacer.runtime.engines.checkpoints import together, whole_state
from laplacer.runtime.engines.engine import Engine

_WEIGHTS = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")


def save_pretrained(engine: Engine, folder: PathLike, options: Mapping[str, Any]) -> None:
    model: Any = engine.twin.model
    if not hasattr(model, "save_pretrained"):
        raise LaplacerError(
            f"{type(model).__name__} has no save_pretrained. Save placed.full_state_dict() instead."
        )
    folder, is_writer = as_path(folder), engine.mesh.rank == 0
    state = whole_state(engine, is_kept=is_writer)
    with together(engine, f"write {folder}"):
        if not is_writer:
            return
        try:
            folder.mkdir(parents=True, exist_ok=True)
            # Files are moved in once all are whole.
            with tempfile.TemporaryDirectory(prefix=".saving-", dir=folder) as scratch:
                model.save_pretrained(scratch, state_dict=state, **options)
                written = [file.relative_to(scratch) for file in Path(scratch).rglob("*") if file.is_file()]
                for file in written:
                    (folder / file).parent.mkdir(exist_ok=True)
                    (scratch / file).replace(folder / file)
            if any(_WEIGHTS.fullmatch(file.name) for file in written):
                for old in folder.iterdir():
                    if _WEIGHTS.fullmatch(old.name) and Path(old.name) not in written:
                        old.unlink()  # `from_pretrained` might take it for the new weights
        except OSError as error:
            raise cannot_write(folder, error) from None
