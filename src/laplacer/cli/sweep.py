"""`place --multirun`: skipping the jobs that have finished, and gathering one results.csv.

A job's number changes with the sweep's values. So what has finished is kept in `jobs/` by its content, and
a numbered folder is filled from there.
"""

import hashlib
import json
import tempfile
import time
import warnings
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig

from laplacer import __version__
from laplacer.cli.command import Command, Task
from laplacer.cli.config_file import recorded_keys
from laplacer.cli.folders import OutputFolder
from laplacer.cli.manifest import checksum
from laplacer.cli.place import Config, Job
from laplacer.cli.plan_folder import PLAN, clear, holds
from laplacer.cli.sweep_rows import JobRow, labelled_rows
from laplacer.cli.terminal import show
from laplacer.errors import LaplacerError, NoFitError
from laplacer.experiments.cases import problem_columns, problem_fingerprint
from laplacer.experiments.fingerprints import code_fingerprint
from laplacer.experiments.jobs import reason_of
from laplacer.experiments.measure import Outcome, failure, origin_columns, plan_columns
from laplacer.experiments.results import RESULTS_FILE, write_results
from laplacer.interrupts import interrupts_deferred, is_stopping
from laplacer.problem.files import Record, as_path, read_json, to_json, validate, write_atomic
from laplacer.problem.plan import load_plan

JOBS = "jobs"  # no name in it has `.json`, which `warm_start` would warn of


class _Finished(Record):
    outcome: Outcome
    plan: str = ""  # the checksum of its file
    no_fit: str = ""  # why there is none


def sweep(command: Command, folder: Path) -> None:
    """However the sweep ends, results.csv has a row for each job that it got to the end of."""
    jobs = OutputFolder(str(folder / JOBS)).path.absolute()
    jobs.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".rows-", dir=jobs, ignore_cleanup_errors=True) as rows:
        task = _SweptTask("place", own_folder=True, jobs=jobs, rows=Path(rows))
        try:
            command.sweep(task, folder=folder)
        finally:
            with interrupts_deferred():
                _gather(Path(rows), folder)


def _gather(rows: Path, folder: Path) -> None:
    found = [validate(JobRow, read_json(path)) for path in rows.glob("*.row")]
    if not found:
        return
    try:
        with OutputFolder(str(folder), [RESULTS_FILE]) as out:
            out.replace(lambda new: write_results(labelled_rows(found), new / RESULTS_FILE), [RESULTS_FILE])
    except LaplacerError as error:  # the plans are safe, and a script may have a results.csv of its own there
        warnings.warn(
            f"{error} Then run this again for {RESULTS_FILE}; no finished job is lost.", stacklevel=1
        )
        return
    with suppress(OSError):  # the terminal may have hung up
        show(f"Wrote {folder / RESULTS_FILE}, for `laplacer tables`")


@dataclass(kw_only=True)
class _SweptTask(Task):
    jobs: Path
    rows: Path  # where this sweep's jobs leave their rows; a launcher's jobs on other machines see it too

    def run(self, config: Config) -> None:
        try:
            job = Job(config)
            finished = self._finish(job)
        except BrokenPipeError:
            raise
        except Exception as error:
            if not is_stopping():
                self._leave_row(config, failure(reason_of(error)))
            raise
        self._leave_row(config, finished.outcome)
        if not finished.plan:
            raise NoFitError(finished.no_fit)

    def _finish(self, job: Job) -> _Finished:
        record, plan_file = self.jobs / f"{_key(job)}.job", job.out.path / PLAN
        finished = self._read(record)
        if finished and finished.plan and holds(job.out.path, finished.plan, job.config.report):
            show(f"Skipped: {plan_file} is finished.")
            return finished
        self._keep(plan_file)  # another job's, which is about to be replaced
        with job.out:
            if finished is None:
                finished = self._search(job, record)
            elif finished.plan:
                show("Skipped: an earlier sweep finished this job.")
                job.save(load_plan(self._plan_path(finished.plan)))
            if not finished.plan:
                clear(job.out)
            else:
                job.report()
        return finished

    def _search(self, job: Job, record: Path) -> _Finished:
        facts = problem_columns(job.graph, job.cluster) | origin_columns()
        facts["fingerprint"] = problem_fingerprint(job.graph, job.cluster)[:16]
        began = time.perf_counter()
        try:
            plan = job.search()
        except NoFitError as error:
            if is_stopping():
                raise
            outcome = facts | {"fits": False, "search_seconds": time.perf_counter() - began}
            finished = _Finished(outcome=outcome, no_fit=str(error))
        else:
            if plan.interrupted:  # a search that was cut short is saved, but is no result
                job.report()
                raise KeyboardInterrupt
            outcome = facts | plan_columns(plan, job.graph) | {"ops": len(plan.op_names)}
            finished = _Finished(outcome=outcome, plan=self._keep(job.out.path / PLAN))
        write_atomic(record, to_json(finished.model_dump()))
        return finished

    def _read(self, record: Path) -> _Finished | None:
        """None where a file is missing or damaged, so that the job runs again."""
        with suppress(LaplacerError):
            finished = validate(_Finished, read_json(record))
            if finished.no_fit or checksum(self._plan_path(finished.plan)) == finished.plan != "":
                return finished
        return None

    def _plan_path(self, found: str) -> Path:
        return self.jobs / f"{found[:24]}.plan"

    def _keep(self, plan_file: Path) -> str:
        """Copy a plan, if there is one, to `jobs`. Returns its checksum."""
        if (found := checksum(plan_file)) and checksum(self._plan_path(found)) != found:
            write_atomic(self._plan_path(found), plan_file.read_bytes())
        return found

    def _leave_row(self, config: Config, outcome: Outcome) -> None:
        hydra = HydraConfig.get()
        row = JobRow(
            number=hydra.job.num,
            overrides=list(hydra.overrides.task),
            choices={name: hydra.runtime.choices.get(name) for name in ("placer", "cost_model")},
            keys=asdict(config),
            outcome=outcome,
        )
        write_atomic(self.rows / f"{row.number}.row", to_json(row.model_dump()))


def _key(job: Job) -> str:
    """Changes with anything that could change the plan's file."""
    config, graph, cluster = job.config, job.graph, job.cluster
    keys: dict[str, Any] = recorded_keys(config) | dict.fromkeys(("out", "report", "graph", "cluster"))
    starts = sorted(as_path(config.warm_start).rglob(PLAN)) if config.warm_start else []
    facts = [
        *(__version__, keys, code_fingerprint(config.placer, config.cost_model)),
        *(problem_fingerprint(graph, cluster), graph.name, dict(graph.info), cluster.to_dict()),
        [checksum(path) for path in starts],
    ]
    return hashlib.sha256(json.dumps(facts, sort_keys=True, default=repr).encode()).hexdigest()[:24]
