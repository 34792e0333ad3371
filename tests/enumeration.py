"""The best plan of a tiny problem, by trying every assignment in every order."""

import itertools

import networkx as nx
import numpy as np
from instances import random_cluster, random_graph

from laplacer.cost.model import evaluator_of


def best_step_time(model):
    """Infinity if nothing fits."""
    graph, devices = model.graph, range(model.cluster.num_devices)
    rows = np.array(list(itertools.product(devices, repeat=graph.num_groups)), np.uint32)
    digraph = nx.empty_graph(graph.num_ops, nx.DiGraph)
    digraph.add_edges_from(np.transpose(graph.edges).tolist())
    best = np.inf
    for order in nx.all_topological_sorts(digraph) if model.capabilities.uses_order else [graph.order]:
        times, overflow = evaluator_of(model).score(rows, np.array([order], np.uint32))
        best = min(best, times[overflow == 0].min(initial=np.inf))
    return best


def tiny_problem(seed, ops=5):
    """Unequal devices and shared links; by turns with pins and bars, and with tight memory."""
    graph, devices = random_graph(seed, ops), 2 + seed % 2
    if seed % 3 == 0 and graph.group_of[0] != graph.group_of[1]:
        graph = graph.pin(graph.op_names[0], 1).bar(graph.op_names[1], 1)
    everything = graph.state_bytes.sum() + graph.tensor_bytes.sum()
    return graph, random_cluster(seed, devices, 1e15 if seed % 4 < 2 else 1 + 0.65 * everything)
