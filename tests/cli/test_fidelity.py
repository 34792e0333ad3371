"""`laplacer bench experiment=fidelity` on a made-up data folder, and `laplacer profile fit=true`."""

import csv
import json
from pathlib import Path

import pytest

import laplacer as lp

pytestmark = pytest.mark.slow

TINY_GPT = {"model_type": "gpt2", "n_embd": 32, "n_head": 2, "n_layer": 1, "vocab_size": 64}
FILES = {
    "kernels/aic_gemm.csv": "gpu,dtype,m,n,k,time_ms,source\nH100-SXM-80GB,bf16,8192,8192,8192,3.0,aic:x\n",
    "models/neusight_model_configs.json": json.dumps({"tiny": TINY_GPT}),
    "models/neusight_models.csv": "gpu,model,mode,batch,seq_len,execution,total_ms\n"
    "T4,tiny,train,2,16,eager,4\nT4,tiny,train,2,16,compiled,4\n",
    "models/timm_eager.csv": "gpu,model,mode,batch,image_px,layout,torch,step_ms,params_millions\n"
    "RTX3090,no_such_model,inference,8,32,nchw,2.4.0,1,1\n",
}
KEYS = ("bench", "experiment=fidelity", "data=data", "out=o")


@pytest.fixture
def data(laplacer):
    for name, text in FILES.items():
        (path := Path("data", name)).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    return Path("data")


def test_predictions_stand_beside_measurements_and_a_second_run_uses_the_cache(laplacer, data, monkeypatch):
    pytest.importorskip("transformers")
    result = laplacer(*KEYS, "experiment.cache=cache")
    assert result.status == 0 and "Steps left out" in result.out
    text = Path("o/comparisons.csv").read_text()
    eager, compiled, product = csv.DictReader(text.splitlines())
    assert (eager["split"], eager["gpu"], float(eager["measured"])) == ("test", "T4", 0.004)
    assert float(compiled["predicted"]) < float(eager["predicted"]) and float(eager["predicted"]) > 1e-3
    assert 2 * 8192**3 / 989e12 < float(product["predicted"]) < 2e-3
    assert f"{1 - float(product['predicted']) / 3e-3:.1%}" in Path("o/tables.md").read_text()
    assert Path("o/fidelity.png").read_bytes().startswith(b"\x89PNG")
    monkeypatch.setattr("laplacer.fidelity.models._trace", None)
    assert laplacer(*KEYS, "experiment.cache=cache").status == 0
    assert Path("o/comparisons.csv").read_text() == text


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("data=null", "data is missing"),
        ("data=nowhere", "holds no measurements"),
        ("experiment.sources=[aik]", "'aic'"),
        ("experiment.sources=[timm_eager]", "nothing could be compared"),
        ("experiment.share=2", "share"),
        ("seeds=3", "takes no seeds"),
    ],
)
def test_a_bad_key_is_refused(laplacer, data, key, message):
    result = laplacer(*(one for one in KEYS if one[:5] != key[:5] or key[:5] != "data="), key)
    assert result.status != 0 and message in result.err


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("3.0", "-1", "aic_gemm.csv: line 2"),
        ("time_ms", "time", "'time_ms' is missing"),
        ("H100", "Z9", "Z9"),
    ],
)
def test_a_bad_row_is_refused(laplacer, data, old, new, message):
    (data / "kernels/aic_gemm.csv").write_text(FILES["kernels/aic_gemm.csv"].replace(old, new))
    result = laplacer(*KEYS, "experiment.sources=[aic]")
    assert result.status != 0 and message in result.err


def test_profile_fits_the_cpu_into_a_cluster_that_times_any_graph(laplacer, monkeypatch):
    monkeypatch.setattr("laplacer.fidelity.probes._CALLS", 2)
    assert "fit=true" in laplacer("profile", "device=cpu").err
    assert "no use without a graph" in laplacer("profile", "fit=true", "batch_size=4").err
    assert laplacer("profile", "fit=true", "device=cpu", "repeats=1", "out=p").status == 0
    cluster = lp.load_cluster("p/cluster.yaml")
    assert cluster.devices[0].kind == "cpu" and not Path("p/graph.json.gz").exists()
    assert lp.Simulator(lp.load_graph("vgg16"), cluster).op_seconds.sum() > 0
