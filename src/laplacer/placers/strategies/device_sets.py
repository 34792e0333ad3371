"""On unequal devices or links, a placer says which set of devices gets which stage."""

import numpy as np

from laplacer.cost.strategies.memory import kept_by_layer
from laplacer.cost.strategies.step import StrategyStep
from laplacer.lowering.replicas import device_set_cluster
from laplacer.problem import Cluster, Graph, GraphBuilder, Plan
from laplacer.problem.arrays import Floats, Ints, ints


def order_matters(step: StrategyStep) -> bool:
    """Whether sets differ, or some could be joined by faster links. Two sets are tried both ways anyway."""
    job, devices = step.times.job, step.way.devices
    if len(devices) < 3:
        return False
    first = devices[:, 0, 0]
    if len(set(job.kind_of[first])) > 1 or len(set(job.memory_limits(devices))) > 1:
        return True
    from scipy.sparse.csgraph import minimum_spanning_tree  # slow to import, and seldom needed

    slowness = 1 / job.cluster.bandwidth[np.ix_(first, first)]
    slowness /= slowness.max()
    np.fill_diagonal(slowness, 0)
    return bool(slowness.diagonal(1).sum() > minimum_spanning_tree(slowness).sum() * (1 + 1e-6))


def layer_problem(step: StrategyStep) -> tuple[Graph, Cluster]:
    """The model as a chain of layers, and a device for each of the step's sets."""
    job, way = step.times.job, step.way
    grid = ints(way.devices.reshape(way.pipeline, -1).T)
    sets = device_set_cluster(job.cluster, grid, job.seconds_alone, job.memory_limits(way.devices))
    microbatches = min(way.schedule.microbatches, 2 * way.pipeline)
    return _layer_graph(step, microbatches).split_batch(microbatches), sets


def in_placed_order(sets: Ints, plan: Plan) -> Ints:
    """The sets of devices, sorted by the mean layer that a plan for `layer_problem` gives each."""
    layers = [int(name.partition(".")[0]) for name in plan.op_names]
    counts, sums = (np.bincount(plan.devices, each, len(sets)) for each in (None, layers))
    return ints(sets[np.argsort(np.where(counts, sums / counts.clip(1), np.inf), kind="stable")])


def _layer_graph(step: StrategyStep, microbatches: int) -> Graph:
    """An op for each pass of each layer on one rank, with its time on each kind of device."""
    job, costs, builder = step.times.job, step.times.costs, GraphBuilder()
    kinds = [job.cluster.devices[device] for device in job.one_of_each_kind]
    kept, passed_on = kept_by_layer(costs, step.stages), costs.activations.passed_on
    resident = step.memory.in_step[:, :3].sum() * costs.state.weights / costs.state.weights.sum()

    def by_kind(seconds: Floats) -> dict[str, float]:
        return {kind.kind: own * kind.speed * microbatches for kind, own in zip(kinds, seconds, strict=True)}

    for layer in range(count := job.anatomy.layers.count):
        forward, backward, seconds = f"{layer}", f"{layer}.backward", costs.seconds[..., layer]
        builder.add_op(forward, seconds=by_kind(seconds[:, 0]), state_bytes=resident[layer], group=layer)
        if layer:
            builder.add_tensor(f"{layer - 1}", passed_on[layer - 1] * microbatches, [forward])
        if job.is_training:
            builder.add_op(backward, seconds=by_kind(seconds[:, 1:3].sum(axis=1)), group=layer, backward=True)
            builder.add_tensor(forward, kept[layer] * microbatches, [backward])
        if job.is_training and layer + 1 < count:
            builder.add_tensor(f"{layer + 1}.backward", passed_on[layer] * microbatches, [backward])
    return builder.build(name=f"the layers of {job.graph.name}", batch_size=microbatches)
