"""`warm_start=DIR`: who may use it, checked before any work is done."""

from functools import partial
from typing import TypeGuard

from laplacer.errors import LaplacerError
from laplacer.placers.anneal import Anneal
from laplacer.placers.lpca_gat import LpcaGat
from laplacer.placers.protocol import Placer, SearchPlacer, Start, name_of
from laplacer.problem.files import PathLike
from laplacer.search import clock


def start_from(folder: PathLike, placer: Placer, replicas: int | str) -> Start:
    """What scores the start. Only listing the folder happens here."""
    with clock.stopped():  # the graph kernel is slow to import
        from laplacer.search.warm.carrying import score_warm_start
        from laplacer.search.warm.solved import find_plans

    if not improves_a_start(placer):
        raise LaplacerError(
            f"placer {name_of(placer)} does not improve a given plan, "
            "so it cannot use warm_start. Use anneal, exact, or lpca_gat with refine=true."
        )
    if replicas != 1:
        raise LaplacerError(
            f"warm_start cannot be combined with replicas = {replicas}. Leave one of them out."
        )
    return partial(score_warm_start, plans=find_plans(folder))


def improves_a_start(placer: Placer) -> TypeGuard[SearchPlacer]:
    if isinstance(placer, LpcaGat):
        return placer.refine
    return isinstance(placer, Anneal) or (isinstance(placer, SearchPlacer) and placer.uses_start)
