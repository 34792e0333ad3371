"""Where results come from: the command that remakes them, and the commit of laplacer's source."""

import os
import subprocess
import tomllib
from functools import cache
from pathlib import Path
from typing import NamedTuple

from laplacer import __version__

_MODIFIED = "+modified"
_GIT_SECONDS = 20


class Origin(NamedTuple):
    commands: tuple[str, ...] = ()
    source: str = ""  # whole sentences


@cache
def source_commit() -> str:
    """Empty unless laplacer runs from a checkout of itself."""
    return commit_of(Path(__file__).resolve().parents[3])


def commit_of(root: Path) -> str:
    """The commit of the checkout at `root`, marked if src/ or configs/ has changed since.

    It is empty if `root` is no checkout of laplacer, as when laplacer is installed in another project.
    """
    try:
        project = tomllib.loads((root / "pyproject.toml").read_text("utf-8"))["project"]["name"]
        if project != "laplacer" or not (root / ".git").exists():
            return ""
        commit = _git(root, "rev-parse", "HEAD")[:10]
        return commit + _MODIFIED * bool(_git(root, "status", "--porcelain", "--", "src", "configs"))
    except (OSError, ValueError, KeyError, subprocess.SubprocessError):
        return ""


def _git(root: Path, *arguments: str) -> str:
    # Inside a git hook, these variables point at the hook's repository.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    command = ["git", "--no-optional-locks", "-C", str(root), *arguments]
    return subprocess.check_output(
        command, env=environment, stderr=subprocess.DEVNULL, text=True, timeout=_GIT_SECONDS
    ).strip()


def source_name() -> str:
    """Such as "laplacer 0.2.0 at commit 400b654a1c"."""
    return f"laplacer {__version__}" + (f" at commit {source_commit()}" if source_commit() else "")


def origin_of(command: str, source: str) -> Origin:
    """The origin of results that one command made in one go."""
    return Origin((command,) if command else (), source and f"Source: {source}.")
