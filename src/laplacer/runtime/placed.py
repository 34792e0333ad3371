"""A model that runs as its plan says."""

from collections.abc import Iterable
from typing import Any, Self

import torch

from laplacer.errors import USE_DISPATCH, LaplacerError
from laplacer.problem import Plan
from laplacer.runtime.call_reader import CallReader
from laplacer.runtime.execution import Transport
from laplacer.runtime.loss_scaling import loss_scale, share_overflow
from laplacer.runtime.matching import check_same_state
from laplacer.runtime.modes import without_autocast
from laplacer.runtime.refusals import NotPlacedError, as_loss
from laplacer.runtime.scheduled_call import ScheduledCall
from laplacer.runtime.traces import Traces
from laplacer.sources.tracing.autocast import Autocast
from laplacer.sources.tracing.calls import Call, state_names
from laplacer.sources.tracing.program import TensorLayout, Value
from laplacer.sources.tracing.torch_internals import TABLES, ImmovableModule


class PlacedModel(ImmovableModule):
    """What `apply` returns. It shares the model's parameters and buffers, under the same names."""

    grad_scaler: torch.amp.GradScaler | None
    """If set, `step` gives the gradients that `grad_scaler.scale(loss).backward()` would."""

    def __init__(
        self,
        model: torch.nn.Module,
        plan: Plan,
        devices: list[torch.device],
        transport: Transport,
        homes: dict[str, int],
    ) -> None:
        super().__init__()
        self.plan, self.devices, self.training = plan, devices, model.training
        self._transport, self._homes = transport, homes
        self._traces, self._calls = Traces(), CallReader()
        vars(self)["grad_scaler"] = None  # this object's own, even if the model has one
        self._loss_scale = torch.ones((), dtype=torch.float32, device="cpu")
        for table in TABLES:
            vars(self)[table] = vars(model)[table]
        self._model: torch.nn.Module
        vars(self)["_model"] = model  # as a submodule it would put a prefix on every name

    @property
    def state_devices(self) -> dict[str, int]:
        """Which of the plan's devices holds each parameter and buffer, by name."""
        return dict(self._homes)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """The model's outputs, without gradients. Under `torchrun` every rank gets them."""
        return self._call(args, kwargs, training=False)

    def step(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        """Run forward and backward, add to each weight's `.grad`, and return the loss."""
        self._check_trains()
        if self.grad_scaler is None:
            return self._call(args, kwargs, training=True)
        self._loss_scale.copy_(loss_scale(self.grad_scaler, self._model, self._transport))
        loss = self._call(args, kwargs, training=True)
        if not all(map(self._transport.holds, range(len(self.devices)))):
            share_overflow(self._model, self._transport)
        return loss

    def _check_trains(self) -> None:
        if not self.plan.graph_info["training"]:
            raise LaplacerError("this plan is for inference. Trace with training=True and place again.")

    def _call(self, args: Any, kwargs: Any, training: bool) -> Any:
        scale = self._loss_scale if training and self.grad_scaler is not None else None
        call = self._calls.read(self._model, args, kwargs, Autocast.for_plan(self.plan.graph_info), scale)
        with without_autocast():  # the trace holds every cast
            scheduled = self._traces.get(self._model, call, training, self._schedule)
            if scheduled.split.facts:
                scheduled.split.facts.warn_if_inexact(self.plan)
            return scheduled.outputs(
                {index: as_loss(out) for index, out in self._run(scheduled, call).items()}
            )

    def _schedule(self, call: Call, training: bool) -> ScheduledCall:
        return ScheduledCall(self._model, call, training, self.plan, self._homes)

    def _run(self, scheduled: ScheduledCall, call: Call) -> dict[int, torch.Tensor]:
        return scheduled(call, self._transport, self.devices)

    def clip_grad_norm_(
        self, max_norm: float, norm_type: float = 2.0, error_if_nonfinite: bool = False
    ) -> torch.Tensor:
        """As `torch.nn.utils.clip_grad_norm_`, by the norm over all devices, which it returns.

        Under `torchrun` all ranks must call it.
        """
        if not float(norm_type) > 0:
            raise LaplacerError(f"norm_type = {norm_type!r}. Give a number above 0, or 'inf'.")
        counted = self._weights_to_clip(each_once=True)
        own = torch.nn.utils.get_total_norm([w.grad for w in counted if w.grad is not None], norm_type)
        norm = self._transport.total_norm(own, float(norm_type))
        if error_if_nonfinite and not norm.isfinite():
            raise RuntimeError(f"the gradients' norm is {norm.item()}, so they cannot be clipped.")
        torch.nn.utils.clip_grads_with_norm_(self._weights_to_clip(each_once=False), max_norm, norm)
        return norm

    def _weights_to_clip(self, each_once: bool) -> Iterable[torch.nn.Parameter]:
        """With `each_once`, a weight that several ranks hold is given by only one of them."""
        return self.parameters()

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            model = vars(self).get("_model")
            if model is None or name.startswith("_") or not hasattr(model, name):
                raise
        raise NotPlacedError(
            f"a placed model runs only `forward`, so it has no `{name}`. That is still the "
            f"{type(model).__name__}'s own. {USE_DISPATCH}"
        )

    def __setattr__(self, name: str, value: Any) -> None:
        """`forward` is the model's, so an attribute that the model has is set there."""
        model = vars(self).get("_model")
        if model is None or name in vars(self) or name.startswith("_") or not hasattr(model, name):
            super().__setattr__(name, value)
        else:
            setattr(model, name, value)

    def train(self, mode: bool = True) -> Self:
        self.training = self._model.train(mode).training
        return self

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """The model's state dict. Under `torchrun` it has only this rank's entries: see `full_state_dict`."""
        entries = self._model.state_dict(*args, **kwargs)
        for name in self._elsewhere():
            entries.pop(kwargs.get("prefix", "") + name, None)
        return entries

    def load_state_dict(self, state_dict: Any, strict: bool = True, assign: bool = False) -> Any:
        """Load the model's state. Under `torchrun`, other ranks' entries are optional, and are ignored."""
        if assign:
            raise LaplacerError("assign=True would move the weights off their devices. Leave it out.")
        own = self._model.state_dict()
        absent = {name: own[name] for name in self._elsewhere() if name in own}
        return self._model.load_state_dict({**state_dict, **absent}, strict)

    def full_state_dict(self) -> dict[str, torch.Tensor]:
        """Every rank's entries, on the CPU. Under `torchrun` all ranks must call it."""
        check_same_state(self._model, self._homes)
        gathered: dict[str, torch.Tensor] = {}
        for tensor, names in state_names(self._model).items():
            home, values = self._homes[names[0]], tensor.detach().contiguous()
            own = values if self._transport.holds(home) else None
            gathered |= dict.fromkeys(
                names, self._transport.share(Value(TensorLayout.of(values)), own, home).cpu()
            )
        return {name: gathered.get(name, entry) for name, entry in self._model.state_dict().items()}

    def _elsewhere(self) -> list[str]:
        return [name for name, home in self._homes.items() if not self._transport.holds(home)]
