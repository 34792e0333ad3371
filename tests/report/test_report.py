import html
import json
import re
import shutil
import subprocess
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
from instances import chain, fork_join, random_cluster, random_graph, uniform_cluster
from matplotlib.figure import Figure

import laplacer as lp
from laplacer.cli import main
from laplacer.report import Report

BUDGET = lp.Budget(evaluations=50)
ODD_NAME = "</script><!--<img src=x onerror=document.title='run'>$x$ & é"


def report_of(graph, cluster, assignment):
    return Report(lp.Simulator(graph, cluster).plan(assignment), graph, cluster)


def slices(report, path):
    report.save_trace(path)
    return [event for event in json.loads(path.read_text())["traceEvents"] if event["ph"] == "X"]


@pytest.mark.parametrize(
    ("graph", "assignment", "sentence"),
    [
        (chain(4), [0, 0, 0, 0], "A chain of dependent ops bounds the step: it takes 100%"),
        (chain(2, size=6e9), [0, 1], "Transfers bound the step: 75% .* link 0 → 1"),
        (fork_join(4, 1, size=0), [0, 1, 1, 1, 0, 0], "Computing on device 1 bounds the step: .* 100%"),
        (chain(2).split_batch(2), [0, 1], "Filling and draining .* 67%"),
        (chain(2, seconds=0.0), [0, 1], "no op takes any time"),
    ],
)
def test_the_sentence_names_what_bounds_the_step(graph, assignment, sentence):
    assert re.search(sentence, report_of(graph, uniform_cluster(), assignment).bottleneck)


@pytest.mark.parametrize("microbatches", [1, 3])
def test_the_trace_holds_each_op_without_overlap_and_an_unbroken_critical_path(microbatches, tmp_path):
    graph, cluster = random_graph(3, 40), random_cluster(3)
    plan = lp.place(graph, cluster, "random", BUDGET, microbatches=microbatches)
    events = slices(Report(plan, graph, cluster), tmp_path / "trace.json")
    ops = sorted((event["name"], event["tid"] - 10) for event in events if event["cat"] == "forward")
    assert ops == sorted(zip(plan.op_names, plan.devices.tolist(), strict=True))
    assert any(event["cat"] == "transfer" for event in events)
    for first, second in pairwise(events):
        assert first["tid"] != second["tid"] or first["ts"] + first["dur"] <= second["ts"] + 1e-6
    assert " → " in (tmp_path / "trace.json").read_text("utf-8")
    critical = sum(event["dur"] for event in events if event["args"]["critical_path"])
    assert critical == pytest.approx(plan.step_time * 1e6)


def test_replicas_show_their_all_reduces(tmp_path):
    graph, cluster = chain(4, size=1e6, state=4e9, training=True), uniform_cluster(2)
    graph = replace(graph, gradient_bytes=graph.backward * 4e9, batch_size=8)
    plan = lp.place(graph, cluster, "contiguous", BUDGET, replicas=2)
    report = Report(plan, graph, cluster)
    events = slices(report, tmp_path / "trace.json")
    assert sum(event["args"]["bytes"] for event in events if event["cat"] == "all-reduce") == 16e9
    assert max(event["ts"] + event["dur"] for event in events) == pytest.approx(
        plan.step_time * 1e6, rel=0.01
    )
    assert report.bottleneck.startswith("Reducing gradients")
    report.save_html(tmp_path / "report.html")
    assert "the first of 2 replicas" in (tmp_path / "report.html").read_text("utf-8")


@pytest.mark.parametrize("cost_model", ["dataflow", "max_load"])
def test_another_cost_model_is_shown_under_the_stream_model_and_says_so(cost_model, tmp_path):
    graph, cluster = fork_join(), uniform_cluster()
    Report(lp.place(graph, cluster, "random", BUDGET, cost_model=cost_model), graph, cluster).save_html(
        tmp_path / "r.html"
    )
    assert f"step time is the {cost_model} model's" in html.unescape((tmp_path / "r.html").read_text("utf-8"))


def test_plots_draw_the_simulated_figures():
    graph, cluster = chain(2, size=2**30, state=2**30), uniform_cluster(memory=2**32, bandwidth=2**30)
    report = report_of(graph, cluster, [0, 1])
    timeline, memory, search = Figure().subplots(3)
    assert report.plot_timeline(timeline).get_xlim() == (0, 3000)
    assert [label.get_text() for label in timeline.get_yticklabels()] == [
        "device 0",
        "device 1",
        "link 0 → 1",
    ]
    assert [max(line.get_ydata()) for line in report.plot_memory(memory).lines] == [2, 4, 3, 4]
    assert [line.get_ydata()[-1] for line in report.plot_search(search).lines] == [3000, 2000]


def test_a_plan_for_another_graph_or_cluster_is_refused():
    plan = lp.Simulator(chain(), uniform_cluster()).plan([0, 0, 1, 1])
    with pytest.raises(lp.LaplacerError, match="another graph"):
        Report(plan, chain(5), uniform_cluster())
    with pytest.raises(lp.LaplacerError, match="another cluster"):
        Report(plan, chain(), uniform_cluster(bandwidth=1))


def test_place_writes_both_and_leaves_no_stale_ones(tmp_path):
    (tmp_path / "topo").write_text("GPU0 GPU1\nGPU0 X NV2\nGPU1 NV2 X\n")
    command = [
        "place",
        "graph=vgg16",
        f"cluster={tmp_path / 'topo'}",
        "gpu=V100",
        "placer=layers",
        f"out={tmp_path}",
    ]
    assert not main([*command, "granularity=module"])
    assert lp.load_plan(tmp_path / "plan.json").to_device_map()["network.features.0"] == 0
    assert (tmp_path / "report.html").exists() and (tmp_path / "trace.json").exists()
    assert not main([*command, "report=false"])
    assert not (tmp_path / "report.html").exists()


# Runs after the page's own script: points at the first op, zooms into it, and reads the pixels.
PROBE = """<script>
const send = (type, share) => canvas.dispatchEvent(new PointerEvent(type, {
  clientX: canvas.getBoundingClientRect().left + LEFT + share * plotWidth(),
  clientY: canvas.getBoundingClientRect().top + AXIS + ROW / 2}));
const colors = () => [0, 1, 2].map((row) => [...canvas.getContext("2d").getImageData(
  LEFT + 0.95 * plotWidth(), AXIS + (row + 0.2) * ROW, 1, 1).data].join());
const seen = {whole: colors()};
send("pointermove", 0.1); seen.tip = tip.textContent;
send("pointerdown", 0.05); send("pointerup", 0.2); seen.zoomed = colors();
document.getElementById("reset").click(); seen.reset = colors();
Object.assign(seen, {title: document.title, images: document.images.length,
  modules: [...document.querySelectorAll("#modules tbody tr")].map((row) => row.cells[0].textContent),
  fetched: performance.getEntriesByType("resource").length});
document.body.textContent = encodeURIComponent(JSON.stringify(seen));
</script>"""


def test_the_page_in_chromium(tmp_path):
    from urllib.parse import unquote

    if not (browser := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not installed")
    graph = replace(chain(2, size=1e9), op_names=(ODD_NAME, "second"), modules=(), name=ODD_NAME)
    page = tmp_path / "report.html"
    report_of(graph, uniform_cluster(), np.array([0, 1])).save_html(page)
    page.write_text(page.read_text("utf-8").replace("</body>", PROBE + "</body>"), "utf-8")
    flags = ["--headless", "--no-sandbox", "--disable-gpu", "--disable-background-networking"]
    flags += [
        "--host-resolver-rules=MAP * ~NOTFOUND",
        f"--user-data-dir={tmp_path / 'profile'}",
        "--dump-dom",
    ]
    dom = subprocess.run([browser, *flags, page.as_uri()], capture_output=True, text=True, timeout=180).stdout
    seen = json.loads(unquote(re.search(r"<body>(\S+)", dom)[1].removesuffix("</body></html>")))
    blue, empty = "68,119,170,255", "0,0,0,0"
    assert seen["whole"] == seen["reset"] == [empty, blue, empty] and seen["zoomed"] == [blue, empty, empty]
    assert seen["tip"].startswith(f"{ODD_NAME}\nforward on device 0, critical path\n1 s from 0")
    assert (seen["title"], seen["modules"]) == (f"{ODD_NAME} on 2 devices", [ODD_NAME, "second"])
    assert seen["images"] == seen["fetched"] == 0
