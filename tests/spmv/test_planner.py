import numpy as np
import pytest
from scipy import sparse

from laplacer import Cluster, LaplacerError, spmv
from laplacer.errors import NoFitError
from laplacer.spmv.model import typical_cpu


def band(size):
    return sparse.diags_array([1.0] * 9, offsets=range(-4, 5), shape=(size, size), format="csr")


def cluster(speeds, bandwidth="1e15", memory="1 GiB"):
    return Cluster([{"memory": memory, "speed": speed} for speed in speeds], {"bandwidth": bandwidth})


def test_each_part_of_a_mixed_matrix_gets_its_own_format():
    scattered = sparse.random_array((20_000, 20_000), density=5e-4, random_state=np.random.default_rng(0))
    matrix = sparse.block_diag([band(30_000), scattered], format="csr")
    operator, x = spmv.optimize(matrix, ["cpu"]), np.arange(50_000.0)
    assert operator.blocks[0].format == "dia" != operator.blocks[-1].format
    np.testing.assert_allclose(operator @ x, matrix @ x)


def test_a_device_three_times_as_quick_takes_three_times_the_rows():
    slow, quick = sorted(spmv.plan(band(50_000), cluster([1, 3])).blocks, key=lambda block: block.device)
    assert len(quick.rows) / len(slow.rows) == pytest.approx(3, rel=0.05)


def test_a_small_matrix_stays_on_one_thread_even_if_a_fit_found_threads_free(monkeypatch):
    monkeypatch.setattr("laplacer.spmv.api.usable_cores", lambda: 2)
    models = {"cpu": typical_cpu().model_copy(update={"together": typical_cpu().alone})}
    assert spmv.optimize(band(10_000), models=models).layout.devices_used == [0]
    assert spmv.optimize(band(30_000), models=models).layout.devices_used == [0, 1]


def test_a_slow_link_keeps_the_work_at_home_until_memory_runs_out():
    matrix = band(50_000)
    assert spmv.plan(matrix, cluster([1, 1], "1 GB/s")).devices_used == [0]
    assert spmv.plan(matrix, cluster([1, 1], "1 GB/s", "3 MB")).devices_used == [0, 1]
    with pytest.raises(NoFitError, match="Add devices"):
        spmv.plan(matrix, cluster([1, 1], memory="1 MB"))


@pytest.mark.parametrize("name", ["ell", "dia"])
def test_padding_that_would_blow_up_is_refused(name):
    arrow = sparse.vstack([np.ones((1, 5000)), sparse.eye_array(5000)])
    with pytest.raises(LaplacerError, match="slots for each entry"):
        spmv.optimize(arrow, formats=[name])
    assert sum(block.bytes for block in spmv.optimize(arrow).blocks) < 40 * arrow.nnz
