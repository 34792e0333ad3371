"""Which strategies make sense for a graph on a cluster, and which of those `apply` can run."""

import math

from laplacer.errors import LaplacerError
from laplacer.lowering.batch import check_parts
from laplacer.lowering.strategies.anatomy import Anatomy
from laplacer.lowering.strategies.parallelism import Parallelism
from laplacer.lowering.strategies.schedules import LOOPED, Schedule
from laplacer.problem import Cluster, Graph, Strategy
from laplacer.problem.strategy import given_fields

NO_PAIRS = "its blocks have no pairs of linear layers that hold much of their weights and can be split"
NO_GENERATION = "`apply` does not generate through a pipeline"
_MOST_PASSES = 2_000_000  # of one kind in a step, over all stages or layers


def divisors(number: int) -> list[int]:
    small = [each for each in range(1, math.isqrt(number) + 1) if number % each == 0]
    return sorted({*small, *(number // each for each in small)})


def check_strategy(graph: Graph, anatomy: Anatomy, cluster: Cluster, given: Strategy) -> None:
    """Refuse fields that no values of the others could complete."""
    data, tensor, pipeline = (degree or 1 for degree in (given.data, given.tensor, given.pipeline))
    if data * tensor * pipeline > cluster.num_devices:
        raise LaplacerError(
            f"data × tensor × pipeline is at least {data * tensor * pipeline}, and {cluster.name} has only "
            f"{cluster.num_devices} devices. Lower one of them."
        )
    _check_batch(graph, given)
    if tensor > 1:
        _check_tensor(graph, anatomy, tensor, bool(given.sequence_parallel))
    _check_stages(graph, anatomy, given)
    if given.data and given.shard_size and given.data % given.shard_size:
        raise LaplacerError(
            f"strategy.shard_size = {given.shard_size} does not divide data = {data}. "
            f"Choose from {divisors(data)}."
        )


def _check_batch(graph: Graph, given: Strategy) -> None:
    batch, data, size = graph.batch_size or 1, given.data or 1, given.microbatch_size
    if batch % (data * (size or 1)):
        named = [
            f"{key} = {n}" for key, n in given_fields(given).items() if key in ("data", "microbatch_size")
        ]
        raise LaplacerError(
            f"{' with '.join(named)} does not divide the batch of {batch}. "
            f"Choose data × microbatch_size from {divisors(batch)}, or another batch."
        )
    check_parts(graph, batch // (data * size) if size else 1, data)


def _check_tensor(graph: Graph, anatomy: Anatomy, degree: int, by_position: bool) -> None:
    if anatomy.split is None:
        raise LaplacerError(f"{graph.name} cannot take tensor = {degree}: {NO_PAIRS}. Use tensor=1.")
    if anatomy.split.divisor % degree:
        raise LaplacerError(
            f"strategy.tensor = {degree} does not divide the heads and the widths of {graph.name}. "
            f"Choose from {divisors(anatomy.split.divisor)}."
        )
    if by_position and not splits_by_position(graph, anatomy, degree):
        raise LaplacerError(
            f"sequence parallelism cannot split the positions of {graph.name} into {degree} equal parts. "
            "Pad the sequence to a multiple of that, or leave sequence_parallel out."
        )


def splits_by_position(graph: Graph, anatomy: Anatomy, degree: int) -> bool:
    """Whether all that layers hand on is batch × positions × features, with positions that divide."""
    makers = {anatomy.flow.sizes[op] for op in graph.tensor_producer[anatomy.layers.is_carried].tolist()}
    results = [sizes.results[0] if sizes else None for sizes in makers]
    return all(each and len(each.shape) == 3 and each.shape[1] % degree == 0 for each in results)


def _check_stages(graph: Graph, anatomy: Anatomy, given: Strategy) -> None:
    blocks, counts = len(anatomy.layers.blocks), given.stage_blocks or ()
    stages = (given.pipeline or 1) * (given.virtual_stages or 1)
    if max(stages, len(counts)) > 1 and anatomy.layers.no_pipeline:
        raise LaplacerError(
            f"{graph.name} cannot be cut into stages: {anatomy.layers.no_pipeline}. Use pipeline=1, "
            "or place its ops without a strategy, with microbatches=auto."
        )
    if stages > blocks + 2:
        raise LaplacerError(f"{graph.name} has {blocks} blocks, too few for {stages} stages. Use fewer.")
    if counts and (sum(counts) != blocks or 0 in counts[1:-1] or len(counts) % stages):
        raise LaplacerError(
            f"strategy.stage_blocks = {list(counts)}. Give a count for each of pipeline × virtual_stages "
            f"stages, {blocks} in all. Only the first and the last may be 0."
        )
    if (given.virtual_stages or 1) > 1 and (given.schedule not in (None, *LOOPED) or given.pipeline == 1):
        raise LaplacerError(
            f"strategy.virtual_stages = {given.virtual_stages} needs a pipeline with one of the schedules "
            f"{' and '.join(LOOPED)}. Change one of them."
        )
    if given.recompute not in (None, "none") and not (blocks and graph.backward.any()):
        lack = "has no list of blocks" if graph.backward.any() else "has no backward pass"
        raise LaplacerError(f"{graph.name} {lack}, so there is nothing to recompute. Leave recompute out.")


def can_be_simulated(anatomy: Anatomy, schedule: Schedule) -> bool:
    units = schedule.stages if schedule.ranks > 1 else anatomy.layers.count
    return schedule.microbatches % schedule.rounds == 0 and schedule.microbatches * units <= _MOST_PASSES


def refusal(anatomy: Anatomy, way: Parallelism, recompute: int | str | None) -> str:
    """Why PyTorch's engines cannot run this strategy, and what to do about it. Empty if they can run it."""
    name, ranks, _, microbatches, is_training = way.schedule
    if anatomy.assumptions:
        return f"the model's work depends on its data, and its graph counts {anatomy.assumptions}"
    if anatomy.recomputes and (ranks > 1 or way.sequence_parallel):
        return "the model's own checkpoints cannot be split this way. Turn them off, and use `recompute`"
    if way.tensor > 1 and anatomy.split and anatomy.split.doubt:
        return f"the model may not run with its layers split, since {anatomy.split.doubt}. Use tensor=1"
    if way.tensor > 1 and way.sequence_parallel and not (anatomy.split and anatomy.split.is_planned):
        return "sequence parallelism needs a model with a `tp_plan`. Use sequence_parallel=false"
    if ranks == 1:
        return ""
    if way.offload:
        return "offload does not run in a pipeline. Use pipeline=1"
    if anatomy.generates:
        return f"{NO_GENERATION}. Use pipeline=1, or give these degrees to a serving engine"
    if not is_training:
        return (
            "" if name == "gpipe" else "a pipeline without a backward pass has the schedule gpipe. Use that"
        )
    if name == "zero_bubble" and recompute not in (None, "none"):
        return "zero_bubble would recompute a block for each of its weights. Use another schedule"
    if name == "zero_bubble" and anatomy.reused_weight:
        return (
            f"zero_bubble cannot share the weight of {anatomy.reused_weight} among ops. Use another schedule"
        )
    if name == "1f1b" and microbatches < ranks:
        return "1f1b needs a micro-batch for each stage. Use the schedule gpipe, or smaller micro-batches"
    if name in LOOPED and microbatches % ranks:
        return f"{name} needs a multiple of {ranks} micro-batches. Use another schedule or microbatch_size"
    return ""
