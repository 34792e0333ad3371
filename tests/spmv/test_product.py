import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

from laplacer import LaplacerError, spmv


@st.composite
def matrices(draw, dtype=np.float64):
    """With empty rows, duplicates, explicit zeros, either index width and any shape."""
    shape = draw(st.tuples(*[st.sampled_from([0, 1, 2, 7, 30, 70])] * 2))
    rng = np.random.default_rng(draw(st.integers(0, 99)))
    count = draw(st.integers(0, 200)) if all(shape) else 0
    index = draw(st.sampled_from([np.int32, np.int64]))
    where = tuple(rng.integers(max(side, 1), size=count).astype(index) for side in shape)
    values = (rng.standard_normal(count) * (rng.random(count) < 0.8)).astype(dtype)
    return sparse.coo_array((values, where), shape).asformat(
        draw(st.sampled_from(["coo", "csr", "csc", "lil"]))
    )


def plain_product(matrix, x):
    y, entries = np.zeros((matrix.shape[0], *x.shape[1:])), matrix.tocoo()
    for row, column, value in zip(entries.row, entries.col, entries.data, strict=True):
        y[row] += value * x[column]
    return y


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("device", ["cpu", "torch:cpu"])
@given(data=st.data(), devices=st.integers(1, 4), vectors=st.sampled_from([(), (1,), (3,)]))
@pytest.mark.slow
def test_every_format_equals_scipy(device, dtype, data, devices, vectors):
    matrix = data.draw(matrices(dtype))
    x = np.random.default_rng(0).standard_normal((matrix.shape[1], *vectors)).astype(dtype)
    tolerance = 500 * np.finfo(dtype).eps
    for name in spmv.FORMATS:
        y = spmv.optimize(matrix, [device] * devices, formats=[name], use_all=True) @ x
        np.testing.assert_allclose(y, matrix.tocsr() @ x, tolerance, tolerance, strict=True)
        np.testing.assert_allclose(y, plain_product(matrix, x), tolerance, tolerance)


def test_suitesparse_matrices_give_the_same_bits_in_every_layout(shared_data):
    paths = sorted((shared_data / "suitesparse").glob("*.mtx"))
    assert paths
    for path in paths:
        matrix = spmv.read_matrix(path).tocsr()
        x = np.random.default_rng(0).standard_normal(matrix.shape[1])
        operator = spmv.optimize(matrix)
        assert operator.layout.devices_used == [0]
        np.testing.assert_allclose(operator @ x, matrix @ x, atol=1e-13 * abs(matrix).max())
        for formats in (["csr"], ["coo"], ["hyb"], ["ell", "dia", "coo"]):
            assert (
                spmv.optimize(matrix, ["cpu"] * 3, formats=formats, use_all=True) @ x == operator @ x
            ).all()


@pytest.mark.parametrize("device", ["cpu", "torch:cpu"])
@pytest.mark.parametrize("name", spmv.FORMATS)
def test_padding_does_not_spread_an_infinity(name, device):
    matrix = sparse.csr_array([[1.0, 1, 0], [0, 0, 2], [0, 3, 4]])
    assert (spmv.optimize(matrix, [device], formats=[name]) @ [np.inf, 1, 1]).tolist() == [np.inf, 2, 7]


@pytest.mark.parametrize(("stored", "given"), [(int, int), (int, float), (bool, "f4"), (complex, complex)])
def test_other_dtypes_and_the_adjoint_follow_scipy(stored, given):
    matrix = sparse.csr_array(np.array([[1, 0, 2], [0, 3, 0]], stored))
    operator, x = spmv.optimize(matrix, formats=["coo"]), np.arange(6).astype(given)[::2]
    np.testing.assert_array_equal(operator @ x, matrix @ x, strict=True)
    np.testing.assert_array_equal(operator.H @ x[:2], matrix.T @ x[:2])


def test_bad_input_is_refused():
    matrix = sparse.eye_array(3, 4, format="csr")
    with pytest.raises(LaplacerError, match=r"shape \(3,\), but the matrix has shape \(3, 4\)"):
        spmv.optimize(matrix) @ np.ones(3)
    with pytest.raises(LaplacerError, match="Make it sparse"):
        spmv.optimize(np.eye(3))
    with pytest.raises(LaplacerError, match="cuda:99"):
        spmv.optimize(matrix, ["cuda:99"])
    with pytest.raises(LaplacerError, match="unknown device '2'"):
        spmv.optimize(matrix, 2)
    with pytest.raises(LaplacerError, match="'cuda:0', which is no device's name"):
        spmv.optimize(matrix, models={"cuda": None})
    with pytest.raises(LaplacerError, match="Give one from fit_device"):
        spmv.optimize(matrix, models={"CPU": "model.json"})
    matrix.indices[0] = 9
    with pytest.raises(LaplacerError, match="malformed"):
        spmv.optimize(matrix)


@pytest.mark.gpu
def test_a_gpu_beside_a_thread_equals_scipy():
    matrix, x = sparse.random_array((200, 150), density=0.2, random_state=0), np.arange(150.0)
    for name in spmv.FORMATS:
        operator = spmv.optimize(matrix, ["cpu", "cuda:0"], formats=[name], use_all=True)
        np.testing.assert_allclose(operator @ x, matrix @ x)
