"""Finding the problem that a plan is for, and simulating the plan again."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from laplacer.cost import Simulator
from laplacer.datasets.entries import ENTRY_FILE, Result
from laplacer.datasets.problems import Problem, all_problems, problems_of
from laplacer.errors import LaplacerError, NoFitError
from laplacer.problem import Plan, load_plan
from laplacer.problem.files import is_json

# What laplacer itself writes beside plans.
_NO_PLANS = ("graph.json.gz", "trace.json", "environment.json", ENTRY_FILE)


def score(plan: Plan, problem: Problem, file: str) -> Result:
    """Simulate the plan again. Only its search time and evaluations are taken on trust."""
    known: dict[str, object] = {"problem": problem.name, "seed": plan.seed, "file": file}
    evaluations = plan.evaluations if 0 < plan.evaluations < 2**63 else None
    known |= {"search_seconds": plan.search_seconds or None, "evaluations": evaluations}
    try:
        return Result.model_validate(known | {"status": "solved", "step_time": _step_time(plan, problem)})
    except LaplacerError as error:
        status = "no fit" if isinstance(error, NoFitError) else "invalid"
        return Result.model_validate(known | {"status": status, "reason": str(error)})


def _step_time(plan: Plan, problem: Problem) -> float:
    if plan.microbatches != problem.microbatches:
        raise LaplacerError(
            f"the plan has microbatches = {plan.microbatches}. "
            f"Place this problem with microbatches={problem.microbatches}."
        )
    if len(plan.replica_devices or ()) > 1:
        raise LaplacerError("the plan has replicas, and the problems have none. Place it with replicas=1.")
    return Simulator(problem.graph, problem.cluster).plan(*plan.resolve(problem.graph)).step_time


def score_folder(folder: Path, split: str, version: int, seeds: int, skipped: Path) -> list[Result]:
    """A result for each plan file at any depth, apart from those under `skipped`."""
    if not folder.is_dir():
        raise LaplacerError(f"plans = {folder} is no folder. Give the one that holds the plans' files.")
    problems = problems_of(split, version)
    results = [_score_file(folder, file, problems, version) for file in _plan_files(folder, skipped)]
    counts = Counter(result.problem for result in results if result.problem)
    if not counts:
        example = f" For one, {results[0].file}: {results[0].reason}" if results else ""
        raise LaplacerError(
            f"plans = {folder} holds no plan for a problem of the {split} split. Give another folder or "
            f"split; a plan's file ends in .json or .json.gz.{example}"
        )
    name, most = counts.most_common(1)[0]
    if most > seeds:  # to take the best would reward a budget that the table does not show
        first, second, *_ = (result.file for result in results if result.problem == name)
        raise LaplacerError(
            f"plans = {folder} holds {most} plans for {name}, such as {first} and {second}. "
            f"Keep {seeds}, or add seeds={most} to average that many for every problem."
        )
    return results


def _plan_files(folder: Path, skipped: Path) -> list[Path]:
    """Relative to the folder."""
    root, skipped = folder.resolve(), skipped.resolve()
    return sorted(
        path.relative_to(root)
        for path in root.rglob("*")
        if is_json(path)
        and (path.is_file() or not path.exists())  # a broken link is reported
        and not any(path.name == name or path.name.endswith(f".{name}") for name in _NO_PLANS)
        and not any(part.startswith(".") for part in path.relative_to(root).parts)
        and (root.is_relative_to(skipped) or not path.is_relative_to(skipped))
    )


def _score_file(folder: Path, file: Path, problems: Sequence[Problem], version: int) -> Result:
    try:
        plan = load_plan(folder / file)
    except LaplacerError as error:
        return Result(status="damaged", file=str(file), reason=str(error).removeprefix(f"{folder / file}: "))
    if problem := _problem_for(plan, file, problems):
        return score(plan, problem, str(file))
    other = all_problems(version).get(plan.cluster_name)
    if other and other.split != problems[0].split:
        reason = f"it is for {other.name}. Score it with split={other.split}."
    elif plan.graph_fingerprint and plan.cluster_fingerprint:
        reason = "no problem of the split has its graph and its cluster. Place the problem's own two."
    else:
        reason = (
            "it lacks a fingerprint, and no problem that it agrees with has its name. Name it PROBLEM.json."
        )
    return Result(status="foreign", file=str(file), reason=reason)


def _problem_for(plan: Plan, file: Path, problems: Sequence[Problem]) -> Problem | None:
    """The fingerprints decide. Names count only where a plan lacks one, as another program's may."""
    agreeing = [
        problem
        for problem in problems
        if plan.cluster_fingerprint in ("", problem.cluster.fingerprint)
        and plan.graph_fingerprint in ("", problem.graph.fingerprint)
    ]
    if plan.graph_fingerprint and plan.cluster_fingerprint:
        return min(agreeing, key=lambda problem: problem.microbatches != plan.microbatches, default=None)
    by_name = {problem.name: problem for problem in agreeing}
    names = (plan.cluster_name, file.name.partition(".")[0], file.parent.name)
    return next((by_name[name] for name in names if name in by_name), None)
