"""The problems as a PyG dataset."""

from collections.abc import Callable
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch_geometric.data import Data, Dataset

from laplacer.datasets.predictions import plan_from_nodes
from laplacer.datasets.problems import Problem, all_problems, problems_of, split_named
from laplacer.errors import LaplacerError, suggest
from laplacer.nn.grouped_data import GroupedData
from laplacer.problem import Plan


class ProblemData(GroupedData):
    """A problem's graph and its devices. A `Batch` offsets the indices of both, but leaves `y` as it is."""

    def __inc__(self, key: str, value: Any, *args: Any, **kwargs: Any) -> Any:
        if key == "link_index":
            return len(self.device_speed)
        # PyG would take any key with "batch" in it for a vector of graph numbers.
        return 0 if key == "microbatches" else super().__inc__(key, value, *args, **kwargs)


class PlacementDataset(Dataset):
    """Frozen placement problems, each with a best known plan and a lower bound. See docs/dataset.md.

        test = PlacementDataset(split="test")
        data = test[0]
        score = test.plan(data, predicted_devices).step_time / data.best_step_time

    `split` is "train", "validation" (or "val") or "test". Nothing is downloaded or written.
    """

    def __init__(
        self, split: str = "train", *, version: int = 1, transform: Callable[[Data], Any] | None = None
    ) -> None:
        if not (transform is None or callable(transform)):
            raise LaplacerError(f"transform = {transform!r}. Give a function of a Data, or none.")
        super().__init__(transform=transform)
        self._problems = problems_of(split, version)
        self.split, self.version = split_named(split), int(version)
        self._made: dict[str, Data] = {}  # slices and shuffles share it

    def len(self) -> int:
        return len(self._problems)

    def get(self, idx: int) -> Data:
        """A copy, since a transform may work in place."""
        return self._data_of(self._problems[idx]).clone()

    def problem(self, which: int | str | Data) -> Problem:
        """The graph, cluster and best plan for an index into this dataset, a problem's name or a `Data`."""
        if isinstance(which, torch.Tensor) and which.dim() == 0:
            which = which.item()
        if isinstance(which, Integral):
            if not -len(self) <= int(which) < len(self):
                raise LaplacerError(f"there is no problem {which} among these {len(self)}. Count from 0.")
            return self._problems[self.indices()[int(which)]]
        name = getattr(which, "name", None) if isinstance(which, Data) else which
        if not isinstance(name, str):
            raise LaplacerError(
                f"a {type(which).__name__} names no single problem. Give an index, a name or one of the "
                "dataset's Data; `batch.to_data_list()` takes a Batch apart."
            )
        if name not in (known := all_problems(self.version)):
            raise LaplacerError(f"there is no problem {name!r}. {suggest(name, known)}")
        return known[name]

    def plan(self, which: int | str | Data, devices: Any, order: Any = None) -> Plan:
        """The plan for a device for each node, as in `data.y`. Raises `NoFitError` if it does not fit.

        A group goes where its first node does. Without `order`, the best of a few fixed rules gives one.
        """
        problem = self.problem(which)
        devices, order = (
            one.detach().cpu().numpy() if isinstance(one, torch.Tensor) else one for one in (devices, order)
        )
        return plan_from_nodes(problem, self._data_of(problem).group.numpy(), devices, order)

    def _data_of(self, problem: Problem) -> Data:
        if problem.name not in self._made:
            self._made[problem.name] = _as_data(problem)
        return self._made[problem.name]

    def __repr__(self) -> str:
        return f"PlacementDataset({len(self)}, split={self.split!r}, version={self.version})"


def _as_data(problem: Problem) -> Data:
    cluster, encoded = problem.cluster, problem.graph.to_pyg(problem.cluster)
    assignment, _ = problem.best_plan.resolve(problem.graph)
    pairs = np.nonzero(~np.eye(cluster.num_devices, dtype=bool))
    times = ("best_step_time", "lower_bound", "single_device_time")
    return ProblemData(
        **encoded.to_dict(),
        y=torch.tensor(assignment, dtype=torch.long)[encoded.group],
        name=problem.name,
        family=problem.family,
        # In double precision, so that a plan as good as the best scores exactly 1.
        **{key: torch.tensor([getattr(problem, key)], dtype=torch.float64) for key in times},
        microbatches=torch.tensor([problem.microbatches]),
        num_devices=torch.tensor([cluster.num_devices]),
        device_speed=torch.tensor([device.speed for device in cluster.devices], dtype=torch.float32),
        device_memory=torch.tensor(cluster.memory, dtype=torch.float32),
        device_batch=torch.zeros(cluster.num_devices, dtype=torch.long),
        link_index=torch.tensor(np.stack(pairs), dtype=torch.long),
        link_bandwidth=torch.tensor(cluster.bandwidth[pairs], dtype=torch.float32),
        link_latency=torch.tensor(cluster.latency[pairs], dtype=torch.float32),
        link_shared=torch.tensor(np.bincount(cluster.link_of[pairs])[cluster.link_of[pairs]] > 1),
    )
