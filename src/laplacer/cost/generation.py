"""A plan's figures for generation: the first token, the rate of the others, and the largest batch."""

import math
import warnings
from dataclasses import replace

import numpy as np

from laplacer.cost.step_model import StepModel
from laplacer.cost.stream import Simulator
from laplacer.errors import LaplacerError
from laplacer.lowering.buffers import buffers_of, levels
from laplacer.lowering.copies import copies_of
from laplacer.lowering.generation import cache_bytes, decoding_graph
from laplacer.lowering.workspace import workspace_of
from laplacer.problem import Cluster, Graph, Plan
from laplacer.problem.arrays import Ints
from laplacer.problem.generation_facts import DECODING, generation_facts
from laplacer.problem.op_sizes import NO_BATCH
from laplacer.problem.strategy_results import Generation


def with_generation(plan: Plan, graph: Graph, cluster: Cluster) -> Plan:
    """The plan with `generation` filled in, if its graph generates and its step time is the stream model's.

    Each decoding step runs on the plan's devices and in its order, and ends before the next one starts.
    """
    facts = generation_facts(graph.info)
    if facts is None or DECODING not in graph.info or plan.cost_model != Simulator.name:
        return plan
    step, assignment, order = StepModel.of_plan(plan, graph, cluster)
    prefill, devices = step.lowered.graph, step.lowered.cluster
    decoding = decoding_graph(prefill)
    try:
        (seconds,) = Simulator(decoding, devices).step_times(assignment[None], order)
    except LaplacerError as error:  # measured times cover only the prefill
        warnings.warn(f"decoding is not timed: {error}", stacklevel=1)
        return plan
    parts = prefill.microbatches * prefill.replicas
    share = _room_for_samples(prefill, devices, assignment[prefill.group_of], order)
    generation = Generation(
        first_token_time=plan.step_time,
        tokens_per_second=facts.samples / float(seconds),
        largest_batch=math.floor(share * facts.samples / parts + 1e-9) * parts,
    )
    return replace(plan, generation=generation)


def _room_for_samples(graph: Graph, cluster: Cluster, device: Ints, order: Ints) -> float:
    """How many times the batch could grow, before some device overflows at some op."""
    copies, cache = copies_of(graph, order, device), cache_bytes(graph)
    buffers = buffers_of(graph, order, device, copies, workspace_of(graph, cluster))
    tensor = np.concatenate([np.arange(graph.num_tensors), copies.tensor])
    # After the tensors and their copies come the workspaces. Those held at the end are casts of weights.
    is_fixed = np.append(
        graph.tensor_batch_dim[tensor] == NO_BATCH, buffers.first[len(tensor) :] == len(order)
    )
    weights, caches = (
        np.bincount(device, each, cluster.num_devices) for each in (graph.state_bytes - cache, cache)
    )
    room = math.inf
    for number, rows in enumerate(buffers.on_each(cluster.num_devices)):
        fixed, growing = (
            levels(buffers.first[rows], buffers.last[rows] + 1, buffers.nbytes[rows] * chosen[rows])[1]
            for chosen in (is_fixed, ~is_fixed)
        )
        free, needed = cluster.memory[number] - weights[number] - fixed, caches[number] + growing
        room = min(room, (free[needed >= 1] / needed[needed >= 1]).min(initial=math.inf))
    return float(room)
