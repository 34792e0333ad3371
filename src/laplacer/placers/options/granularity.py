"""`granularity="module"`: any placer, on a graph whose groups are whole modules."""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from laplacer.cost import CostModel
from laplacer.cost.plans import sound_bound
from laplacer.errors import LaplacerError, NoFitError, suggest
from laplacer.placers.budget import Budget
from laplacer.placers.options.spending import Spending
from laplacer.placers.protocol import closing_seconds, despite_interrupt
from laplacer.problem import Cluster, Graph, Plan
from laplacer.problem.exports import ModuleLayout
from laplacer.search import clock

GRANULARITIES = ("op", "module")
_FIGURES = ("op_names", "devices", "step_time", "peak_memory", "timeline_peak_memory")


def is_by_module(granularity: object) -> bool:
    if (name := str(granularity).casefold()) not in GRANULARITIES:
        raise LaplacerError(f"granularity = {granularity!r} is not known. {suggest(name, GRANULARITIES)}")
    return name == "module"


def place_modules(
    graph: Graph,
    cluster: Cluster,
    build: Callable[[Graph], CostModel],
    place: Callable[[Graph, Budget], Plan],
    budget: Budget,
) -> Plan:
    with clock.stopped():  # SciPy's graphs are slow to import
        from laplacer.problem.blocks import Blocks

    spending = Spending(budget)
    if not any(graph.modules) and not graph.info.get("state"):
        raise LaplacerError(f"{graph.name} names no modules. Use granularity=op, or trace the model.")
    blocks = Blocks(graph)
    merged = blocks.merged()
    ops: dict[str, str] = {}
    for block, op in blocks.members():
        ops.setdefault(block, graph.op_names[op])
    ties, reused = _shared_weights(blocks.graph, blocks.forward, blocks.of_op)
    calls = [call for block in blocks.calls() for call in [block] * (1 + (block in reused))]
    try:
        # The plan is made a second time, in the program's order.
        plan = spending.spend_rest(partial(place, merged), keep=1.5 * closing_seconds(merged, cluster))
        if plan.microbatches == 1 and not plan.replica_devices:
            plan = despite_interrupt(lambda: _in_program_order(plan, build(merged)))
    except NoFitError as error:
        note = f"Whole modules leave {merged.num_groups} parts to place; granularity=op cuts finer."
        raise NoFitError(f"{error} {note}", error.proved) from None
    return replace(plan, modules=ModuleLayout(ops, calls, ties, cluster.host_of.tolist()))


def _in_program_order(plan: Plan, model: CostModel) -> Plan:
    """An exported model runs its own code in its own order, so that is the order to count memory in."""
    assignment, order = plan.resolve(model.graph)
    if (order == model.order).all():
        return plan
    if not model.fits(assignment[None])[0]:
        raise NoFitError(
            f"{plan.placer}'s plan fits only with the model's ops reordered. Try placer=contiguous."
        )
    scored = model.plan(assignment)
    bound = sound_bound(plan.lower_bound, scored.step_time)
    return replace(plan, lower_bound=bound, **{name: getattr(scored, name) for name in _FIGURES})


def _shared_weights(
    graph: Graph, forward: list[int], block_of: list[str]
) -> tuple[list[list[str]], set[str]]:
    """The blocks that use each tied weight, and those that may be called twice in a row.

    Code between blocks counts as part of the block before it, as it does in a pipeline's stage.
    """
    has_state = graph.per_group(graph.state_bytes) > 0
    users, uses, block = defaultdict[int, dict[str, None]](dict), Counter[tuple[str, int, str, str]](), ""
    for op in forward:
        block, group = block_of[op] or block, int(graph.group_of[op])
        if block and has_state[group]:
            users[group][block] = None
            uses[block_of[op], group, graph.modules[op], graph.op_types[op]] += 1
    once = {key[0] for key, count in uses.items() if count == 1}
    return [list(tie) for tie in users.values() if len(tie) > 1], {key[0] for key in uses} - once
