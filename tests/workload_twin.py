"""The max-load model read straight from a dnn-partitioning file, sharing no code with the library."""


def largest_load_ms(workload, device_of):
    """`device_of` maps node ids to devices. Asserts that the split is allowed."""
    accelerators, loads, held, colors = workload["maxFPGAs"], {}, {}, {}
    for node in workload["nodes"]:
        device = device_of[node["id"]]
        assert colors.setdefault(node.get("colorClass", str(node["id"])), device) == device
        assert device < accelerators + workload["maxCPUs"]
        if device < accelerators:
            held[device] = held.get(device, 0) + node["size"]
            assert node["supportedOnFpga"] and held[device] <= workload["maxSizePerFPGA"]
        loads[device] = loads.get(device, 0) + node["fpgaLatency" if device < accelerators else "cpuLatency"]
    charges = {}
    for edge in workload["edges"]:
        ends = {device_of[edge["sourceId"]], device_of[edge["destId"]]}
        charges |= {(edge["sourceId"], end): edge["cost"] for end in ends if len(ends) == 2}
    for (_, device), cost in charges.items():
        loads[device] += cost * (device < accelerators)
    return max(loads.values())
