from laplacer.experiments import Built, Experiment, Grid, Run
from laplacer.placers.catalog import placer_named

ONE_RUN = {"methods": ["single"], "budgets": [{"evaluations": 1}]}


def run_of(folder, **keys):
    def build(kind, name, settings):
        return Built(placer_named(name) if kind == "placer" else name, {"name": name})

    return Run(Grid("one", Experiment(**ONE_RUN, **keys), build), folder)


def test_clusters_that_differ_only_in_host_overhead_get_results_of_their_own(tmp_path):
    clusters = {
        str(delay): {"devices": [{"kind": "A100", "host_overhead": delay}]} for delay in ("0 s", "1 s")
    }
    run = run_of(tmp_path, graphs=["vgg16"], clusters=clusters)
    list(run.execute(run.pending(), workers=0))
    quick, slow = run.rows()
    assert quick.step_time < 1 and slow.step_time > 10


def test_optimizers_with_equal_state_and_unequal_workspace_share_no_cell(tmp_path):
    graphs = {name: {"source": "vgg16", "optimizer": name} for name in ("adam", "fused_adam")}
    run = run_of(tmp_path, graphs=graphs | {"vgg16": {}}, clusters=["1xA100"])
    adam, fused, default = (cell.key for cell in run.grid.cells)
    assert adam == default != fused


def test_a_count_of_seeds_may_be_in_quotes():
    assert Experiment(**ONE_RUN, graphs=["g"], clusters=["c"], seeds="2").seeds == [0, 1]
