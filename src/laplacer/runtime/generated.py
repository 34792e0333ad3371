"""Instructions as straight-line Python: a function for each device, or one for a thread that drives all."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from laplacer.runtime.schedule import Compute, Instruction
from laplacer.runtime.statements import HEADER, HELPERS, statements
from laplacer.runtime.variables import Slots, Variables
from laplacer.sources.tracing.program import Value

Held = dict[int, torch.Tensor]  # by slot
# In instructions. Python's compiler needs more time per line for a longer function, and far more memory.
LONGEST_FUNCTION = 250


class Function(NamedTuple):
    """A generated function. A long list of instructions becomes several, which run one after another."""

    run: Callable[..., None]
    owners: list[Instruction]  # the instruction behind each line after the header


class Code:
    """The generated functions. Each is made when it is first asked for, so a rank makes only its own."""

    def __init__(self, instructions: Sequence[Instruction], devices: Sequence[torch.device]) -> None:
        self.instructions, self.devices, self.slots = instructions, devices, Slots()
        self._functions: dict[tuple[int | None, bool], list[Function]] = {}

    def holding(self, device: int, microbatch: int, tensors: Mapping[Value, torch.Tensor]) -> Held:
        """Put tensors that are on a device before the code starts into their slots."""
        return {self.slots[device, microbatch, value]: tensor for value, tensor in tensors.items()}

    def functions(self, device: int | None, is_watched: bool = False) -> list[Function]:
        """The functions that run one device, or with `None` all devices in the plan's order."""
        if (key := (device, is_watched)) not in self._functions:
            own = [each for each in self.instructions if device is None or each.device == device]
            starts = range(0, len(own), LONGEST_FUNCTION)
            self._functions[key] = [
                self._generate(own[at : at + LONGEST_FUNCTION], is_watched) for at in starts
            ]
        return self._functions[key]

    def _generate(self, instructions: Sequence[Instruction], is_watched: bool) -> Function:
        names, lines, owners = Variables(instructions, self.slots), [HEADER], list[Instruction]()
        for names.position, instruction in enumerate(instructions):
            own = list(statements(instruction, names, self.devices, is_watched))
            lines += own
            owners += [instruction] * len(own)
        namespace: dict[str, Any] = HELPERS | names.constants
        exec(compile("\n ".join([*lines, "return"]), "<laplacer: generated code>", "exec"), namespace)
        return Function(namespace.pop("run"), owners)

    def name_the_op(self, error: Exception, function: Function) -> None:
        """Add a note that says which op's line raised the error."""
        step = error.__traceback__
        while step and step.tb_frame.f_code is not function.run.__code__:
            step = step.tb_next
        if step and isinstance(task := function.owners[step.tb_lineno - 2], Compute):
            error.add_note(f"in op {task.op.name!r} on device {task.device} ({self.devices[task.device]})")
