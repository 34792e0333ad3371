"""What each stage of a pipeline uses, and whether one tensor is all that it needs of the stages before."""

import inspect
import re
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import torch

from laplacer.errors import LaplacerError
from laplacer.runtime.engines.settings import Settings
from laplacer.runtime.engines.twin import Trace, meta_input
from laplacer.sources.tracing.calls import Call
from laplacer.sources.tracing.program import Value

_NO_PIPELINE = "Place it with strategy.pipeline=1."


@dataclass
class StageUse:
    """What one stage uses. A tied weight or buffer goes by its first name."""

    state: Counter[str] = field(default_factory=Counter)  # with the number of ops that read each
    modules: set[str] = field(default_factory=set)
    # Of the hidden state that it receives:
    is_aliased: bool = False  # the model has it under another name too, as in `x + block(x)`
    is_overwritten: bool = False


def stage_uses(trace: Trace, settings: Settings) -> list[StageUse]:
    """What each stage uses. Refuses a model that passes more than one tensor between stages.

    Every stage runs the code before its blocks again, without weights, to make its masks and positions.
    """
    program, uses = trace.program, [StageUse()]
    starts = {op: number for number, op in trace.cuts.items()}
    in_turn = [call.block for call in trace.calls] == list(range(len(settings.blocks)))
    if settings.pipeline > 1 and not (
        in_turn and len(starts.keys() & program.ops) == len(settings.stages) - 1
    ):
        raise LaplacerError(
            "a pipeline needs blocks that are each called once, in turn, on the result of the one before. "
            f"{settings.plan.graph_name} does not call its blocks so. {_NO_PIPELINE}"
        )
    changed = {value for op in program.ops for value in op.changes}
    made_in: dict[Value, int] = {}  # the values that a later stage cannot work out again
    received, has_blocks = None, False
    for op in program.ops:
        if op in starts:
            uses.append(StageUse())
            received = op.args[0]
        use, number, reads = uses[-1], len(uses) - 1, op.reads()
        for value in (value for value in reads if made_in.get(value, number) < number and op not in starts):
            if not received or value is not received.value or received.layout.numel != value.layout.numel:
                raise _second_tensor(value, number)
            use.is_aliased = True
        use.is_overwritten |= any(value.producer in starts for value in op.rewrites)
        use.state.update(value.names[0] for value in op.state() if value.names)
        use.modules.add(op.module)
        has_blocks |= op in trace.block_of
        is_own = op in trace.block_of or op in starts or (op.is_random and has_blocks)
        if is_own or any(value.is_parameter or value in changed or value in made_in for value in reads):
            made_in |= dict.fromkeys(op.outputs(), number)
    for value in program.returned():
        if made_in.get(value, len(uses)) < len(uses) - 1:
            raise _second_tensor(value, len(uses) - 1)
    return uses


def _second_tensor(value: Value, stage: int) -> LaplacerError:
    name = value.producer.name if value.producer else value.name
    return LaplacerError(
        f"only one argument of a block passes from stage to stage, but stage {stage} also needs the result "
        f"of {name}. If an argument such as output_hidden_states asks for that, leave it out. Or else: "
        f"{_NO_PIPELINE}"
    )


def check_zero_bubble(uses: list[StageUse], weights: set[str]) -> None:
    """Refuse a weight that several ops read: PyTorch's late pass could count its gradient twice."""
    if twice := [
        name for use in uses[1:] for name, count in use.state.items() if count > 1 and name in weights
    ]:
        raise LaplacerError(
            f"zero_bubble cannot run a stage that uses {twice[0]} more than once. Choose another schedule."
        )


def planned_call(model: torch.nn.Module, settings: Settings) -> Call:
    """The call that the plan records, on meta tensors. Weights are placed before any real call is seen."""
    tree: dict[str, Any] = {}
    info = settings.plan.graph_info
    tensors = {name: meta_input(own["shape"], own["dtype"]) for name, own in info["inputs"].items()}
    for name, leaf in (tensors | info.get("arguments", {})).items():
        *path, last = name.split(".")
        branch = tree
        for key in path:
            branch = branch.setdefault(key, {})
        branch[last] = leaf
    named = {name: _with_lists(branch) for name, branch in tree.items()}
    parameters = inspect.signature(model.forward).parameters
    extra = [name for name in named if re.fullmatch(r"args\d+", name) and name not in parameters]
    by_place = [n for n, p in parameters.items() if p.kind <= (p.POSITIONAL_OR_KEYWORD if extra else 0)]
    args = [named.pop(name, None) for name in (*by_place, *extra)]
    return Call.of(model, args, named)


def _with_lists(branch: Any) -> Any:
    if not isinstance(branch, dict):
        return branch
    entries = {key: _with_lists(value) for key, value in branch.items()}
    return [entries[key] for key in sorted(entries, key=int)] if all(map(str.isdigit, entries)) else entries
