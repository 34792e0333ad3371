"""A plan with the files that belong to it, which never speak of different runs."""

import shutil
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

from laplacer.cli.config_file import CONFIG_FILE, config_as_input, recorded_keys, save_config
from laplacer.cli.folders import OutputFolder
from laplacer.cli.manifest import Manifest, checksum
from laplacer.cli.terminal import show
from laplacer.errors import LaplacerError
from laplacer.problem import Cluster, Graph, Plan
from laplacer.problem.cluster_file import from_version_1
from laplacer.problem.files import (
    Record,
    as_path,
    check_version,
    located,
    read_json,
    to_json,
    validate,
    write_atomic,
)
from laplacer.report import Report

PLAN, GRAPH, PAGE, TRACE = "plan.json", "graph.json.gz", "report.html", "trace.json"
# For `evaluate`. It cannot rely on GRAPH and CONFIG_FILE, which may be the user's or a later verb's.
GRAPH_SNAPSHOT, _SNAPSHOT = ".laplacer-graph.json.gz", ".laplacer-snapshot"
FORMAT, VERSION = "laplacer-snapshot", 2
_FILES, _REPORT_FILES = (PLAN, CONFIG_FILE, GRAPH, GRAPH_SNAPSHOT, _SNAPSHOT), (PAGE, TRACE)


class Snapshot(Record):
    """The cluster and the keys that a plan was made with."""

    plan: list[str]
    cluster: dict[str, Any]
    keys: dict[str, Any]


def _identity(plan: Plan) -> list[str]:
    """What stays the same when a user moves ops in the file."""
    return [plan.graph_fingerprint, plan.cluster_fingerprint, plan.cost_model]


def read_snapshot(plan: Plan, path: Path) -> Snapshot | None:
    """None unless the plan in `path` has one beside it."""
    if path.name != PLAN or not (beside := path.with_name(_SNAPSHOT)).is_file():
        return None
    data = read_json(beside)
    with located(beside):
        snapshot = validate(Snapshot, check_version(data, FORMAT, VERSION))
    if data["version"] == 1:
        snapshot = snapshot.model_copy(update={"cluster": from_version_1(snapshot.cluster)})
    return snapshot if snapshot.plan == _identity(plan) else None


def plan_folder(config: Any, report: bool, revised: Collection[str] = ()) -> OutputFolder:
    is_input = as_path(config.graph).resolve() == (as_path(config.out) / GRAPH).resolve()
    inputs = config_as_input(config) + [GRAPH] * is_input
    return OutputFolder(config.out, _FILES + _REPORT_FILES * report, inputs, revised)


def holds(folder: Path, plan_checksum: str, report: bool) -> bool:
    """Whether the folder has this very plan, with all its files as laplacer wrote them."""
    manifest, names = Manifest.of(folder), _FILES + _REPORT_FILES * report
    is_whole = not manifest.unfinished and all(manifest.owns(folder / name) for name in names)
    return is_whole and checksum(folder / PLAN) == plan_checksum


def clear(out: OutputFolder) -> None:
    """Remove an earlier plan's files."""
    if (out.path / PLAN).exists():
        out.replace(lambda _: None, _FILES + _REPORT_FILES)


def save_and_show(plan: Plan, graph: Graph, cluster: Cluster, config: Any, out: OutputFolder) -> None:
    """The earlier plan's report goes with it. A new one is slow to make, so `add_report` follows."""

    def write(folder: Path) -> None:
        plan.save(folder / PLAN)
        save_config(config, folder)
        graph.save(folder / GRAPH)
        shutil.copyfile(folder / GRAPH, folder / GRAPH_SNAPSHOT)
        snapshot = {"plan": _identity(plan), "cluster": cluster.to_dict(), "keys": recorded_keys(config)}
        write_atomic(folder / _SNAPSHOT, to_json({"format": FORMAT, "version": VERSION, **snapshot}))

    try:
        out.save(write, _FILES + _REPORT_FILES)
    except LaplacerError:
        with suppress(OSError):  # the error must get out: it says where the plan is
            print(plan)
        raise
    print(plan)
    show("", f"Wrote {out.path / PLAN}")


def add_report(plan: Plan, graph: Graph, cluster: Cluster, out: OutputFolder) -> None:
    def write(folder: Path) -> None:
        report = Report(plan, graph, cluster)
        report.save_html(folder / PAGE)
        report.save_trace(folder / TRACE)

    try:
        out.replace(write, _REPORT_FILES)
    except LaplacerError as error:
        raise LaplacerError(f"{error} The plan itself is in {out.path / PLAN}.") from None
    show(f"Wrote {out.path / PAGE}, and {out.path / TRACE} for ui.perfetto.dev")
