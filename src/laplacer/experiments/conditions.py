"""Notes for a table of step times: memory limits, and unequal graphs or threads between methods."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence

from laplacer.experiments.entries import case_names, group_by, listed
from laplacer.experiments.results import Row
from laplacer.problem.units import format_bytes

_MOST_NAMED = 12


def conditions(rows: Sequence[Row]) -> str:
    return " ".join(filter(None, (_memory(rows), _graphs(rows), _threads(rows))))


def _memory(rows: Sequence[Row]) -> str:
    """Name the problems with limited memory: they have `memory_share`, or less than others on a cluster."""
    names, limits = case_names(rows), {}
    for runs in group_by(rows, lambda row: row.cluster).values():
        most = max((row.memory or 0 for row in runs if not row.memory_share), default=0)
        for row in runs:
            if row.memory and (row.memory_share or row.memory < most):
                share = f" ({row.memory_share:.0%} of its one-device peak)" if row.memory_share else ""
                limits[row.case] = f"{format_bytes(row.memory)} for {names[row.case]}{share}"
    if len(limits) > _MOST_NAMED:
        sizes = [row.memory for row in rows if row.case in limits and row.memory]
        return (
            f"Each device's memory is limited to between {format_bytes(min(sizes))} and "
            f"{format_bytes(max(sizes))} for {len(limits)} problems; the table of problems has each limit."
        )
    return f"Each device's memory is limited to {listed(limits.values())}." if limits else ""


def _graphs(rows: Sequence[Row]) -> str:
    known = [row for row in rows if row.groups]
    if unlike := _unlike_the_others(known, lambda row: row.groups, "groups"):
        return f"The methods got different graphs: {unlike}."
    if len({row.placer for row in known}) > 1 and all(row.groups or row.error for row in rows):
        return f"Every method got the same graph, of {_span(row.groups for row in known)} groups."
    return ""


def _threads(rows: Sequence[Row]) -> str:
    unlike = _unlike_the_others([row for row in rows if row.threads], lambda row: row.threads, "threads")
    return unlike and f"The budgets are unequal: {unlike}."


def _unlike_the_others(rows: Sequence[Row], count: Callable[[Row], int | None], unit: str) -> str:
    """The methods whose count is not the most common one on some problem."""
    usual = {
        case: Counter(map(count, runs)).most_common(1)[0][0]
        for case, runs in group_by(rows, lambda row: row.case).items()
    }
    odd = [row for row in rows if count(row) != usual[row.case]]
    if not odd:
        return ""
    methods, others = dict.fromkeys(row.placer for row in odd), _span(usual[row.case] for row in odd)
    return f"{listed(methods)} had {_span(map(count, odd))} {unit} where the others had {others}"


def _span(counts: Iterable[int | None]) -> str:
    known = sorted(set(filter(None, counts)))
    return f"{known[0]:,}" + f" to {known[-1]:,}" * (len(known) > 1)
