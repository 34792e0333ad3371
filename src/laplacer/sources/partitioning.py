"""The workloads and splits of msr-fiddle/dnn-partitioning. A workload holds a graph and its cluster."""

from typing import Annotated, Any

import numpy as np
from pydantic import BaseModel, ConfigDict, Field
from pydantic.alias_generators import to_camel

from laplacer.errors import LaplacerError
from laplacer.problem import Cluster, Graph, GraphBuilder
from laplacer.problem.arrays import Ints, ints
from laplacer.problem.cluster import MAX_DEVICES
from laplacer.problem.files import Column, PathLike, located, read_json, validate
from laplacer.problem.graph_data import check_op_count
from laplacer.problem.units import Quantity

ACCELERATOR, CPU = "accelerator", "CPU"
_NOMINAL_BANDWIDTH = 12e9  # for files whose edges have a cost but no size
_Devices = Annotated[int, Field(ge=0, le=MAX_DEVICES)]


class _Entry(BaseModel):
    """Other keys are let through: the published files carry several that mean nothing here."""

    model_config = ConfigDict(alias_generator=to_camel)


class _Node(_Entry):
    id: int
    supported_on_fpga: bool
    cpu_latency: Quantity
    fpga_latency: Quantity
    size: Quantity
    is_backward_node: bool = False
    color_class: int | None = None


class _Edge(_Entry):
    source_id: int
    dest_id: int
    cost: Quantity
    size: Quantity = 0.0


class _Workload(_Entry):
    memory: Annotated[Quantity, Field(gt=0, alias="maxSizePerFPGA")]
    accelerators: Annotated[_Devices, Field(alias="maxFPGAs")]
    cpus: Annotated[_Devices, Field(alias="maxCPUs")]
    nodes: Column[_Node]
    edges: Column[_Edge]

    @property
    def bandwidth(self) -> float:
        """The rate that turns an edge's cost into bytes. It gives the file's own sizes where those agree."""
        sized = [edge for edge in self.edges if edge.size and edge.cost]
        return sum(e.size for e in sized) / sum(e.cost / 1e3 for e in sized) if sized else _NOMINAL_BANDWIDTH


class _Part(_Entry):
    nodes: Column[int]


class _Split(_Entry):
    fpgas: list[_Part]
    cpus: list[_Part]


def is_workload(data: Any) -> bool:
    """Whether parsed JSON is meant as a dnn-partitioning workload."""
    keys = {"maxSizePerFPGA", "maxFPGAs", "maxCPUs"}
    return isinstance(data, dict) and "format" not in data and not keys.isdisjoint(data)


def _validated(data: Any) -> _Workload:
    if isinstance(nodes := data.get("nodes"), list):
        check_op_count(len(nodes))
    return validate(_Workload, data)


def workload_graph(data: Any, name: str) -> Graph:
    """One op per node, named by its id, with one output that takes the edges' `cost` to send."""
    workload, builder = _validated(data), GraphBuilder()
    outputs: dict[int, list[_Edge]] = {}
    for number, edge in enumerate(workload.edges):
        siblings = outputs.setdefault(edge.source_id, [])
        siblings.append(edge)
        if edge.cost != siblings[0].cost:
            raise LaplacerError(
                f"edges[{number}].cost = {edge.cost}, but an earlier edge from node {edge.source_id} costs "
                f"{siblings[0].cost}. A node has one output: give all its edges one cost."
            )
    for node in workload.nodes:
        builder.add_op(
            str(node.id),
            seconds={ACCELERATOR: node.fpga_latency / 1e3, CPU: node.cpu_latency / 1e3},
            state_bytes=node.size,
            weight_bytes=node.size,
            group=node.color_class,
            backward=node.is_backward_node,
        )
    bandwidth = workload.bandwidth
    for source, edges in outputs.items():
        builder.add_tensor(str(source), edges[0].cost / 1e3 * bandwidth, [str(e.dest_id) for e in edges])
    accelerators = tuple(range(workload.accelerators))
    barred = {str(node.id): accelerators for node in workload.nodes if not node.supported_on_fpga}
    return builder.build(name=name, barred=barred, info={"source": "dnn-partitioning"})


def workload_cluster(data: Any) -> Cluster:
    """The accelerators, then the CPUs, each of which can hold the whole workload."""
    workload = _validated(data)
    if not workload.accelerators + workload.cpus:
        raise LaplacerError("maxFPGAs and maxCPUs are both 0. Give at least one device.")
    bandwidth = workload.bandwidth
    everything = sum(n.size for n in workload.nodes) + sum(e.cost for e in workload.edges) / 1e3 * bandwidth
    devices: list[dict[str, Any]] = [
        {"kind": ACCELERATOR, "count": workload.accelerators, "memory": workload.memory},
        {"kind": CPU, "count": workload.cpus, "memory": max(np.ceil(everything) + 1, workload.memory)},
    ]
    devices = [entry for entry in devices if entry["count"]]
    name = " and ".join(f"{entry['count']} {entry['kind']}{'s' * (entry['count'] > 1)}" for entry in devices)
    return Cluster(devices, {"bandwidth": bandwidth}, name=name)


def read_split(path: PathLike, graph: Graph, cluster: Cluster) -> Ints:
    """A split file, such as an expert's, as one device per group."""
    data, device_of = read_json(path), dict[int, int]()
    with located(path):
        split = validate(_Split, data)
        for key, parts, kind in (("fpgas", split.fpgas, ACCELERATOR), ("cpus", split.cpus, CPU)):
            devices = [number for number, device in enumerate(cluster.devices) if device.kind == kind]
            if any(part.nodes for part in parts[len(devices) :]):
                raise LaplacerError(
                    f"{key} has {len(parts)} entries, for a cluster of {cluster.name}. Use its own workload."
                )
            for device, part in zip(devices, parts, strict=False):
                for node in part.nodes:
                    if device_of.setdefault(int(graph.group_of[graph.index_of(str(node))]), device) != device:
                        raise LaplacerError(f"node {node} or its colorClass is on two devices. Choose one.")
        for name, group in zip(graph.op_names, graph.group_of.tolist(), strict=True):
            if group not in device_of:
                raise LaplacerError(f"node {name} is on no device. Add it to one.")
    return ints([device_of[group] for group in range(graph.num_groups)])
