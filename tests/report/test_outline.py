import json
import re

import numpy as np
import pytest

import laplacer as lp
from laplacer.report import Report, outline
from laplacer.sources.generators import generate_graph


@pytest.mark.parametrize("microbatches", [1, 3])
def test_a_step_with_too_many_ops_is_drawn_in_runs_that_keep_its_ends_and_peaks(
    microbatches, monkeypatch, tmp_path
):
    graph = generate_graph("layered", 300)
    cluster = lp.Cluster([{"count": 5, "memory": 1e12}], {"bandwidth": 1e11})
    model = lp.Simulator(graph, cluster, microbatches)
    plan = model.plan(np.arange(graph.num_groups) * 4 // graph.num_groups)  # the last device stays idle
    monkeypatch.setattr(outline, "MOST_DRAWN", 100)
    monkeypatch.setattr(outline, "_SPANS", 100)
    report = Report(plan, graph, cluster)
    step, drawn = report._step, report._drawn
    assert sum(len(track.op) for track in drawn.tracks()) < 130
    for whole, joined in zip(step.tracks(), drawn.tracks(), strict=True):
        assert whole.nbytes.sum() == pytest.approx(joined.nbytes.sum())
        assert whole.start[:1].tolist() == joined.start[:1].tolist()
        assert whole.finish[-1:].tolist() == joined.finish[-1:].tolist()
        assert (joined.start[1:] >= joined.finish[:-1]).all()
    for device in range(4):
        assert drawn.memory(device)[1].max() == step.memory(device)[1].max()
    report.save_html(tmp_path / "report.html")
    report.save_trace(tmp_path / "trace.json")
    page = (tmp_path / "report.html").read_text()
    assert "too many ops to draw each" in page and f"<dd>{graph.num_ops:,}</dd>" in page
    spans = [
        one for one in json.loads((tmp_path / "trace.json").read_text())["traceEvents"] if one["ph"] == "X"
    ]
    assert any(re.fullmatch(r"f\d+ … f\d+ \(\d+ ops\)", one["name"]) for one in spans)
    assert max(one["args"].get("microbatch", 0) for one in spans) == microbatches - 1
