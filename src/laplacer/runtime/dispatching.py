"""`dispatch`: a model that runs its own code, with each module on its planned device."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

import torch

from laplacer.errors import LaplacerError, import_extra
from laplacer.problem import Plan
from laplacer.problem.units import format_seconds
from laplacer.runtime.devices import DeviceLike, check_present, parse_devices
from laplacer.runtime.matching import check_is_plan, devices_by_name, state_devices
from laplacer.runtime.placed import PlacedModel
from laplacer.runtime.stored_weights import Weights
from laplacer.runtime.weights import place_state
from laplacer.sources.checkpoint_names import is_hugging_face
from laplacer.sources.tracing.program import INPUT

Model = TypeVar("Model", bound=torch.nn.Module)


def dispatch(
    model: Model, plan: Plan, devices: Sequence[DeviceLike] | None = None, *, weights: Weights | None = None
) -> Model:
    """Put `model`'s modules on their planned devices, and return the model itself.

    The plan must have `granularity="module"`. accelerate's hooks move each module's arguments to its
    device, and the model's outputs to the device of its inputs. `devices` and `weights` are as for `apply`.
    """
    _check_plan(plan)
    module_devices = replace(plan, microbatches=1).to_device_map()
    # The model's own code can do work that depends on its data, whatever the trace assumed of that.
    homes = state_devices(model, replace(plan, graph_info={**plan.graph_info, "assumes": ()}))
    _check_model(model)
    import_extra("accelerate", "hf")
    from laplacer.runtime.device_hooks import attach_hooks

    count = plan.num_devices
    chosen = parse_devices(list(range(count)) if devices is None else devices, count)
    for device in chosen:
        check_present(device)
    # As tensors report them. A tensor on "cpu:1" says "cpu", so every move there would copy it.
    chosen = [torch.empty(0, device=device).device for device in chosen]
    _warn_if_slower_than_planned(plan)

    # accelerate's `dispatch_model` would replace the Parameter objects, put the model's own on one
    # device whatever the plan says, and take "cpu" for offloading. So only its hooks are used.
    place_state(model, homes, chosen, weights)
    for module in model.modules():
        if isinstance(module, torch.nn.RNNBase):
            module.flatten_parameters()  # as `to` does, for cuDNN
    device_map = {name: chosen[device] for name, device in module_devices.items()}
    attach_hooks(model, device_map, chosen[_input_device(plan)], plan.graph_info)
    _announce(model, device_map)
    return model


def _check_plan(plan: Plan) -> None:
    check_is_plan(plan)
    for is_so, what, option in (
        (plan.strategy is not None, "has a strategy", 'granularity="module" and no strategy'),
        (plan.modules is None, "places single ops", 'granularity="module"'),
        (plan.replica_devices, "has replicas", "replicas=1"),
    ):
        if is_so:
            raise LaplacerError(
                f"this plan {what}, and `dispatch` runs one copy of whole modules in one process. "
                f"Run it with laplacer.apply, or place again with {option}."
            )


def _check_model(model: torch.nn.Module) -> None:
    if isinstance(model, PlacedModel):
        raise LaplacerError("this is what `apply` returned. Give `dispatch` the model itself.")
    for name, module in model.named_modules():
        if getattr(getattr(module, "_hf_hook", None), "offload", False):
            raise LaplacerError(
                f"accelerate has offloaded {name or 'the model'}. Load the model without a device_map, or "
                "build it under accelerate.init_empty_weights() and pass weights=<checkpoint>."
            )


def _warn_if_slower_than_planned(plan: Plan) -> None:
    promise = f"the plan's {format_seconds(plan.step_time)}"
    if plan.microbatches > 1:
        warnings.warn(
            f"{promise} and its memory assume a pipeline of {plan.microbatches} micro-batches, and a "
            "dispatched model runs each batch whole. Place with microbatches=1, or use laplacer.apply.",
            stacklevel=3,
        )
    if plan.processes == "per_device" and sum(plan.host_seconds) > plan.step_time:
        warnings.warn(
            f"{promise} assumes a process for each device, and a dispatched model runs in one, which needs "
            f"{format_seconds(sum(plan.host_seconds))} to issue its ops. Place with processes=one.",
            stacklevel=3,
        )


def _input_device(plan: Plan) -> int:
    """A module plan has all of the model's inputs on one device."""
    inputs = (device for op, device in devices_by_name(plan).items() if op.startswith(f"{INPUT}/"))
    return next(inputs, int(plan.devices[0]))


def _announce(model: torch.nn.Module, device_map: Mapping[str, torch.device]) -> None:
    """Set `hf_device_map`, so that `Trainer`, `generate` and peft leave the model where it is.

    They take the string "cpu" for offloading, and a `torch.device` for a place to compute.
    """
    for path, module in model.named_modules():
        if module is model or is_hugging_face(module):
            prefix = f"{path}." if path else ""
            inside = {
                name.removeprefix(prefix): to for name, to in device_map.items() if name.startswith(prefix)
            }
            if inside:
                vars(module)["hf_device_map"] = inside
            else:  # it lies whole on one device, and may have a map from before
                vars(module).pop("hf_device_map", None)
