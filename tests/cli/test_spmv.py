import pytest
from scipy import io, sparse

from laplacer.cli import main


@pytest.fixture
def matrix(tmp_path, monkeypatch):
    monkeypatch.setenv("LAPLACER_CACHE", str(tmp_path / "cache"))
    path = tmp_path / "a matrix, é.mtx"
    with path.open("wb") as file:
        io.mmwrite(file, sparse.eye_array(50, 60))
    return f"matrix={path}"


def test_it_runs_the_product_against_scipy(matrix, capsys):
    assert main(["spmv", matrix, "devices=[cpu,cpu,cpu]", "formats=ell"]) == 0
    out = capsys.readouterr().out
    assert "on 1 of 3 devices" in out and "ELL(1)" in out and "difference from SciPy: 0\n" in out


def test_it_only_plans_for_a_cluster(matrix, capsys):
    assert main(["spmv", matrix, "cluster=4xV100-pcie"]) == 0
    out = capsys.readouterr().out
    assert "V100" in out and "measured" not in out


def test_a_mistyped_device_is_refused(matrix, capsys):
    assert main(["spmv", matrix, "devices=cpuu"]) == 1
    assert "Did you mean 'cpu'" in capsys.readouterr().err


def test_a_pasted_topology_takes_its_kind_of_gpu(matrix, capsys, tmp_path):
    (tmp_path / "topo.txt").write_text("\tGPU0\tGPU1\nGPU0\tX\tNV4\nGPU1\tNV4\tX\n")
    assert main(["spmv", matrix, f"cluster={tmp_path / 'topo.txt'}", "gpu=A100"]) == 0
    assert "A100" in capsys.readouterr().out
