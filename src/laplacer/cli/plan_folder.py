"""Writing a plan with the files that belong to it, so that they never speak of different runs."""

import tempfile
from pathlib import Path
from typing import Any

from laplacer.cli.folders import CONFIG_FILE, save_config, sole_writer
from laplacer.errors import LaplacerError
from laplacer.interrupts import ctrl_c_deferred
from laplacer.problem import Cluster, Graph, Plan
from laplacer.problem.files import as_path
from laplacer.report import Report
from laplacer.report.step import MAX_OPS

PLAN, GRAPH, PAGE, TRACE = "plan.json", "graph.json.gz", "report.html", "trace.json"
FILES = (PLAN, CONFIG_FILE, GRAPH, PAGE, TRACE)


def save_and_show(plan: Plan, graph: Graph, cluster: Cluster, config: Any, out: Path, report: bool) -> None:
    """The plan goes first: until it is on disk the earlier result stays whole, and then nothing loses it."""
    is_input = as_path(config.graph).resolve() == (out / GRAPH).resolve()
    saved = False
    try:
        with sole_writer(out):
            with ctrl_c_deferred():
                plan.save(out / PLAN)
                saved = True
                for name in FILES[1:]:
                    if not (name == GRAPH and is_input):
                        (out / name).unlink(missing_ok=True)
                save_config(config, out)
                if not is_input:
                    graph.save(out / GRAPH)
            print(f"{plan}\n\nWrote {out / PLAN}")
            if report:
                _write_report(plan, graph, cluster, out)
    except LaplacerError as error:
        fate = f"The plan itself is in {out / PLAN}." if saved else _rescue(plan)
        raise LaplacerError(f"{error} {fate}") from None


def _rescue(plan: Plan) -> str:
    print(plan)
    try:
        with tempfile.NamedTemporaryFile(prefix="laplacer-plan-", suffix=".json") as unused:
            pass
        plan.save(unused.name)
    except (LaplacerError, OSError):
        return "The temporary folder has no room either, so the plan is lost."
    return f"The plan was kept as {unused.name} instead."


def _write_report(plan: Plan, graph: Graph, cluster: Cluster, out: Path) -> None:
    if len(plan.op_names) > MAX_OPS:
        print(f"No report was written: the plan is past a report's limit of {MAX_OPS:,} ops.")
        return
    report = Report(plan, graph, cluster)
    report.save_html(out / PAGE)
    report.save_trace(out / TRACE)
    print(f"Wrote {out / PAGE}, and {out / TRACE} for ui.perfetto.dev")
