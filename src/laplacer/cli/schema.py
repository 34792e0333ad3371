"""What the verbs' configs are made of."""

from dataclasses import dataclass, field, fields, is_dataclass
from pathlib import Path
from typing import Any

from omegaconf import MISSING

from laplacer.errors import LaplacerError
from laplacer.problem import Cluster, Graph
from laplacer.problem.files import is_json
from laplacer.sources import load_cluster, load_graph


def key(meaning: str, default: Any = MISSING) -> Any:
    """A config key, required unless it has a default. A dataclass as the default nests its keys.

    The value of a `str` key is taken as typed, so it may be any path.
    """
    if isinstance(default, type):
        return field(default_factory=default, metadata={"help": meaning})
    return field(default=default, metadata={"help": meaning})


def group(meaning: str, default: str | None = MISSING) -> Any:
    """A key whose value is a file of configs/<key>/. `targets.build` makes the object that it describes."""
    return field(default=None, metadata={"help": meaning, "choice": default})


def describe(config: Any, prefix: str = "") -> list[tuple[str, str]]:
    """`key=default` and its meaning, for every key."""
    rows = []
    for entry in fields(config):
        default = entry.metadata.get("choice", entry.default)
        if is_dataclass(entry.default_factory):
            rows += describe(entry.default_factory, f"{prefix}{entry.name}.")
        else:
            shown = str(default).lower() if isinstance(default, bool) else default
            shown = "null" if shown is None else shown
            rows.append((f"{prefix}{entry.name}={shown}", entry.metadata.get("help", "")))
    return rows


@dataclass
class BudgetKeys:
    """`Budget` itself checks these, and reads `500ms` and `1e6`."""

    seconds: Any = key("wall time of the search; 20 if evaluations is not given either", None)
    evaluations: Any = key("candidates to score; given alone, a seed always gives the same plan", None)
    threads: int | None = key("threads of the search; all cores if not given", None)


@dataclass
class GraphKeys:
    graph: str = key("a bundled name, a file, hf:<model id> or <module>:<factory>")
    batch_size: int | None = key("this and the next ten are the graph's own if not given", None)
    sequence_length: int | None = key("tokens per sample", None)
    dtype: str | None = key("float32, float16, bfloat16, float64, or for hf: auto, the config's", None)
    optimizer: str | None = key("whose slots count as state: sgd, momentum, adam, ...", None)
    training: bool | None = key("false for inference", None)
    autocast: str | None = key("bfloat16 or float16: mixed precision, by CUDA's rules", None)
    tf32: bool | None = key("TF32 for products and convolutions; unset is for convolutions only", None)
    compiled: bool | None = key("true counts pointwise ops as fused, as under torch.compile", None)
    lora_rank: int | None = key("for hf: train only peft's LoRA adapters, of this rank", None)
    lora_targets: str | None = key(
        "their layers, as in q_proj,v_proj, or all-linear; else peft's choice", None
    )
    new_tokens: int | None = key("inference that generates so many tokens after sequence_length", None)

    def graph_options(self) -> dict[str, Any]:
        return {entry.name: getattr(self, entry.name) for entry in fields(GraphKeys) if entry.name != "graph"}

    def load_graph(self) -> Graph:
        return load_graph(self.graph, **self.graph_options())


@dataclass
class ProblemKeys(GraphKeys):
    cluster: str | None = key("a preset, a file or local; needed unless the graph's file holds one", None)
    gpu: str | None = key("the kind of GPU, if the cluster is pasted `nvidia-smi topo -m` output", None)
    network: str | None = key("one host's total rate in a preset of over eight GPUs, as in 800Gbit/s", None)

    def load_cluster(self) -> Cluster:
        if self.cluster is not None:
            return load_cluster(self.cluster, gpu=self.gpu, network=self.network)
        remedy = "Add cluster=<preset or file>, such as cluster=4xV100-pcie; `laplacer list` shows them all."
        if self.gpu or self.network or not is_json(Path(self.graph)):
            raise LaplacerError(f"cluster is missing. {remedy}")
        try:
            return load_cluster(self.graph)
        except LaplacerError as error:
            raise LaplacerError(
                f"cluster is missing, and the graph's file gave none ({error}) {remedy}"
            ) from None
