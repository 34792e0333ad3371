"""The dataflow model in plain Python, with every arrival, bus and device as an event of its own."""

import heapq
from collections import deque

ARRIVAL, BUS, DEVICE = range(3)


def step_time(sim, assignment):
    graph, device_of = sim.graph, [int(assignment[group]) for group in sim.graph.group_of]
    reads = list(zip(graph.read_tensor.tolist(), graph.read_op.tolist(), strict=True))
    missing = [sum(reader == op for _, reader in reads) for op in range(graph.num_ops)]
    queues, events, now = {}, [], 0.0

    def join(kind, device, item):
        if (kind, device) not in queues:
            queues[kind, device] = deque()
            heapq.heappush(events, (now, kind, device))
        queues[kind, device].append(item)

    def arrive(time, op, readers):
        for reader in readers:
            heapq.heappush(events, (time, ARRIVAL, graph.op_names[op], graph.op_names[reader], reader))

    for op in range(graph.num_ops):
        if not missing[op]:
            join(DEVICE, device_of[op], op)
    while events:
        now, kind, *_, subject = heapq.heappop(events)
        if kind == ARRIVAL:
            missing[subject] -= 1
            if not missing[subject]:
                join(DEVICE, device_of[subject], subject)
        elif not queues[kind, subject]:
            del queues[kind, subject]
        elif kind == BUS:
            op, end, size, readers = queues[kind, subject].popleft()
            end = max(now, end) + size / min(sim.cluster.bandwidth[subject, device_of[r]] for r in readers)
            arrive(end, op, readers)
            heapq.heappush(events, (end + sim.bus_gap, BUS, subject))
        else:
            op = queues[kind, subject].popleft()
            end = now + sim.op_seconds[op, subject]
            for tensor in (graph.tensor_producer == op).nonzero()[0]:
                readers = [reader for read, reader in reads if read == tensor]
                arrive(end, op, [reader for reader in readers if device_of[reader] == subject])
                if remote := [reader for reader in readers if device_of[reader] != subject]:
                    join(BUS, subject, (op, end, graph.tensor_bytes[tensor], remote))
            heapq.heappush(events, (end + sim.op_gap * (end > now), DEVICE, subject))
    return now
