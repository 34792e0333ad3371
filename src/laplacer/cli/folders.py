"""The folder that a verb writes to. Its files change together, and only those that laplacer wrote."""

import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Self, TypeVar

from laplacer.cli.manifest import MANIFEST, Manifest, checksum
from laplacer.cli.terminal import tell
from laplacer.errors import LaplacerError, escape_controls
from laplacer.interrupts import interrupts_deferred, is_stopping
from laplacer.problem.files import as_path, cannot_write

T = TypeVar("T")
_STAGING = ".laplacer-new-"
_POLL_SECONDS = 0.05
_LAST_WAIT_SECONDS = 1  # after a signal: enough for another run that is only saving


class OutputFolder:
    """Made before the work starts, so that it refuses now what would fail at the end. Nothing is created.

    `files` are the names that the verb will write. Of these, `inputs` are what the run was started from,
    and stay as they are; `revised` ones are replaced by a newer version of themselves, whoever wrote them.
    A name with a `*` stands for files whose names are known only when they are written.

        with OutputFolder("out", ["a.txt"]) as out:
            out.save(lambda folder: write_atomic(folder / "a.txt", work()), ["a.txt"])
    """

    def __init__(
        self, out: str, files: Sequence[str] = (), inputs: Collection[str] = (), revised: Collection[str] = ()
    ) -> None:
        self.path, self._label = as_path(out), f"out = {escape_controls(out)}"
        self._inputs = {name: checksum(self.path / name) for name in inputs}
        self._revised = {name: checksum(self.path / name) for name in revised}
        self._files = [name for name in files if name not in inputs]
        self._held: ExitStack | None = None
        try:
            nearest = next(one for one in (self.path, *self.path.parents) if os.path.lexists(one))
            with tempfile.TemporaryFile(dir=nearest) as probe:
                probe.write(b"a full disk still takes an empty file")
        except OSError as error:
            raise cannot_write(self._label, error) from None
        self._refuse_foreign(self._files)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._held:
            self._held.close()
        self._held = None

    def reserve(self) -> None:
        """Keep other runs out from now on, and not only from the first save."""
        self._lock()
        self._refuse_foreign(self._files)

    def save(self, write: Callable[[Path], T], names: Sequence[str]) -> T:
        """`replace`, for work that must not be lost. If it fails, the error says where the files went."""
        with interrupts_deferred():
            try:
                return self.replace(write, names)
            except LaplacerError as error:
                raise LaplacerError(f"{error} {self._rescue(write, names[0])}") from None

    def replace(self, write: Callable[[Path], T], names: Sequence[str]) -> T:
        """Let `write` fill an empty folder, then move `names` in. Those that it did not write are removed.

        The first name is the main file, which is never missing in between.
        """
        self._lock()
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(
                prefix=_STAGING, dir=self.path, ignore_cleanup_errors=True
            ) as staging:
                try:
                    result = write(Path(staging))
                    with interrupts_deferred():
                        self._commit(Path(staging), names)
                except LaplacerError as error:  # the user knows the files by their final names
                    raise LaplacerError(str(error).replace(staging, str(self.path))) from None
        except OSError as error:
            raise cannot_write(self._label, error) from None
        return result

    def _commit(self, staging: Path, names: Sequence[str]) -> None:
        """All old files go before any new one comes, so a kill leaves files of one run only."""
        names = _spelled_out(
            names, [*_listing(staging), *_listing(self.path), *Manifest.of(self.path).checksums]
        )
        spared = [name for name in names if self._inputs.get(name) == checksum(self.path / name)]
        new = {name: found for name in names if name not in spared and (found := checksum(staging / name))}
        before = self._refuse_foreign(new)
        old = {name: checksum(self.path / name) for name in names if self._owns(before, name)}
        # An empty entry marks a user's file, which could otherwise pass for laplacer's among these.
        before = before.updated({name: [] for name in spared if name not in old}, finished=True)
        old = {name: found for name, found in old.items() if name not in spared}
        both = {name: [one[name] for one in (old, new) if name in one] for name in old | new}
        before.updated(both, finished=False).save(staging / "begun")
        after = before.updated({name: [found] for name, found in new.items()}, finished=True)
        gone = [name for name in names if name not in new and not os.path.lexists(self.path / name)]
        after.without([*gone, *old.keys() - new.keys()]).save(staging / "ended")

        # Nothing below needs room on the disk.
        (staging / "begun").replace(self.path / MANIFEST)
        for name in old:
            if name != names[0] or name not in new:
                (self.path / name).unlink()
        for name in new:
            (staging / name).replace(self.path / name)
        (staging / "ended").replace(self.path / MANIFEST)

    def _owns(self, manifest: Manifest, name: str) -> bool:
        path = self.path / name
        return manifest.owns(path) or (
            bool(self._revised.get(name)) and self._revised[name] == checksum(path)
        )

    def _refuse_foreign(self, names: Collection[str]) -> Manifest:
        manifest = Manifest.of(self.path)
        for name in _spelled_out(names, manifest.checksums):
            if os.path.lexists(self.path / name) and not self._owns(manifest, name):
                if Manifest.of(self.path) != manifest or not os.path.lexists(self.path / name):
                    return self._refuse_foreign(names)  # another run is saving just now
                fault = f"laplacer did not write its {name}"
                if manifest.checksums.get(name):
                    fault = f"its {name} has changed since laplacer wrote it"
                raise LaplacerError(f"{self._label}: {fault}. Move or delete that, or choose another folder.")
        return manifest

    def _lock(self) -> None:
        if self._held is None:
            (held := ExitStack()).enter_context(sole_writer(self.path))
            self._held = held

    def _rescue(self, write: Callable[[Path], object], main: str) -> str:
        """All the files in a new folder beside this one, or else the main one in the temporary folder."""
        with suppress(LaplacerError, OSError), ExitStack() as undo:
            here = self.path.absolute().resolve()
            parent = here if Path.cwd().is_relative_to(here) else here.parent  # stay inside the project
            spare = tempfile.mkdtemp(prefix=f"{here.name[:100]}-kept-", dir=parent)
            undo.callback(shutil.rmtree, spare, ignore_errors=True)
            write(Path(spare))
            undo.pop_all()
            return f"The result was kept in {escape_controls(spare)} instead."
        with suppress(OSError), tempfile.TemporaryDirectory() as scratch:
            with suppress(LaplacerError, OSError):  # the main file may fit though the others do not
                write(Path(scratch))
            stem, _, suffix = main.partition(".")
            kept = Path(scratch).with_name(f"laplacer-{stem}-{Path(scratch).name}.{suffix}")
            Path(scratch, main).rename(kept)
            return f"Its {main} was kept as {escape_controls(str(kept))} instead."
        return "The temporary folder has no room either, so the result is lost."


def _listing(folder: Path) -> list[str]:
    return [path.name for path in folder.iterdir()]


def _spelled_out(names: Collection[str], known: Collection[str]) -> list[str]:
    """Each name with a `*` gives way to the known names that match it."""
    patterns = [name for name in names if "*" in name]
    matches = sorted({name for name in known if any(fnmatchcase(name, one) for one in patterns)})
    return [*(name for name in names if name not in patterns), *matches]


@contextmanager
def sole_writer(folder: Path) -> Iterator[None]:
    """Make the folder, and wait until no other command on this machine is writing to it."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        descriptor = None if sys.platform == "win32" else os.open(folder, os.O_RDONLY)
    except OSError as error:
        raise cannot_write(f"out = {folder}", error) from None
    if descriptor is None:
        yield
        return
    try:
        with suppress(OSError):  # some network file systems have no locks
            _wait_for_lock(descriptor, folder)
            for stale in folder.glob(f"{_STAGING}*"):  # of a run that was killed
                shutil.rmtree(stale, ignore_errors=True)
        yield
    finally:
        os.close(descriptor)


def _wait_for_lock(descriptor: int, folder: Path) -> None:
    """This polls, because signals are held back while a result is saved, and must still end the wait."""
    # The lock is on the folder itself, as in every release. `filelock.FileLock` can lock only a file, and its
    # `lock_descriptor` would replace just the call of `flock`.
    import fcntl

    began, name = None, escape_controls(str(folder))
    while True:
        with suppress(BlockingIOError):
            return fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if began is None:
            began = time.monotonic()
            tell(f"Waiting for another run that writes to {name}.")
        if is_stopping() and time.monotonic() - began > _LAST_WAIT_SECONDS:
            raise LaplacerError(f"out = {name}: another run is still writing there.")
        time.sleep(_POLL_SECONDS)
