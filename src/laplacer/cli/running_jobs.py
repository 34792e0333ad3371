"""The running jobs of a sweep. A launcher kills its processes on a signal, so they are stopped first."""

import multiprocessing
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from laplacer.cli.terminal import tell

_POLL_SECONDS, _MOST_SECONDS = 0.05, 30


@dataclass(frozen=True)
class RunningJobs:
    """Each job keeps a file in `folder` that is named after its process."""

    folder: Path
    command_pid: int = field(default_factory=os.getpid)

    @contextmanager
    def entered(self) -> Iterator[None]:
        """Run one job. The folder is missing for a job on another machine, which its scheduler stops."""
        mark = self.folder / str(os.getpid())
        try:
            with suppress(OSError):
                mark.touch()
            if (self.folder / "stop").exists():
                raise KeyboardInterrupt
            yield
        except KeyboardInterrupt as stop:
            if str(stop) and os.getpid() != self.command_pid:  # the command will not wait for this error
                tell(f"laplacer: {stop}")
            raise
        finally:
            with suppress(OSError):
                mark.unlink()

    def stop(self) -> None:
        """Send SIGTERM to the jobs in this process's children, and wait while they save. Only once."""
        with suppress(OSError):
            (self.folder / "stop").touch(exist_ok=False)
            deadline = time.monotonic() + _MOST_SECONDS
            for process in self._busy():
                process.terminate()
            while self._busy() and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)

    def _busy(self) -> list[multiprocessing.process.BaseProcess]:
        return [one for one in multiprocessing.active_children() if (self.folder / str(one.pid)).exists()]
