"""Checking that a model and a call are those that a plan was made for."""

import warnings
from collections.abc import Mapping, Sequence

import torch

from laplacer.errors import USE_DISPATCH, LaplacerError, suggest
from laplacer.problem import Plan
from laplacer.problem.earlier_plans import has_recurrent_ops, is_from_earlier_trace
from laplacer.sources.tracing.calls import Call, mode_fingerprint, model_fingerprint, state_names
from laplacer.sources.tracing.capture import LOSS_SCALE, capture
from laplacer.sources.tracing.program import Program
from laplacer.sources.tracing.shared_memory import sharing_sets

PLAN_AGAIN = "Trace this model and place it again."


def check_is_plan(plan: object) -> None:
    if not isinstance(plan, Plan):
        raise LaplacerError(f"the plan is a {type(plan).__name__}. Give what `place` or `load_plan` returns.")


def state_devices(model: torch.nn.Module, plan: Plan) -> dict[str, int]:
    """The planned device of each parameter and buffer, by name. Refuses a plan for another model."""
    names, info = state_names(model), plan.graph_info
    if "model_fingerprint" not in info:
        raise LaplacerError(f"the plan's graph ({plan.graph_name}) was not traced from a model. {PLAN_AGAIN}")
    if info["model_fingerprint"] != model_fingerprint(model):
        strangers = {name for aliases in names.values() for name in aliases} ^ info["state"].keys()
        reason = (
            f"{min(strangers)!r} is in only one of them"
            if strangers
            else f"their layers, ties, or weights' shapes or dtypes differ (the plan's dtype is "
            f"{info['dtype']}, and `model.to` casts a model)"
        )
        apart = (tied for tied in names.values() if len({info["state"].get(name) for name in tied}) > 1)
        if not strangers and (tied := next(apart, None)):
            reason = f"{tied[0]!r} and {tied[-1]!r} are tied in the model, but not in the plan"
        raise LaplacerError(
            f"the plan is for another model ({plan.graph_name}) than this {type(model).__name__}: "
            f"{reason}. {PLAN_AGAIN}"
        )
    check_can_run(model, info.get("assumes", ()))
    device_of = devices_by_name(plan)
    if missing := set(info["state"].values()) - device_of.keys():
        raise LaplacerError(f"the plan lacks op {min(missing)!r}. {PLAN_AGAIN}")
    homes = {name: device_of[op] for name, op in info["state"].items()}
    for tensors in sharing_sets(model):  # they may have come to share their memory since the trace
        if shared := [name for tensor in tensors for name in names.get(tensor, ())]:
            homes |= dict.fromkeys(shared, homes[shared[0]])
    return homes


def check_same_state(model: torch.nn.Module, homes: Mapping[str, int]) -> None:
    """Refuses a parameter or buffer that the model has gained since it was placed."""
    if gained := {name for names in state_names(model).values() for name in names} - homes.keys():
        raise LaplacerError(f"the plan has no place for {min(gained)!r}, which is new. {PLAN_AGAIN}")


def plans_whole_layers(model: torch.nn.Module, call: Call, training: bool, plan: Plan) -> bool:
    """Whether the plan has one op for each recurrent layer. Older plans have ops for each time step."""
    if has_recurrent_ops(plan.op_names):
        return True
    if not any(isinstance(module, torch.nn.RNNBase) for module in model.modules()):
        return False
    # A new plan has none either where only a layer's gradient is used, as in a gradient penalty.
    check_inputs(call, plan)
    return not has_recurrent_ops(op.name for op in capture(model, call, training).ops)


def checked_trace(model: torch.nn.Module, call: Call, training: bool, plan: Plan) -> Program:
    """Trace the whole call, and refuse it unless the plan can run it."""
    info = plan.graph_info
    check_inputs(call, plan)
    program = capture(model, call, training, info.get("loss_index", 0))
    check_can_run(model, program.assumptions())
    checked = {name for check in program.mask_checks for name in check.inputs}
    for name, op in program.inputs.items():
        # One that the model ignores does no harm.
        if name not in info["inputs"] and (op.outputs() or name in checked):
            raise LaplacerError(
                f"the plan has no input {name!r}. {suggest(name, info['inputs'])} Or trace with it."
            )
    if training and program.loss_index is None:
        if missing := info["inputs"].keys() - program.inputs.keys():
            raise LaplacerError(f"this call returns no loss. The plan also takes {sorted(missing)}.")
        raise LaplacerError(
            f"{type(model).__name__} returns no scalar loss, so there is nothing to train on. Wrap it in "
            "a module whose forward takes the targets and returns the loss, and trace that."
        )
    conditions = training, call.describe(), mode_fingerprint(model, call.autocast), program.mask_answers()
    planned = info["training"], info["inputs"], info["mode_fingerprint"], info.get("mask_answers", [])
    if conditions == planned and not is_from_earlier_trace(info):
        _check_same_ops(program, plan)
    if training and (wanting := [name for name, tensor in call.tensors.items() if tensor.requires_grad]):
        program.caveats.append(
            f"input {wanting[0]!r} requires a gradient, and a placed model gives its inputs none. "
            "Put what makes it inside the model, or detach it."
        )
    for caveat in program.caveats:
        warnings.warn(f"{type(model).__name__}: {caveat} {USE_DISPATCH}", stacklevel=1)
    return program


def check_can_run(model: torch.nn.Module, assumptions: Sequence[str]) -> None:
    if assumptions:
        raise LaplacerError(
            f"the work of {type(model).__name__} depends on its data: its graph counts "
            f"{' and '.join(assumptions)}, so it cannot run op by op. Use torch.where and masks of fixed "
            f"size. {USE_DISPATCH}"
        )


def check_inputs(call: Call, plan: Plan) -> None:
    """Refuse inputs that the plan does not cover. Smaller or absent ones need less memory, and pass."""
    planned = plan.graph_info["inputs"]
    for name, tensor in call.describe().items():
        if name not in planned:
            continue
        shape, dtype = planned[name]["shape"], planned[name]["dtype"]
        fits = len(shape) == len(tensor["shape"]) and all(map(int.__le__, tensor["shape"], shape))
        if not fits or dtype != tensor["dtype"]:
            raise LaplacerError(
                f"input {name!r} is {tensor['dtype']} of shape {tuple(tensor['shape'])}, but the plan takes "
                f"{dtype} of shape {tuple(shape)} or smaller. Trace with this input and place again."
            )


def _check_same_ops(program: Program, plan: Plan) -> None:
    """Refuse a trace with ops that the plan lacks. It may have fewer, as with merged adapters."""
    device_of, ops = devices_by_name(plan), [op for op in program.ops if op.name != LOSS_SCALE]
    if strangers := {op.name for op in ops} - device_of.keys():
        raise LaplacerError(
            f"the plan is for another model, other settings, hooks or arguments, or another torch than "
            f"{plan.graph_info['torch']}: op {min(strangers)!r} is in only one of them. {PLAN_AGAIN}"
        )
    groups: dict[int, int] = {}
    for op in ops:
        if groups.setdefault(op.group, device_of[op.name]) != device_of[op.name]:
            raise LaplacerError(f"op {op.name!r} is not with the rest of its group. Put them on one device.")


def devices_by_name(plan: Plan) -> dict[str, int]:
    return dict(zip(plan.op_names, plan.devices.tolist(), strict=True))
