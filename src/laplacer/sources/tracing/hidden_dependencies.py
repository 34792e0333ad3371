"""Dependencies that no tensor carries: through buffers, and through the random generator."""

import torch

from laplacer.sources.tracing.program import Op, Value


class HiddenDependencies:
    """Sets `Op.after` and `Op.replays`. Give `note` each op in the order in which the model runs them."""

    def __init__(self) -> None:
        self._last_change: dict[Value, Op] = {}
        self._readers: dict[Value, list[Op]] = {}
        self._draws: dict[int, Op] = {}

    def note(self, op: Op) -> None:
        for value in dict.fromkeys([*op.state(), *op.changes]):
            self._note_use(op, value)
        if op.is_random and not op.replays:
            self._note_draw(op)

    def _note_use(self, op: Op, value: Value) -> None:
        """Keep each read of a buffer between the same two writes, in whatever order ops are run."""
        op.after += [self._last_change[value]] if value in self._last_change else []
        if value in op.changes:
            op.after += self._readers.pop(value, [])
            self._last_change[value] = op
        else:
            self._readers.setdefault(value, []).append(op)

    def _note_draw(self, op: Op) -> None:
        """Find out whether a random op repeats an earlier one.

        Each draw adds 1 to the seed, so a checkpoint that rewinds the generator brings an earlier seed back.
        """
        number = torch.initial_seed()
        torch.default_generator.manual_seed((number + 1) % 2**64)
        if (first := self._draws.setdefault(number, op)) is not op and op.backward:
            op.replays = first
            op.after.append(first)
