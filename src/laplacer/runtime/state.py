"""The weights, buffers and constants that generated code starts with."""

from collections.abc import Mapping, Sequence

import torch

from laplacer.errors import LaplacerError
from laplacer.runtime.execution import Transport
from laplacer.runtime.generated import Code, Held
from laplacer.runtime.weights import put
from laplacer.sources.tracing.calls import state_names
from laplacer.sources.tracing.program import Program, TensorLayout, Value
from laplacer.sources.tracing.replay import conform


class BoundState:
    """The model's tensors, bound to the slots of generated code.

    It stays valid while the model keeps the same tensors, with the same layouts and devices.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        programs: Sequence[Program],
        homes: Mapping[str, int],
        device_of: Mapping[Value, int],
        code: Code,
        transport: Transport,
    ) -> None:
        self._model, self._homes, self._transport = model, homes, transport
        self._named = {names[0]: tensor for tensor, names in state_names(model).items()}
        self._changed = {value for program in programs for op in program.ops for value in op.changes}
        own = [device for index, device in enumerate(code.devices) if transport.holds(index)]
        self.own_device = own[0]
        self._lasting: Held = {}
        self._written: list[int] = []
        self._copied: list[tuple[Value, torch.device, list[int]]] = []  # anew at each call, to these slots
        for value in {value: None for program in programs for value in program.state}:
            if value.aliases and not value.names and len(own) < len(code.devices):
                raise LaplacerError(
                    "the model uses a plain tensor that shares the memory of a weight or buffer, which "
                    "other ranks cannot follow. Register it as a buffer."
                )
            if (device := device_of.get(value)) is None or not transport.holds(device):
                continue
            slots = [code.slots[device, part, value] for part in range(len(programs))]
            self._written += slots[:1] if value in self._changed else []
            if value.names and self._tensor(value, code.devices[device]) is self._named[value.names[0]]:
                self._lasting |= dict.fromkeys(slots, self._named[value.names[0]])
            else:
                self._copied.append((value, code.devices[device], slots))

    def held(self) -> Held:
        held = self._lasting.copy()
        for value, device, slots in self._copied:
            held.update(dict.fromkeys(slots, self._tensor(value, device)))
        if self._written:  # the code runs below autograd, which would otherwise count these writes
            torch.autograd.graph.increment_version([held[slot] for slot in self._written])
        return held

    def fetch(self, value: Value) -> torch.Tensor:
        """A buffer or a constant, from whichever device holds it."""
        if value.constant is not None:
            return _constant(value)
        home, tensor = self._homes[value.names[0]], self._named[value.names[0]].detach().contiguous()
        own = tensor if self._transport.holds(home) else None
        return self._transport.share(Value(TensorLayout.of(tensor)), own, home)

    def _tensor(self, value: Value, device: torch.device) -> torch.Tensor:
        """The tensor for a value. One that was swapped into the model is moved to the old one's device."""
        if not value.names:
            return conform(_constant(value) if value.aliases else _constant(value).to(device), value.layout)
        tensor = self._named[value.names[0]]
        if tensor.is_meta and device.type != "meta":
            raise LaplacerError(f"{value.names[0]} is on the meta device, and has no values. Load it first.")
        if tensor.device != device and not tensor.device.type == device.type == "cpu":
            put(self._model, tensor, list(value.names), tensor.detach().to(device))
        dense = conform(tensor, value.layout)
        if dense is not tensor and value.is_parameter:
            raise LaplacerError(f"{value.names[0]} is not dense in memory. Make it contiguous first.")
        if dense is not tensor and value in self._changed:  # else the writes would go to a copy
            tensor.data = dense
            return tensor
        return dense


def _constant(value: Value) -> torch.Tensor:
    assert value.constant is not None
    if value.constant.is_meta:
        raise LaplacerError(
            "the model uses a meta tensor that is neither a parameter nor a buffer, so no "
            "checkpoint can fill it. Register it as a buffer."
        )
    return value.constant.detach()
