"""However a file is damaged, its reader gives something usable or a refusal that names the file."""

import json
import random
import re
import warnings
from pathlib import Path

import pytest

import laplacer as lp
from laplacer.experiments import read_results
from laplacer.experiments.reduce_report import make_tables as reduce_tables
from laplacer.experiments.reduce_report import read_reduce_results
from laplacer.experiments.tables import make_tables
from laplacer.spmv import DeviceModel, read_matrix

V1, V2 = Path(__file__).parent / "fixtures/v1", Path(__file__).parent / "fixtures/v2"
TRIES = 100
ODD = [
    *("", "0", "-1", "1", "2", "0.5", "1e308", "1e-320", "9" * 30, "0x" + "f" * 4300, "NaN", ".inf", "null"),
    *(
        "true",
        "[]",
        "{}",
        "[[1]]",
        '{"a": 1}',
        '""',
        '"a"',
        '"\\ud800"',
        "é",
        "\0",
        "\n",
        ",",
        "'",
        "*a",
        "!!set",
    ),
]
TOKEN = re.compile(r'"[^"\n]*"|[-+.\w]+|\[[^\[\]]*\]|\{[^{}]*\}')
LAYER = "forward_compute_time=1.5, backward_compute_time=2, activation_size=[8; 4], parameter_size=16"
NODE = {"supportedOnFpga": 1, "cpuLatency": 3, "fpgaLatency": 1, "size": 5, "colorClass": 7}
WORKLOAD = {
    "maxSizePerFPGA": 100,
    "maxFPGAs": 2,
    "maxCPUs": 1,
    "nodes": [{"id": 1, **NODE}, {"id": 2, **NODE}],
    "edges": [{"sourceId": 1, "destId": 2, "cost": 0.5, "size": 10}],
}
TOPOLOGY = """\
\tGPU0\tGPU1\tGPU2\tNIC0\tCPU Affinity
GPU0\t X \tNV4\tSYS\tPIX\t0-15
GPU1\tNV4\t X \tPHB\tPIX\t0-15
GPU2\tSYS\tPHB\t X \tSYS\t16-31
GPU 0: NVIDIA A100-SXM4-40GB (UUID: GPU-a)
GPU 1: NVIDIA A100-SXM4-40GB (UUID: GPU-b)
GPU 2: Tesla T4 (UUID: GPU-c)
"""
RESULTS = """\
graph,cluster,placer,seed,step_time,search_seconds,evaluations,fits,versus,step_time_dataflow,curve
g,c,a,0,0.5,2,10,true,[],0.6,"[[0.1,1,0.7],[1,9,0.5]]"
g,c,b,0,0.4,2,10,true,"[""a""]",0.5,[]
g,c,b,1,,2,10,false,[],,[]
"""
REDUCE = """\
method,overhead_seconds,mapping,ranks,nbytes,radix,segment_bytes,simulated_seconds,gain
binomial,5e-06,block,16,8.0,2,,6e-05,0.0
ring,5e-06,block,16,8.0,2,4.0,9e-05,-0.5
"""


def use_graph(path):
    graph = lp.load_graph(path)
    graph.save(path.with_name("again.json"))
    again = lp.load_graph(path.with_name("again.json"))
    assert again.fingerprint == graph.fingerprint
    for row in graph.sizes_of[graph.sizes_of >= 0]:
        assert (sizes := graph.op_sizes[row]) == again.op_sizes[row]
        assert (sizes.resized(2) or sizes).bytes_moved <= sizes.bytes_moved
    assert sum(block.ops.size for block in graph.repeated_blocks) <= graph.num_ops


def use_cluster(path):
    cluster = lp.load_cluster(path)
    cluster.save(path.with_name("again.yaml"))
    assert lp.load_cluster(path.with_name("again.yaml")).fingerprint == cluster.fingerprint


def use_plan(path):
    plan = lp.load_plan(path)
    plan.save(path.with_name("again.json"))
    assert str(lp.load_plan(path.with_name("again.json"))) == str(plan)


SAMPLES = {
    "graph.json": ((V1 / "graph.json").read_text(), use_graph),
    "graph-sizes.json": ((V2 / "graph-sizes.json").read_text(), use_graph),
    "plan.json": ((V1 / "plan.json").read_text(), use_plan),
    "cluster.yaml": ((V1 / "cluster.yaml").read_text(), use_cluster),
    "model.json": ((V1 / "spmv-model.json").read_text(), DeviceModel.load),
    "profile.txt": (f"node1 -- Input -- {LAYER}\nnode2 -- ReLU() -- {LAYER}\n\tnode1 -- node2\n", use_graph),
    "workload.json": (json.dumps(WORKLOAD), lambda path: (use_graph(path), use_cluster(path))),
    "topology.txt": (TOPOLOGY, use_cluster),
    "results.csv": (RESULTS, lambda path: make_tables(read_results(path))),
    "reduce.csv": (REDUCE, lambda path: reduce_tables(None, read_reduce_results(path))),
    "matrix.mtx": ("%%MatrixMarket matrix coordinate real general\n2 2 2\n1 1 1.5\n2 1 -3\n", read_matrix),
}


def damaged(text, rng):
    """One value replaced by an odd one or by another of the file's, or a stretch dropped or repeated."""
    start, end = rng.choice(list(TOKEN.finditer(text))).span()
    cut, digit = rng.randrange(len(text)), rng.choice(list(re.finditer(r"\d", text))).start()
    return rng.choice(
        [
            *[text[:start] + rng.choice(ODD) + text[end:]] * 5,
            text[:start] + rng.choice(TOKEN.findall(text)) + text[end:],
            *[text[:digit] + rng.choice("0129") + text[digit + 1 :]] * 3,
            text[:start] + text[cut:],
            text[:cut],
        ]
    )


def refusals(path, use, contents):
    count = 0
    for content in contents:
        path.write_bytes(content)
        try:
            with warnings.catch_warnings(action="ignore"):
                use(path)
        except lp.LaplacerError as error:
            assert path.name in str(error)
            count += 1
    return count


@pytest.mark.parametrize("name", SAMPLES)
def test_damaged_text(tmp_path, name):
    (text, use), rng = SAMPLES[name], random.Random(0)
    assert refusals(tmp_path / name, use, [text.encode()]) == 0
    assert refusals(tmp_path / name, use, (damaged(text, rng).encode() for _ in range(TRIES))) > TRIES / 5


def with_a_changed_byte(content, rng, within):
    at = rng.randrange(min(len(content), within))
    return content[:at] + rng.choice([b"", rng.randbytes(1), bytes([content[at] ^ 1])]) + content[at + 1 :]


def packed_graph(path):
    lp.load_graph(V1 / "graph.json").save(path)
    return use_graph


def policy(path):
    from laplacer.rl.policy_file import load_policy

    path.write_bytes((V1 / "policy.safetensors").read_bytes())
    return load_policy


def onnx_model(path):
    onnx = pytest.importorskip("onnx")
    text = """<ir_version: 8, opset_import: ["" : 18]>
    net (float[batch, 1, 2, 2] x) => (float[batch, 2] y)
    <float[1, 1, 1, 1] k = {1}, float[4, 2] w = {1, 2, 3, 4, 5, 6, 7, 8}, int64[1] rest = {-1}> {
        c = Conv(x, k)
        n = Shape<end = 1>(c)
        shape = Concat<axis = 0>(n, rest)
        flat = Reshape(c, shape)
        e = Einsum<equation = "ab,bc->ac">(flat, w)
        y = Relu(e)
    }"""
    onnx.save(onnx.parser.parse_model(text), path)
    return lambda path: lp.load_graph(path, batch_size=2, training=True).fingerprint


@pytest.mark.parametrize(
    ("name", "write"), [("g.json.gz", packed_graph), ("p.safetensors", policy), ("m.onnx", onnx_model)]
)
def test_damaged_bytes(tmp_path, name, write):
    use, rng = write(path := tmp_path / name), random.Random(0)
    content = path.read_bytes()
    assert refusals(path, use, [content]) == 0
    assert refusals(path, use, (with_a_changed_byte(content, rng, 1500) for _ in range(TRIES))) > TRIES / 5
