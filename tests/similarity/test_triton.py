"""The Triton back end: under the interpreter, through the compiler, and on a GPU if there is one."""

import os
import subprocess
import sys

import pytest
import torch
from similarity import kernel_cases

from laplacer.errors import LaplacerError
from laplacer.similarity import MarginalizedGraphKernel

pytestmark = pytest.mark.slow

triton = pytest.importorskip("triton")
compiled_only = pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") == "1", reason="the interpreter is on")


def interpret(*arguments):
    command = [sys.executable, kernel_cases.__file__, *arguments]
    done = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_the_interpreted_kernel_equals_a_dense_solve_and_reports_non_convergence():
    interpret()


def test_the_interpreted_kernel_gives_the_reference_values(shared_data):
    interpret(shared_data / "reference" / "graph_kernel.json")


@compiled_only
@pytest.mark.parametrize(
    ("real", "constants"),
    [
        ("*fp32", {"FEATURES": 2, "LABELS": 1, "STRIPS": 8}),
        ("*fp64", {"FEATURES": 2, "LABELS": 1, "STRIPS": 1}),
        # A launch makes a constant of any integer argument that is 1.
        ("*fp64", {"FEATURES": 0, "LABELS": 0, "STRIPS": 8, "blocks_a": 1, "blocks_b": 1}),
    ],
)
def test_the_kernel_compiles_for_an_a100(real, constants, tmp_path, monkeypatch):
    from triton.backends.compiler import GPUTarget

    from laplacer.similarity.gpu_kernel import walk

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    types = (
        dict.fromkeys(walk.arg_names, real)
        | dict.fromkeys(["pairs", "first_block", "first_strip", "mask"], "*i64")
        | {"running": "*i32", "column": "*i32", "blocks_a": "i32", "blocks_b": "i32"}
        | dict.fromkeys(constants, "constexpr")
    )
    source = triton.compiler.ASTSource(walk, types, constants)
    assert triton.compile(source, target=GPUTarget("cuda", 80, 32)).asm["cubin"]


@compiled_only
@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_without_a_gpu_the_error_names_the_remedy():
    with pytest.raises(LaplacerError, match="backend='cpu'"):
        MarginalizedGraphKernel(backend="triton")([kernel_cases.random_graph(3, 0)])


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["tiles", "csr"])
@pytest.mark.parametrize("dtype", kernel_cases.PRECISION)
def test_a_gpu_equals_a_dense_solve(layout, dtype):
    kernel_cases.check_against_dense(
        [19, 30, 1, 9], kernel_cases.EDGES, backend="triton", layout=layout, dtype=dtype
    )
