import json

import numpy as np
import pytest
from workload_twin import largest_load_ms

import laplacer as lp
from laplacer.cost import MaxLoad
from laplacer.sources.partitioning import read_split


def workload():
    node = {"supportedOnFpga": 1, "cpuLatency": 30, "fpgaLatency": 3, "size": 60}
    return {
        "maxSizePerFPGA": 130,
        "maxFPGAs": 2,
        "maxCPUs": 1,
        "nodes": [
            {"id": 7, **node, "colorClass": 9},
            {"id": 8, **node},
            {"id": 9, **node, "supportedOnFpga": False},
            {"id": 10, **node, "colorClass": 9, "isBackwardNode": True},
        ],
        "edges": [{"sourceId": 7, "destId": 8, "cost": 0.5}, {"sourceId": 7, "destId": 9, "cost": 0.5}],
    }


def saved(path, data):
    path.write_text(json.dumps(data))
    return path


def load(path):
    return MaxLoad(lp.load_graph(path), lp.load_cluster(path))


def test_one_file_gives_graph_and_cluster(tmp_path):
    model = load(saved(tmp_path / "w.json", workload()))
    assert (model.graph.op_names, model.graph.group_of.tolist()) == (("7", "8", "9", "10"), [0, 1, 2, 0])
    assert [device.kind for device in model.cluster.devices] == ["accelerator", "accelerator", "CPU"]
    assert model.loads([[0, 1, 2]])[0] == pytest.approx([6.5e-3, 3.5e-3, 30e-3])
    assert model.fits([[0, 1, 2], [2, 2, 2], [0, 0, 2], [0, 1, 1]]).tolist() == [True, True, False, False]


@pytest.mark.parametrize(
    ("part", "change", "message"),
    [
        ("nodes", {"fpgaLatency": -1}, r"nodes\[1\].fpgaLatency = -1"),
        ("nodes", {"size": float("nan")}, r"nodes\[1\].size = nan"),
        ("nodes", {"id": 7}, "'7'|'8'"),
        ("edges", {"destId": 99}, "unknown op '99'"),
        ("edges", {"cost": 2}, r"edges\[1\].cost = 2"),
        ("edges", {"sourceId": 8, "destId": 7}, "cycle"),
    ],
)
def test_a_bad_workload_is_refused(tmp_path, part, change, message):
    data = workload()
    data[part][1] |= change
    with pytest.raises(lp.LaplacerError, match=rf"w\.json: .*({message})"):
        lp.load_graph(saved(tmp_path / "w.json", data))


@pytest.mark.parametrize(
    ("fpgas", "message"),
    [([[7], []], "node 8 is on no device"), ([[7, 8], [10]], "two devices"), ([[7], [], [8]], "3 entries")],
)
def test_a_bad_split_is_refused(tmp_path, fpgas, message):
    model = load(saved(tmp_path / "w.json", workload()))
    split = {"fpgas": [{"nodes": nodes} for nodes in fpgas], "cpus": [{"nodes": [9]}]}
    with pytest.raises(lp.LaplacerError, match=message):
        read_split(saved(tmp_path / "split.json", split), model.graph, model.cluster)


def test_published_workloads_and_expert_splits(shared_data):
    folder, rng = shared_data / "dnn-partitioning", np.random.default_rng(0)
    for name, known in json.loads((shared_data / "reference/max_load.json").read_text()).items():
        model, data = load(folder / name), json.loads((folder / name).read_text())
        row = rng.integers(model.cluster.num_devices, size=model.graph.num_groups)
        device_of = dict(zip(map(int, model.graph.op_names), row[model.graph.group_of], strict=True))
        assert 1e3 * model.step_times([row])[0] == pytest.approx(largest_load_ms(data, device_of), rel=1e-12)
        if "expert_ms" in known:
            path = folder / f"human-experts/{model.graph.name}_expert.json"
            load_ms = 1e3 * model.plan(read_split(path, model.graph, model.cluster)).step_time
            assert float(f"{load_ms:.6g}") == known["expert_ms"]
