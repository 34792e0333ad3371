"""LPCA's smallest eigenpairs from products alone, for graphs whose factors would fill in."""

import math
import warnings

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import reverse_cuthill_mckee
from scipy.sparse.linalg import lobpcg

from laplacer import spmv
from laplacer.problem.arrays import Floats

NARROW = 200  # a front this narrow always factorises quickly
CROSSOVER = 1500  # width³ / nodes at which the solvers' times cross in benchmarks/lpca.py
_SPARE_VECTORS = 4
_ITERATIONS, _ROUNDS = 20, 40
_TOLERANCE = 1e-4  # of ‖L v - λ v‖ / λ


def is_cheap_to_factorise(matrix: sparse.csr_matrix, parts: int) -> bool:
    """Factorising costs about width² a node; iterations grow with the graph's depth, nodes / width."""
    width = front_width(matrix, parts)
    return bool(width <= NARROW or width**3 <= CROSSOVER * matrix.shape[0])


def front_width(matrix: sparse.csr_matrix, parts: int) -> float:
    """Roughly the side of the dense block that elimination meets.

    It is the root mean square row of the envelope in reverse Cuthill-McKee order. Hubs are left out,
    as elimination leaves them to the end. It is at most the number of independent cycles.
    """
    size = matrix.shape[0]
    cycles = sparse.triu(matrix, 1).nnz - size + parts
    kept = np.sort(np.argsort(np.diff(matrix.indptr), kind="stable")[: size - math.isqrt(size)])
    rest = matrix[kept][:, kept] + sparse.identity(len(kept), format="csr")
    place = np.argsort(reverse_cuthill_mckee(rest, symmetric_mode=True))
    reach = place - np.minimum.reduceat(place[rest.indices], rest.indptr[:-1])
    return float(min(cycles, np.sqrt(np.mean(reach.astype(float) ** 2))))


def smallest_eigenpairs(
    matrix: sparse.csr_matrix, part_of: np.ndarray, count: int
) -> tuple[Floats, Floats] | None:
    """The smallest λ above 0 by LOBPCG, preconditioned by the degrees. None if it does not converge.

    The operator's result does not depend on its layout, so it needs no fitted model to be repeatable.
    """
    size, degrees = matrix.shape[0], np.maximum(matrix.diagonal(), 1)[:, None]
    operator = spmv.optimize(matrix, ["cpu", "cpu"], formats=["csr"], fit=False)
    averaging = sparse.csr_array((1 / np.bincount(part_of)[part_of], (part_of, np.arange(size))))
    lift = 2 * degrees.max()

    def means(block: Floats) -> Floats:
        per_part: Floats = averaging @ block
        return per_part if len(per_part) == 1 else per_part[part_of]

    def lifted(block: Floats) -> Floats:
        """L, with the zero eigenvalue of each component moved above all others."""
        block = np.ascontiguousarray(block)
        product: Floats = operator @ block
        product += lift * means(block)
        return product

    def precondition(block: Floats) -> Floats:
        scaled: Floats = block / degrees
        scaled -= means(scaled)
        return scaled

    vectors = precondition(np.random.default_rng(0).standard_normal((size, count + _SPARE_VECTORS)))
    target = 1e-7
    for _ in range(_ROUNDS):  # in rounds, because lobpcg's own test is absolute and waits for the spares
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            values, vectors = lobpcg(
                lifted, vectors, M=precondition, tol=target, maxiter=_ITERATIONS, largest=False
            )
        wanted = np.argsort(values, kind="stable")[:count]
        values, found = values[wanted], vectors[:, wanted]
        if (np.linalg.norm(lifted(found) - found * values, axis=0) <= _TOLERANCE * values).all():
            return values, found
        target = _TOLERANCE * values[0] / 4
    return None
