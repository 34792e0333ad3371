"""Finishing a recorded program: gradients go to their weights, dead ops go, the rest get groups and names."""

from collections import Counter

from networkx.utils import UnionFind

from laplacer.sources.tracing.program import ACCUMULATE, INPUT, Op, Program, Ref, Value
from laplacer.sources.tracing.recomputation import await_gradients


def tidy(program: Program, gradients: list[tuple[Value, Ref]]) -> None:
    groups = _group(program.ops)
    added: dict[Op | None, list[Op]] = {}
    for weight, gradient in gradients:
        for term in _terms(gradient):
            op = term.value.producer
            if op is None or not op.backward or groups[op] is not groups[weight]:
                op = Op(ACCUMULATE, args=(term,), backward=True, follows=weight)
                added.setdefault(term.value.producer, []).append(op)
                groups.union(op, weight)
            op.gradients.append((weight, term))
    ops = [each for op in program.ops for each in (op, *added.get(op, ()))] + added.get(None, [])
    program.ops = _alive(ops, program.returned())
    if loss_gradient := next((op for op in ops if op.backward), None):
        await_gradients(program.ops, loss_gradient)
    numbers: dict[object, int] = {}
    for op in program.ops:
        op.group = numbers.setdefault(groups[op], len(numbers))
    _name(program.ops)


def _terms(gradient: Ref) -> list[Ref]:
    """The terms of a gradient that is a sum, as a reused weight's is. Each can go into `.grad` at once."""
    terms, pending = [], [gradient]
    while pending:
        ref = pending.pop()
        op = ref.value.producer
        if op and op.backward and op.kind == "add" and ref.is_whole and not op.kwargs:
            alike = [r for r in op.refs() if (r.layout.shape, r.layout.dtype) == ref.layout[::2]]
            if len(alike) == 2:
                pending += alike
                continue
        terms.append(ref)
    return terms


def _group(ops: list[Op]) -> UnionFind:
    """An op shares a device with its backward ops, and with every other user of its weights."""
    groups = UnionFind()
    for op in ops:
        if op.backward and op.follows is None:  # such as the loss's own gradient: stay with the input
            op.follows = next((value.producer or value for value in op.reads()), next(iter(op.after), None))
        groups.union(op, *op.state(), *filter(None, (op.follows, op.replays)))
    return groups


def _alive(ops: list[Op], returned: set[Value]) -> list[Op]:
    """The ops that lead to an output, a gradient or a change of state, with only the results in use."""
    needed, alive = set(returned), set()
    for op in reversed(ops):
        needed.update(ref.value for _, ref in op.gradients)
        if op.kind == INPUT or op.changes or op.gradients or needed.intersection(op.outputs()):
            alive.add(op)
            needed.update(op.reads())
            op.results = [value if value in needed else None for value in op.results]
    for op in alive:
        op.after = [earlier for earlier in dict.fromkeys(op.after) if earlier in alive]
    return [op for op in ops if op in alive]


def _name(ops: list[Op]) -> None:
    """Name each op `module/kind`, counted within its module, so that a change elsewhere renames nothing."""
    seen: Counter[str] = Counter()
    for op in ops:
        if isinstance(op.follows, Op):
            op.module = op.follows.module
        elif op.follows and op.follows.names:
            op.module = op.follows.names[0].rpartition(".")[0]
        if not op.name:
            stem = f"{op.module}{'/' * bool(op.module)}{'backward.' * op.backward}{op.kind}"
            op.name = f"{stem}.{seen[stem]}" if seen[stem] else stem
            seen[stem] += 1
