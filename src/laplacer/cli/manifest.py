"""The manifest of an output folder: which files laplacer wrote there, and whether it finished."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Self

from pydantic import Field

from laplacer.cli.signatures import has_signature
from laplacer.errors import LaplacerError
from laplacer.problem.files import Record, check_version, located, read_json, to_json, validate, write_atomic
from laplacer.problem.files import checksum as checksum

MANIFEST = ".laplacer-manifest"
FORMAT, VERSION = "laplacer-manifest", 1


class Manifest(Record):
    """While a file is being replaced it is `unfinished`, and has the checksums of both versions."""

    checksums: dict[str, list[str]] = Field(default={})
    unfinished: list[str] = Field(default=[])

    @classmethod
    def of(cls, folder: Path) -> Self:
        """Empty if it is missing or damaged. Files are then told by their signatures."""
        try:
            data = read_json(path := folder / MANIFEST)
        except LaplacerError:
            return cls()
        with located(path):
            return validate(cls, check_version(data, FORMAT, VERSION))

    def save(self, path: Path) -> None:
        write_atomic(path, to_json({"format": FORMAT, "version": VERSION, **self.model_dump()}, indent=1))

    def owns(self, path: Path) -> bool:
        """Whether laplacer wrote this file, and nobody has changed it since."""
        if not (found := checksum(path)):
            return False
        return found in self.checksums[path.name] if path.name in self.checksums else has_signature(path)

    def updated(self, checksums: dict[str, list[str]], *, finished: bool) -> Self:
        others = [name for name in self.unfinished if name not in checksums]
        return type(self)(
            checksums=self.checksums | checksums, unfinished=others if finished else [*others, *checksums]
        )

    def without(self, names: Collection[str]) -> Self:
        kept = {name: found for name, found in self.checksums.items() if name not in names}
        return type(self)(checksums=kept, unfinished=[name for name in self.unfinished if name not in names])


@contextmanager
def reading_one_run(path: Path) -> Iterator[None]:
    """Refuse unless `path`, and the files that were saved with it, stay whole while they are read inside.

    This takes no lock, since `bench` may hold the folder's for hours.
    """
    before = Manifest.of(path.parent)
    if path.name in before.unfinished:
        raise LaplacerError(
            f"{path}: a run is replacing this and the files beside it, or was killed while it did. "
            "Try again, and if this stays, repeat the command that wrote them."
        )
    try:
        yield
    finally:
        after = Manifest.of(path.parent)
        if path.name in after.unfinished or after.checksums.get(path.name) != before.checksums.get(path.name):
            raise LaplacerError(f"{path}: another run replaced it while it was read. Try again.")
