"""Install from a wheel and from a git URL, check that each has every file, and run outside the checkout.

Run it with the development environment's Python. The installs borrow that environment's libraries,
so nothing large is downloaded, but not its editable install of laplacer.
"""

import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SHIPPED = {"src/laplacer/": "laplacer/", "configs/": "laplacer/configs/"}
COMMANDS = [
    "--help",
    "list",
    "place graph=inception_v3 cluster=4xV100-pcie budget.seconds=2 out=plan",
    "evaluate plan=plan cluster=4xA100-nvlink",
    "place graph=llama7b training=true dtype=bfloat16 batch_size=32 cluster=4xA100 strategy=auto out=llama",
    "bench experiment=quick graphs=inception_v3 methods=[heft,random] seeds=1 workers=1 out=bench",
    "tables results=bench",
    "leaderboard export=true out=problems",
]


def output_of(*command: str | Path, cwd: Path) -> str:
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    if result.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{result.stdout}{result.stderr}")
    return result.stdout


def commit_copy(clone: Path) -> list[str]:
    """A clean copy, because a stale egg-info would supply files that the settings leave out."""
    listed = output_of("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    sources = [name for name in listed.split("\0") if (ROOT / name).is_file()]
    for name in sources:
        (clone / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, clone / name)
    for command in ("init", "add .", "-c user.name=check -c user.email= commit --no-gpg-sign -m copy"):
        output_of("git", *command.split(), cwd=clone)
    return sources


def install(url: str, folder: Path, sources: list[str]) -> Path:
    """Into a new environment. Returns its `laplacer` command."""
    venv.create(folder, symlinks=True)
    python, (site,) = folder / "bin" / "python", folder.glob("lib/python*/site-packages")
    output_of(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", url, cwd=folder)
    # A folder named in a .pth file is searched, but its own .pth files (the editable install) are not run.
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib") + "\n")
    home = output_of(python, "-c", "import laplacer.configs as c; print(c.__file__)", cwd=folder)
    if not home.startswith(str(site)):
        sys.exit(f"laplacer was imported from {home.strip()}, and not from {site}")
    missing = [
        name
        for name in sources
        for source, package in SHIPPED.items()
        if name.startswith(source) and not (site / name.replace(source, package, 1)).is_file()
    ]
    if missing:
        sys.exit("\n  ".join([f"{url} lacks these. List them in pyproject.toml.", *missing]))
    print(f"installed every file from {url}")
    return folder / "bin" / "laplacer"


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name).resolve()
        sources = commit_copy(clone := scratch / "clone")
        from_git = install(f"git+{clone.as_uri()}", scratch / "git", sources)
        output_of(from_git, "list", cwd=scratch)  # its files are the wheel's, so the jobs run only once
        output_of(sys.executable, "-m", "build", "--outdir", scratch, clone, cwd=scratch)  # sdist, then wheel
        (wheel,) = scratch.glob("*.whl")
        from_wheel = install(wheel.as_uri(), scratch / "wheel", sources)
        for command in COMMANDS:
            output_of(from_wheel, *command.split(), cwd=scratch)
            print(f"ran laplacer {command}")


if __name__ == "__main__":
    main()
