"""The stream model in plain Python, written from its definition in docs/cost-models.md."""

from collections import defaultdict

from laplacer.cost.host_times import copy_issue_seconds, host_overhead, issue_seconds
from laplacer.lowering.workspace import workspace_of


def _reads(graph):
    return list(zip(graph.read_tensor.tolist(), graph.read_op.tolist(), strict=True))


def step_time(sim, assignment, order):
    graph, cluster = sim.graph, sim.cluster
    device = [assignment[group] for group in graph.group_of]
    position = {op: index for index, op in enumerate(order)}
    inputs = defaultdict(list)
    for tensor, reader in sorted(_reads(graph), key=lambda read: position[graph.tensor_producer[read[0]]]):
        inputs[reader].append(tensor)
    finish, present, busy, to_issue = {}, {}, defaultdict(float), issue_seconds(graph, cluster)
    for op in order:
        target, copies = device[op], 0
        for tensor in inputs[op]:
            producer, size = graph.tensor_producer[tensor], graph.tensor_bytes[tensor]
            pair = device[producer], target
            if (tensor, target) in present:
                continue
            present[tensor, target] = finish[producer]
            if pair[0] != target and size > 0:
                copies += 1
                link = "link", cluster.link_of[pair]
                begins = max(finish[producer], busy[link])
                present[tensor, target] = busy[link] = (
                    begins + cluster.latency[pair] + size / cluster.bandwidth[pair]
                )
        thread = "thread", target * (cluster.processes == "per_device")
        if to_issue.any():
            overheads = [host_overhead(each) for each in cluster.devices]
            slowest = to_issue[op] + copies * copy_issue_seconds(cluster)
            busy[thread] += slowest * overheads[target] / max(overheads)
        begins = max(
            [busy["device", target], busy[thread], *(present[tensor, target] for tensor in inputs[op])]
        )
        finish[op] = busy["device", target] = begins + sim.op_seconds[op, target]
    return max(finish.values())


def peak_memory(sim, assignment, order):
    graph, devices = sim.graph, range(sim.cluster.num_devices)
    device = [assignment[group] for group in graph.group_of]
    position = {op: index for index, op in enumerate(order)}
    held = [
        [sum(graph.state_bytes[op] for op in order if device[op] == d)] * (len(order) + 1) for d in devices
    ]
    workspace = workspace_of(graph, sim.cluster)
    for op in order:
        held[device[op]][position[op]] += workspace.while_running[op]
        held[device[op]][-1] += workspace.at_end[op]
    for tensor, producer in enumerate(graph.tensor_producer):
        reads = {
            d: [position[op] for t, op in _reads(graph) if t == tensor and device[op] == d] for d in devices
        }
        copies = {d: (min(at), max(at)) for d, at in reads.items() if at and d != device[producer]}
        uses = reads[device[producer]] + [first for first, _ in copies.values()]
        home = {device[producer]: (position[producer], max(uses) if uses else len(order))}
        for d, (first, last) in (copies | home).items():
            for index in range(first, last + 1):
                held[d][index] += graph.tensor_bytes[tensor]
    return [max(levels) for levels in held]
