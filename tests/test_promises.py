"""Programs written against a release keep working, and its files keep opening."""

import inspect
import json
import subprocess
import sys
from dataclasses import fields
from importlib import import_module
from pathlib import Path

import pytest

import laplacer as lp
from laplacer.cli import VERBS
from laplacer.experiments import read_results
from laplacer.placers import PLACERS, Pretrained
from laplacer.spmv import DeviceModel

FIXTURES = Path(__file__).parent / "fixtures"
PACKAGES = ("collectives", "cost", "nn", "placers", "report", "rl", "runtime", "similarity", "spmv")


def arguments(thing):
    is_plain = not callable(thing) or (isinstance(thing, type) and issubclass(thing, Exception))
    return [] if is_plain else list(inspect.signature(thing).parameters)


def public_api():
    """Each public name, method, placer and verb, with its arguments or keys."""
    api = {}
    for module in (lp, *(getattr(lp, package) for package in PACKAGES)):
        for name in module.__all__:
            api[f"{module.__name__}.{name}"] = arguments(thing := getattr(module, name))
            for method, member in (
                inspect.getmembers(thing, inspect.isfunction) if isinstance(thing, type) else ()
            ):
                if not method.startswith("_") and member.__module__.startswith("laplacer"):
                    api[f"{module.__name__}.{name}.{method}"] = arguments(member)
    api |= {f"placer={name}": arguments(kind) for name, kind in PLACERS.items()}
    configs = {verb: import_module(f"laplacer.cli.{verb}").Config for verb in VERBS}
    return api | {
        f"laplacer {verb}": [key.name for key in fields(config)] for verb, config in configs.items()
    }


def test_no_public_name_or_argument_has_gone_or_moved():
    current = public_api()
    for name, promised in json.loads((FIXTURES / "public_api.json").read_text()).items():
        assert current.get(name, ["gone"])[: len(promised)] == promised, name
        assert name in current


def test_a_version_1_plan_scores_the_same_on_its_graph_and_cluster():
    graph, cluster = lp.load_graph(FIXTURES / "v1/graph.json"), lp.load_cluster(FIXTURES / "v1/cluster.yaml")
    plan = lp.load_plan(FIXTURES / "v1/plan.json")
    assert (graph.pinned, graph.barred, plan.microbatches) == ({"l0": 0}, {"l2": (0,)}, 2)
    assert (graph.fingerprint, cluster.fingerprint) == (plan.graph_fingerprint, plan.cluster_fingerprint)
    again = lp.Simulator(graph, cluster, plan.microbatches).plan(*plan.resolve(graph))
    assert (again.step_time, *again.peak_memory) == pytest.approx((plan.step_time, *plan.peak_memory))


def test_a_version_1_policy_places():
    graph, cluster = lp.load_graph(FIXTURES / "v1/graph.json"), lp.load_cluster(FIXTURES / "v1/cluster.yaml")
    plan = lp.place(graph, cluster, Pretrained(weights=str(FIXTURES / "v1/policy.safetensors")))
    assert plan.devices[plan.op_names.index("l0")] == 0


def test_version_1_results_and_device_models_open():
    rows = read_results(FIXTURES / "v1/results.csv")
    assert [(row.graph, row.placer, row.seed, row.fits) for row in rows] == [("resnet50", "heft", 0, True)]
    assert rows[0].curve[-1][2] == pytest.approx(rows[0].step_time)
    assert DeviceModel.load(FIXTURES / "v1/spmv-model.json").kind == "cpu"


def test_placing_leaves_torchs_thread_count_alone():
    program = (
        "import torch, laplacer as lp\n"
        "torch.set_num_threads(1), torch.get_num_threads()\n"
        "lp.place(lp.load_graph('vgg16'), lp.load_cluster('4xV100-pcie'), 'heft')\n"
        "print(torch.get_num_threads())"
    )
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "1\n"


def test_placers_that_do_not_learn_import_no_torch():
    program = (
        "import sys, laplacer as lp\n"
        "for placer in ('single', 'heft', 'anneal'):\n"
        "    graph, cluster = lp.load_graph('vgg16'), lp.load_cluster('4xV100-pcie')\n"
        "    lp.place(graph, cluster, placer, lp.Budget(evaluations=20))\n"
        "print('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "False\n"
