"""The problem and its answer: graphs, clusters, plans and their files."""

from laplacer.problem.builder import GraphBuilder
from laplacer.problem.cluster import Cluster
from laplacer.problem.device import Device
from laplacer.problem.graph import Graph
from laplacer.problem.plan import Plan, load_plan
from laplacer.problem.strategy import Strategy

__all__ = ["Cluster", "Device", "Graph", "GraphBuilder", "Plan", "Strategy", "load_plan"]
