import subprocess
import sys

import numpy as np
import pytest
from scipy import sparse

from laplacer import LaplacerError, spmv
from laplacer.spmv.fitting import Sample, solve
from laplacer.spmv.matrix import Rows
from laplacer.spmv.model import typical_cpu
from laplacer.spmv.structure import describe
from laplacer.spmv.synthetic import training_matrices


def test_a_fit_recovers_the_times_of_a_slower_device():
    guess, samples = typical_cpu().alone.prices(), []
    truth = guess._replace(terms=guess.terms * np.array([[3], [1], [2], [4], [2]]))
    for matrix in training_matrices(100_000):
        structure = describe(Rows.of(matrix), np.array([0, matrix.shape[0]]))
        counts, stored = structure.counts[0, 1], structure.traffic[0, 1]
        seconds = truth.start + truth.seconds(counts, stored, 1e6)
        samples += [
            Sample(f, counts, stored, 1e6, seconds[f]) for f in np.flatnonzero(structure.allowed[0, 1])
        ]
    found = solve(samples, guess)
    errors = [(found.start + found.seconds(*s[1:4])[s.format]) / s.seconds - 1 for s in samples]
    assert np.median(np.abs(errors)) < 0.05


def test_slow_timings_in_the_cache_do_not_make_memory_look_quicker_than_it():
    guess, counts = typical_cpu().alone.prices(), np.zeros((5, 10))
    rates = {2**20: 5e9, 24 * 2**20: 5e9, 96 * 2**20: 30e9}
    samples = [Sample(0, counts, np.full(5, size), size, size / rate) for size, rate in rates.items()]
    assert (np.diff(solve(samples, guess).per_byte) >= 0).all()


def test_traffic_counts_x_once_and_y_twice():
    structure = describe(Rows.of(sparse.eye_array(256, format="csr")), np.array([0, 256]))
    assert structure.traffic[0, 1, spmv.FORMATS.index("dia")] == 256 * 8 * (1 + 1 + 2)


def test_a_small_matrix_needs_no_fit_but_uses_a_saved_one(cache, monkeypatch):
    monkeypatch.setattr("laplacer.spmv.fitting.LARGEST", 2000)
    assert not spmv.optimize(sparse.eye_array(9)).layout.fitted and not cache.exists()
    model = spmv.fit_device("cpu")
    (path,) = cache.iterdir()
    assert spmv.DeviceModel.load(path) == model
    assert spmv.optimize(sparse.eye_array(9)).layout.fitted
    path.write_text(path.read_text().replace('"version": 1', '"version": 9'))
    with pytest.raises(LaplacerError, match="newer"):
        spmv.DeviceModel.load(path)
    assert not spmv.optimize(sparse.eye_array(9)).layout.fitted


def test_importing_leaves_torch_alone():
    subprocess.run(
        [sys.executable, "-c", "import sys, laplacer.spmv; assert 'torch' not in sys.modules"], check=True
    )
