"""Which of a built-in cost model's rules a subclass replaces.

Fast annealers, bounds, proofs and the step of replicas have the built-in rules compiled in. Each of them
asks here whether those rules still hold.
"""

from typing import NamedTuple

_TIME = frozenset({"step_times", "_step_times", "loads"})
_MEMORY = frozenset({"fits", "peak_memory", "_peak_memory", "_excess"})
_OTHERS = frozenset({"lower_bound", "timeline", "plan", "op_seconds"})


class Overrides(NamedTuple):
    base: type  # the nearest built-in cost model among the model's classes
    names: frozenset[str]  # the members that the model has replaced

    @classmethod
    def of(cls, model: object) -> "Overrides":
        base = next(
            kind
            for kind in type(model).__mro__
            if kind.__module__.startswith("laplacer.cost.") and "name" in vars(kind)
        )

        def is_replaced(name: str) -> bool:
            return name in vars(model) or getattr(type(model), name) is not getattr(base, name)

        members = filter(lambda name: hasattr(base, name), _TIME | _MEMORY | _OTHERS)
        return cls(base, frozenset(filter(is_replaced, members)))

    @property
    def time(self) -> bool:
        return bool(self.names & _TIME)

    @property
    def memory(self) -> bool:
        return bool(self.names & _MEMORY)

    def keeps_rules_of(self, base: type) -> bool:
        """Whether the model times and fits every plan as that built-in one does, given its op times."""
        return self.base is base and not (self.time or self.memory)
