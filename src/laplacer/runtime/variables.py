"""The names in one generated function: of its tensors, and of the constants that are bound ahead."""

from collections.abc import Hashable, Iterator, Sequence
from typing import Any

from laplacer.runtime.schedule import Compute, Instruction, Transfer
from laplacer.sources.tracing.program import Value

Buffer = tuple[int, int, Value]  # a device, a micro-batch and a value


class Slots(dict[Buffer, int]):
    """The keys of the tensors that outlive a function, in the dict `held` that all functions are given."""

    def __missing__(self, buffer: Buffer) -> int:
        slot = self[buffer] = len(self)
        return slot


class Variables:
    """Names the tensors and constants of one function.

    A tensor is a local variable if the function both makes and frees it. Any other has a slot in `held`.
    """

    def __init__(self, instructions: Sequence[Instruction], slots: Slots) -> None:
        self.constants: dict[str, Any] = {}
        self.position = 0  # of the instruction that is being written
        self._slots, self._names = slots, dict[Hashable, str]()
        self._locals, self._free = dict[Buffer, str](), list[str]()
        self._last_drop = {buffer: at for at, each in enumerate(instructions) for buffer in _drops(each)}

    def constant(self, item: Any) -> str:
        """The name of an argument. Arguments are bound, so no text of the model's gets into the source."""
        is_sizes = type(item) is tuple and all(type(size) is int for size in item)
        key = item if is_sizes else id(item)
        if key not in self._names:
            self._names[key] = f"k{len(self._names)}"
            self.constants[self._names[key]] = item
        return self._names[key]

    def read(self, buffer: Buffer) -> str:
        return self._locals.get(buffer) or f"held[{self._slots[buffer]}]"

    def assign(self, buffer: Buffer) -> str:
        if buffer not in self._locals and self._last_drop.get(buffer, -1) >= self.position:
            self._locals[buffer] = self._free.pop() if self._free else f"v{len(self._locals)}"
        return self.read(buffer)

    def drop(self, buffer: Buffer) -> str:
        name = self.read(buffer)
        if self._locals.pop(buffer, None):
            self._free.append(name)
        return name


def _drops(instruction: Instruction) -> Iterator[Buffer]:
    if isinstance(instruction, Compute):
        yield from ((instruction.device, instruction.microbatch, value) for value in instruction.drops)
    elif isinstance(instruction, Transfer) and instruction.drops:
        yield instruction.device, instruction.copy.microbatch, instruction.copy.value
