"""The rows of several results.csv as those of one experiment, if their names mean the same in all."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from laplacer.errors import LaplacerError
from laplacer.experiments.results import Row

_RENAME_METHOD = "Give one of them another label, in its experiment or in its column `placer`."
_RENAME_PROBLEM = "Give one of them another name, in its experiment or in its column `graph`."


def merge(files: Mapping[Path, Sequence[Row]]) -> list[Row]:
    """A run that is in several files counts once. The first file's baseline holds for all."""
    _check_names(files)
    runs: dict[tuple[object, ...], tuple[Path, Row]] = {}
    versus: dict[str, list[str | list[str]]] = {}
    for path, rows in files.items():
        for row in rows:
            rivals = versus.setdefault(row.placer, [])
            rivals += [rival for rival in row.versus if rival not in rivals]
            first, kept = runs.setdefault(row.identity, (path, row))
            if kept.error:
                runs[row.identity] = path, row
            elif not row.error and _result(row) != _result(kept):
                raise LaplacerError(
                    f"{first} and {path} have different results for {row.placer} on {row.graph} with seed "
                    f"{row.seed}{row.budget and ' at ' + row.budget}. Run one of them with other seeds, or "
                    "merge a copy of its file without these lines."
                )
    baseline = next((row.baseline for rows in files.values() for row in rows if row.baseline), "")
    return [
        row.model_copy(update={"baseline": baseline, "versus": versus[row.placer]})
        for _, row in runs.values()
    ]


def _result(row: Row) -> tuple[object, ...]:
    """What must agree between two copies of a run. Wall times differ even for a deterministic method."""
    return row.fits, row.step_time, row.evaluations, row.episodes


def _facts(row: Row) -> Iterator[tuple[tuple[str, str, str], Any]]:
    """The facts that must agree between files, as `((subject, fact, remedy), value)`.

    An empty value is unknown, and agrees with any other.
    """
    yield ("the results", "cost_model", "Merge only results that share a cost model."), row.cost_model
    problem = f"{row.graph} on {row.cluster}"
    for fact in ("ops", "devices", "bandwidth", "memory", "fingerprint"):
        yield (problem, fact, _RENAME_PROBLEM), getattr(row, fact)
    if row.single_device_time:  # it tells batch sizes apart where there is no fingerprint
        yield (problem, "single_device_time", _RENAME_PROBLEM), float(f"{row.single_device_time:.6g}")
    settings = row.settings | ({"episodes": None} if row.budget_episodes else {})  # the budget sets that
    given = {name: value for name, value in settings.items() if value is not None}
    yield (row.placer, "settings", _RENAME_METHOD), given
    yield (f"{row.placer} on {problem}", "groups", _RENAME_METHOD), row.groups


def _check_names(files: Mapping[Path, Sequence[Row]]) -> None:
    seen: dict[tuple[str, str, str], tuple[Path, list[Any]]] = {}
    for path, rows in files.items():
        own: dict[tuple[str, str, str], list[Any]] = {}
        for subject, value in (fact for row in rows for fact in _facts(row)):
            if value and value not in own.setdefault(subject, []):
                own[subject].append(value)
        for (name, fact, remedy), values in own.items():
            first, known = seen.setdefault((name, fact, remedy), (path, values))
            if not any(value in known for value in values):
                raise LaplacerError(
                    f"{first} and {path} differ in the {fact} of {name}: "
                    f"{_difference(known[0], values[0])}. {remedy}"
                )


def _difference(one: Any, other: Any) -> str:
    if not isinstance(one, dict):
        return f"{one!r} against {other!r}"
    name = next(name for name in one | other if one.get(name) != other.get(name))
    return f"{name} = {one.get(name)!r} against {other.get(name)!r}"
