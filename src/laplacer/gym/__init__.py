"""Gymnasium environments. Importing this registers `laplacer/Placement-v0` and `laplacer/Scheduling-v0`."""

from laplacer.errors import import_extra

_gymnasium = import_extra("gymnasium", "gym")

for _name in ("Placement", "Scheduling"):
    _gymnasium.register(
        f"laplacer/{_name}-v0",
        entry_point=f"laplacer.gym.{_name.lower()}:{_name}",
        vector_entry_point=f"laplacer.gym.{_name.lower()}:Vector{_name}",
    )
