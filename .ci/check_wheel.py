"""Build a wheel from the sdist, check that it holds every file, and run its CLI outside the checkout.

Run it with the development environment's Python. The wheel borrows that environment's libraries,
so nothing large is downloaded, but not its editable install of laplacer.
"""

import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import venv
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SHIPPED = {"src/laplacer/": "laplacer/", "configs/": "laplacer/configs/"}
COMMANDS = [
    "--help",
    "list",
    "place graph=inception_v3 cluster=4xV100-pcie budget.seconds=2 out=plan",
    "evaluate plan=plan cluster=4xA100-nvlink",
    "bench experiment=quick graphs=inception_v3 methods=[heft,random] seeds=1 workers=1 out=bench",
    "tables results=bench",
]


def output_of(*command: str | Path, cwd: Path = ROOT) -> str:
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    if result.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{result.stdout}{result.stderr}")
    return result.stdout


def build_wheel(scratch: Path) -> Path:
    """From a clean copy, because a stale egg-info would supply files that the settings leave out."""
    listed = output_of("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard").split("\0")
    sources = [name for name in listed if (ROOT / name).is_file()]
    for name in sources:
        (scratch / "source" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, scratch / "source" / name)
    output_of(sys.executable, "-m", "build", "--outdir", scratch, scratch / "source")  # sdist, then wheel
    (wheel,) = scratch.glob("*.whl")
    wanted = {
        name.replace(folder, package, 1)
        for name in sources
        for folder, package in SHIPPED.items()
        if name.startswith(folder)
    }
    with zipfile.ZipFile(wheel) as archive:
        if missing := sorted(wanted - set(archive.namelist())):
            sys.exit("\n  ".join(["The wheel lacks these. List them in pyproject.toml.", *missing]))
    print(f"{wheel.name} holds all {len(wanted)} files")
    return wheel


def install(wheel: Path, folder: Path) -> Path:
    venv.create(folder, symlinks=True)
    python = folder / "bin" / "python"
    output_of(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", "--no-index", wheel)
    # A folder named in a .pth file is searched, but its own .pth files (the editable install) are not run.
    (site,) = folder.glob("lib/python*/site-packages")
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib") + "\n")
    home = output_of(python, "-c", "import laplacer.configs as c; print(c.__file__)", cwd=folder)
    if not home.startswith(str(site)):
        sys.exit(f"laplacer was imported from {home.strip()}, and not from the wheel")
    return folder / "bin" / "laplacer"


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name).resolve()
        laplacer = install(build_wheel(scratch), scratch / "venv")
        for command in COMMANDS:
            output_of(laplacer, *command.split(), cwd=scratch)
            print(f"ran laplacer {command}")


if __name__ == "__main__":
    main()
