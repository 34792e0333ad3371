"""One plain sentence on what bounds a step."""

import numpy as np

from laplacer.cost.bounds import longest_paths
from laplacer.cost.tables import index
from laplacer.errors import escape_controls
from laplacer.problem.host_summary import busiest_thread
from laplacer.problem.strategy_summary import details_of
from laplacer.report.placed_step import PlacedStep
from laplacer.report.step import Step

# Shares of the step time from which a cause is named.
_COMMUNICATION, _COMPUTATION = 0.3, 0.8


def bottleneck(step: Step) -> str:
    if step.seconds == 0:
        return "Nothing bounds the step: no op takes any time."
    return _of_ops(step) if isinstance(step, PlacedStep) else _of_strategy(step)


def _of_strategy(step: Step) -> str:
    causes = details_of(step.plan).breakdown
    total, others = (
        sum(causes.values()) or 1,
        {name: own for name, own in causes.items() if name != "computing"},
    )
    sentence = f"The model's own computing takes {causes.get('computing', 0) / total:.0%} of the time."
    if not others:
        return sentence
    worst = max(others, key=others.__getitem__)
    share = others[worst] / total
    return f"{sentence} The largest part of the rest goes to {escape_controls(worst)}: {share:.0%}."


def _of_ops(step: PlacedStep) -> str:
    line, whole = step.timeline, step.seconds
    lengths = np.empty(line.graph.num_ops)
    longest_paths(
        step.tables, index(line.order), line.finish - line.start, np.zeros(line.graph.num_tensors), lengths
    )
    chain, tail = lengths.max() / whole, 1 - line.step_time / whole
    waits = {link.label: (link.finish - link.start)[link.critical].sum() / whole for link in step.links}
    moving, busiest = sum(waits.values()), max(step.devices.values(), key=lambda track: track.busy)
    load = busiest.busy / whole
    if step.reductions and tail >= max(_COMMUNICATION, moving):
        return f"Reducing gradients bounds the step: {tail:.0%} of it passes after the last op has ended."
    if (issuing := busiest_thread(step.plan) / whole) >= max(_COMPUTATION, load):
        return f"The host bounds the step: issuing ops takes {issuing:.0%} of it."
    if load >= _COMPUTATION and (load > chain * 1.05 or len(step.devices) == 1):
        return f"Computing on {busiest.label} bounds the step: it is busy for {load:.0%} of it."
    if chain >= _COMPUTATION:
        return (
            f"A chain of dependent ops bounds the step: it takes {chain:.0%} of it, "
            "and more devices cannot shorten a chain."
        )
    if moving >= _COMMUNICATION:
        worst = max(waits, key=waits.__getitem__)
        return f"Transfers bound the step: {moving:.0%} of it waits for them, most of all on {worst}."
    cause = "Filling and draining the pipeline" if step.plan.microbatches > 1 else "Waiting between devices"
    return (
        f"{cause} bounds the step: the busiest, {busiest.label}, works for {load:.0%} of it, "
        f"and transfers hold up {moving:.0%}."
    )
