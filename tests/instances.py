"""Small graphs and clusters that many tests share."""

from dataclasses import replace

import numpy as np

from laplacer.cost.step_model import StepModel
from laplacer.lowering import Choices
from laplacer.problem import Cluster, GraphBuilder


def uniform_cluster(count=2, memory=1e15, bandwidth=1e9, latency=0.0):
    return Cluster([{"count": count, "memory": memory}], {"bandwidth": bandwidth, "latency": latency})


def chain(length=4, seconds=1.0, size=0.0, state=0.0, training=False):
    """Layers l0, l1, ...; when training, each has a backward op of the same time."""
    builder = GraphBuilder()
    for layer in range(length):
        builder.add_op(
            f"l{layer}", seconds=seconds, state_bytes=state, weight_bytes=state, module=f"m.{layer}"
        )
        readers = [f"l{layer + 1}"] * (layer + 1 < length) + [f"b{layer}"] * training
        builder.add_tensor(f"l{layer}", size, readers)
    for layer in reversed(range(length * training)):
        builder.add_op(f"b{layer}", seconds=seconds, group=f"l{layer}", backward=True, module=f"m.{layer}")
        if layer:
            builder.add_tensor(f"b{layer}", size, [f"b{layer - 1}"])
    return builder.build(name="chain")


def fork_join(width=4, depth=3, seconds=1.0, size=1e6, state=0.0):
    """`width` parallel chains of `depth` ops between a free source and a free sink."""
    builder = GraphBuilder()
    builder.add_op("source", seconds=0.0)
    builder.add_tensor("source", size, [f"op{branch}.0" for branch in range(width)])
    for branch in range(width):
        for step in range(depth):
            name = f"op{branch}.{step}"
            builder.add_op(name, seconds=seconds, state_bytes=state, weight_bytes=state, module=name)
            builder.add_tensor(name, size, [f"op{branch}.{step + 1}" if step + 1 < depth else "sink"])
    builder.add_op("sink", seconds=0.0)
    return builder.build(name="fork_join")


def random_graph(seed, ops=20):
    """Shuffled ops with shared groups, several outputs, zero times and sizes, and unread tensors."""
    rng = np.random.default_rng(seed)
    builder = GraphBuilder()
    for op in rng.permutation(ops):
        builder.add_op(
            f"n{op}",
            seconds=rng.uniform(0.1, 2) * (rng.random() > 0.15),
            state_bytes=float(rng.integers(0, 4) * 10**8),
            group=int(rng.integers(ops * 2)),
        )
        for _ in range(rng.integers(0, 3)):
            readers = rng.integers(op + 1, min(op + 8, ops), rng.integers(0, 4)) if op + 1 < ops else []
            builder.add_tensor(f"n{op}", float(rng.integers(0, 10) * 10**8), [f"n{r}" for r in readers])
    return builder.build(name=f"random{seed}")


def traced_like(graph):
    """The same ops and tensors, with estimated times, gradients and an optimizer, as a trace has them."""
    rng = np.random.default_rng(graph.num_ops)
    return replace(
        graph,
        seconds=np.full(graph.num_ops, np.nan),
        flops=1e13 * graph.seconds,
        gradient_bytes=graph.state_bytes * rng.integers(5, size=graph.num_ops),
        info={"optimizer": "adam"},
    )


def random_gpus(seed, count=3):
    """Their host is about as slow as the ops of `traced_like(random_graph(...))`."""
    rng = np.random.default_rng(seed)
    devices = [
        {
            "kind": "V100",
            "memory": 1e15,
            "speed": rng.choice([0.5, 1.0, 2.0]),
            "host_overhead": rng.choice([0.1, 0.3]),
        }
        for _ in range(count)
    ]
    cluster = Cluster(devices, {"bandwidth": 1e9, "latency": 0.01})
    return cluster.with_processes(rng.choice(["one", "per_device"]))


def random_cluster(seed, count=3, memory=1e15):
    """Unequal devices on up to two hosts, with shared and unequal links."""
    rng = np.random.default_rng(seed)
    devices = [
        {"memory": memory, "speed": rng.choice([0.5, 1.0, 2.0]), "host": f"h{rng.integers(2)}"}
        for _ in range(count)
    ]
    bus = {"from": [0], "to": list(range(count)), "bandwidth": 2e9, "latency": 0.02, "shared": "bus"}
    return Cluster(
        devices,
        {"bandwidth": 1e9, "latency": 0.01},
        network={"bandwidth": 5e8, "latency": 0.1},
        links=[bus] * int(rng.integers(2)),
    )


def random_order(graph, rng):
    """A random topological order."""
    key = rng.random(graph.num_ops)
    producers, readers = graph.edges
    for op in graph.order:
        key[op] += key[producers[readers == op]].max(initial=0)
    return np.argsort(key)


def rescored(plan, graph, cluster):
    """The same devices, order and choices, with every figure computed afresh."""
    step, assignment, order = StepModel.of_plan(plan, graph, cluster)
    return step.plan(assignment, order, plan.reduction)


def replicated(graph, cluster, replica_devices, microbatches=1):
    return StepModel(graph, cluster, Choices("op", microbatches, np.array(replica_devices, np.int32)))
