"""Split a sparse matrix's product among devices, each block of rows in its best format.

  laplacer spmv matrix=bcsstk13.mtx devices=[cpu,cpu]
  laplacer spmv matrix=bcsstk13.mtx cluster=4xV100-pcie

The first runs the product and times it against SciPy's. The second only plans.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from laplacer import spmv
from laplacer.cli.schema import key
from laplacer.errors import LaplacerError
from laplacer.problem.units import format_seconds
from laplacer.sources import load_cluster
from laplacer.spmv.fitting import quickest


@dataclass
class Config:
    matrix: str = key("a Matrix Market file (.mtx or .mtx.gz)")
    devices: Any = key("such as [cpu,cuda:0], where each cpu is a thread; two threads if not given", None)
    cluster: str | None = key("plan for this preset or file instead, without running", None)
    formats: Any = key("the formats to choose from, such as [csr,dia]; all five if not given", None)
    refit: bool = key("measure the devices again, and replace their cached models", False)
    gpu: str | None = key("the kind of GPU, if the cluster is pasted `nvidia-smi topo -m` output", None)


def run(config: Config) -> None:
    if config.cluster is not None and (config.devices is not None or config.refit):
        raise LaplacerError(
            "cluster is planned for without running. Leave out devices and refit, or cluster."
        )
    if config.gpu is not None and config.cluster is None:
        raise LaplacerError(f"gpu = {config.gpu!r} has no use without a cluster. Leave it out.")
    matrix, formats = spmv.read_matrix(config.matrix).tocsr(), _names(config.formats, spmv.FORMATS)
    if config.cluster is not None:
        print(spmv.plan(matrix, load_cluster(config.cluster, gpu=config.gpu), formats=formats))
        return
    devices = _names(config.devices, ("cpu", "cpu"))
    models = {name: spmv.fit_device(name) for name in dict.fromkeys(devices) if config.refit}
    operator = spmv.optimize(matrix, devices, formats=formats, models=models)
    x = np.random.default_rng(0).standard_normal(matrix.shape[1])
    ours, theirs = (quickest(partial(product.dot, x), 20) for product in (operator, matrix))
    difference = np.abs(operator @ x - matrix @ x).max(initial=0)
    print(
        f"{operator}\nmeasured time:  {format_seconds(ours)}; SciPy's CSR takes {format_seconds(theirs)}\n"
        f"largest difference from SciPy: {difference:.3g}"
    )


def _names(value: Any, default: tuple[str, ...]) -> list[str]:
    if value is None:
        return list(default)
    return [str(name) for name in value] if isinstance(value, list) else str(value).split(",")
