"""Starting a verb's jobs under Hydra, with its errors put in laplacer's words."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from copy import deepcopy
from dataclasses import dataclass, fields, replace
from importlib import import_module
from pathlib import Path
from typing import Any

from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException, OverrideParseException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict, read_write
from omegaconf.errors import OmegaConfBaseException

from laplacer.cli.folders import OutputFolder
from laplacer.cli.hydra_internals import PRIMARY, run_job, run_sweep
from laplacer.cli.quoting import quoted
from laplacer.cli.running_jobs import RunningJobs
from laplacer.cli.terminal import plain_messages
from laplacer.errors import LaplacerError
from laplacer.interrupts import before_interrupt, interrupts_noticed
from laplacer.problem.files import cannot_write

SWEEP_FILE = "multirun.yaml"  # Hydra writes it to the folder of a sweep


@dataclass
class Task:
    """What Hydra calls for each job. Launchers pickle it."""

    verb: str
    own_folder: bool = False
    running: RunningJobs | None = None

    def __call__(self, composed: DictConfig) -> Exception | None:
        """A refusal is returned: raised, it would be reported by Hydra, and hide the other jobs' refusals."""
        try:
            with in_our_words():
                config = as_object(composed)
            if self.own_folder and getattr(config, "out", None):
                config.out = _job_folder()
            # A launcher's job is a process of its own, which `main` has not set up.
            with (
                interrupts_noticed(),
                plain_messages(),
                self.running.entered() if self.running else nullcontext(),
            ):
                self.run(config)
        except (LaplacerError, BrokenPipeError) as error:
            return error
        return None

    def run(self, config: Any) -> None:
        import_module(f"laplacer.cli.{self.verb}").run(config)


@dataclass
class Command:
    """A parsed command line. A verb that defines `launch(command)` decides itself how to start it."""

    verb: str
    overrides: list[str]
    multirun: bool

    def compose(self) -> DictConfig:
        mode = RunMode.MULTIRUN if self.multirun else RunMode.RUN
        return _compose(self.overrides, mode)

    def compose_job(self) -> DictConfig:
        """The verb's own keys, as a job would get them."""
        composed = self.compose()
        HydraConfig.instance().set_config(composed)
        job = deepcopy(composed)
        with open_dict(job), read_write(job):
            del job["hydra"]
        return job

    def start(self) -> None:
        if self.multirun:
            self.sweep(Task(self.verb, own_folder=True))
        elif refusal := run_job(Task(self.verb), [*self.overrides, "hydra.mode=RUN"]):
            raise refusal

    def sweep_folder(self) -> Path | None:
        """`out`, unless an override moves the sweep. None if nothing names a folder."""
        try:
            out = self.compose_job().get("out")
        except OmegaConfBaseException:  # it names a key that is swept
            raise LaplacerError("out must be the same for all jobs of a sweep. Add out=<folder>.") from None
        folder = quoted(str(OutputFolder(out).path) if out else "")
        composed = _compose([f"hydra.sweep.dir={folder}", *self.overrides], RunMode.MULTIRUN)
        moved = str(composed.hydra.sweep.dir)
        return OutputFolder(moved, [SWEEP_FILE]).path if moved else None

    def sweep(self, task: Task, *more: str, folder: Path | None = None) -> None:
        """`folder` is `sweep_folder()`, for a caller that has it already."""
        with tempfile.TemporaryDirectory() as unwanted, tempfile.TemporaryDirectory() as marks:
            where = quoted(str(folder or self.sweep_folder() or unwanted))
            overrides = [*self.overrides, *more, f"hydra.sweep.dir={where}", "hydra.mode=MULTIRUN"]
            running = RunningJobs(Path(marks))
            try:
                with before_interrupt(running.stop):
                    batches = run_sweep(replace(task, running=running), overrides)
            except FileExistsError as error:  # a file stands where Hydra would make a job's folder
                raise cannot_write(error.filename, error) from None
        if not (jobs := [job for batch in batches or () for job in batch]):
            raise LaplacerError("the sweep holds no job. Give each swept key at least one value.")
        if failed := [f"  job {n}: {job.return_value}" for n, job in enumerate(jobs) if job.return_value]:
            raise LaplacerError("\n".join([f"{len(failed)} of {len(jobs)} jobs failed.", *failed]))


def _job_folder() -> str:
    """The folder of a sweep's running job. Hydra makes it absolute, so it is spelled again as `out` was."""
    hydra = HydraConfig.get()
    typed, absolute = Path(hydra.sweep.dir), Path(hydra.runtime.output_dir)
    if not absolute.is_relative_to(typed.resolve()):  # the job runs in another directory, say
        return str(absolute)
    return str(typed / absolute.relative_to(typed.resolve()))


def _compose(overrides: list[str], mode: RunMode) -> DictConfig:
    return GlobalHydra.instance().config_loader().load_configuration(PRIMARY, overrides, mode)


def as_object(composed: DictConfig) -> Any:
    """The verb's `Config`, filled in."""
    meanings = {entry.name: entry.metadata for entry in fields(OmegaConf.get_type(composed))}  # type: ignore[arg-type]
    for name, facts in meanings.items():
        if OmegaConf.is_missing(composed, name):
            raise LaplacerError(f"{name} is missing. Add {name}=...: {facts.get('help', 'see --help')}.")
    return OmegaConf.to_object(composed)


@contextmanager
def in_our_words() -> Iterator[None]:
    try:
        yield
    except OverrideParseException as error:
        raise LaplacerError(
            f"{error.override}: Hydra cannot read this. Quote an odd value twice: \"key='a value (1)'\"."
        ) from None
    except (HydraException, OmegaConfBaseException) as error:
        cause = error.__cause__ if isinstance(error.__cause__, OmegaConfBaseException) else error
        reason = str(cause).split("\n    full_key")[0].strip()
        if place := getattr(cause, "full_key", None):
            reason = f"{place}: {reason}. `--help` tells what each key takes."
        raise LaplacerError(reason) from None
