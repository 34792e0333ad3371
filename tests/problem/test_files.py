import json
import tracemalloc

import pytest

import laplacer as lp
from laplacer.problem.files import read_text, write_atomic


@pytest.mark.parametrize("name", ["small.txt", "small.txt.gz"])
def test_a_small_file_reserves_little_memory(tmp_path, name):
    """Under `ulimit -v`, as on a cluster's login node, memory that is reserved counts as used."""
    write_atomic(tmp_path / name, "\ufeffa\r\nb")
    tracemalloc.start()
    try:
        text, (_, peak) = read_text(tmp_path / name), tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert text == "a\nb" and peak < 2**22


def test_a_workload_is_counted_before_its_nodes_are_checked(tmp_path, monkeypatch):
    monkeypatch.setattr("laplacer.problem.graph_data.MAX_OPS", 2)
    (path := tmp_path / "workload.json").write_text(json.dumps({"maxFPGAs": 1, "nodes": [{}] * 3}))
    for load in (lp.load_graph, lp.load_cluster):
        with pytest.raises(lp.LaplacerError, match="3 ops are past the limit of 2"):
            load(path)


def test_a_hugging_face_config_given_as_a_graph_names_its_folder(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    with pytest.raises(lp.LaplacerError) as refusal:
        lp.load_graph(tmp_path / "config.json")
    assert str(refusal.value).endswith(f"hf:{tmp_path}")


def test_a_no_break_space_is_named_on_its_own_line(tmp_path):
    (path := tmp_path / "c.yaml").write_text("name:\xa0lab\ndevices: [{kind: T4}]\n", "utf-8")
    with pytest.raises(lp.LaplacerError, match=r"line 1: .*no-break space"):
        lp.load_cluster(path)
