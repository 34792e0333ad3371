"""Published runs of large jobs on many GPUs, each with its model, its cluster and its strategy."""

import json
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from laplacer.errors import LaplacerError
from laplacer.fidelity.data_files import Row, flag, one_of, positive, read_cases
from laplacer.fidelity.steps import Workload
from laplacer.problem import Strategy

FITTED_SOURCE = "ultrascale_h100"  # the constants of strategies saw no other
_GPT_VOCABULARY = 50304  # Megatron pads its 50,257 tokens
_NANOTRON_VOCABULARY = 131072


class Machines(NamedTuple):
    gpu: str
    network: str | None = None  # one host's total rate, if the source states it
    host_size: int = 8
    link: str | None = None  # between each pair of a host, where that is not wired as the preset's
    memory_bandwidth: float | None = None  # if it is not the kind's own


class Run(NamedTuple):
    source: str
    machines: Machines
    workload: Workload
    compiled: bool  # or written with fused kernels
    strategy: Strategy
    seconds: float  # with the optimizer's update
    peak_bytes: float | None = None
    peak_is_first_ranks: bool = False  # rather than the fullest one's

    @property
    def devices(self) -> int:
        return (self.strategy.data or 1) * (self.strategy.tensor or 1) * (self.strategy.pipeline or 1)


def read_runs(folder: Path) -> list[Run]:
    readers = {
        "vtrain_single_node": _vtrain,
        "vtrain_multi_node": _vtrain,
        "llmfoundry_fsdp": _llm_foundry,
        "megatron_selene": _selene,
        "sailor_gh200": _sailor,
        "torchtitan_h100": _torchtitan,
        FITTED_SOURCE: _ultra_scale,
    }
    return [
        run._replace(source=name)
        for name, reader in readers.items()
        for run in read_cases(folder / f"{name}.csv", reader)
    ]


def _workload(name: str, config: dict[str, Any], batch: int, length: int, **settings: Any) -> Workload:
    config = config | {"bos_token_id": 0, "eos_token_id": 0}
    head = "AutoModelForCausalLM"
    return Workload(
        "transformers",
        name,
        True,
        batch,
        length,
        config=json.dumps(config),
        head=head,
        has_labels=True,
        **settings,
    )


def _gpt(row: Row, vocabulary: int, dropout: float, **settings: Any) -> Workload:
    layers, width, length = (int(row[key]) for key in ("layers", "hidden", "seq_len"))
    config: dict[str, Any] = {
        "model_type": "gpt2",
        "n_layer": layers,
        "n_embd": width,
        "n_head": int(row["heads"]),
    }
    config |= {"vocab_size": vocabulary, "n_positions": length, "activation_function": "gelu"}
    config |= dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), dropout)
    return _workload(f"gpt-{layers}x{width}", config, int(row["global_batch"]), length, **settings)


def _megatron_gpt(row: Row) -> Workload:
    """Its attention is two products around a fused softmax."""
    return _gpt(row, _GPT_VOCABULARY, 0.1, dtype="float16", attention="eager")


def _llama(name: str, sizes: tuple[int, ...], is_tied: bool, batch: int, length: int) -> Workload:
    keys = ("num_hidden_layers", "hidden_size", "num_attention_heads", "num_key_value_heads")
    config = dict(zip((*keys, "intermediate_size", "vocab_size"), sizes, strict=True))
    settings = {"model_type": "llama", "tie_word_embeddings": is_tied, **config}
    return _workload(name, settings, batch, length, autocast="bfloat16")


def _strategy(row: Row, **fields: Any) -> Strategy:
    """By default as Megatron has it: stages with equal numbers of blocks, and nothing sharded."""
    data, tensor, pipeline, size = (int(row[key]) for key in ("dp", "tp", "pp", "micro_batch"))
    layers, stages = int(row["layers"]), pipeline * fields.setdefault("virtual_stages", 1)
    even = [layers // stages + (stage < layers % stages) for stage in range(stages)]
    usual: dict[str, Any] = {
        "zero": 0,
        "recompute": "none",
        "schedule": "1f1b",
        "sequence_parallel": False,
        "stage_blocks": even,
    }
    usual |= {"data": data, "tensor": tensor, "pipeline": pipeline}
    try:
        return Strategy(microbatch_size=size, offload=False, **usual | fields)
    except LaplacerError as error:
        raise ValueError(str(error).partition(". Give")[0]) from None


def _vtrain(row: Row) -> Iterator[Run]:
    strategy, seconds = _strategy(row, recompute="full"), positive(row["step_time_ms"]) / 1e3
    yield Run("", Machines(row["gpu"], "800 Gbit/s"), _megatron_gpt(row), True, strategy, seconds)


def _selene(row: Row) -> Iterator[Run]:
    stages, is_split = int(row["interleave"]), flag(row, "seq_parallel")
    looped = {"schedule": "interleaved", "virtual_stages": stages} if stages > 1 else {}
    strategy = _strategy(row, recompute=row["recompute"], sequence_parallel=is_split, **looped)
    yield Run("", Machines(row["gpu"]), _megatron_gpt(row), True, strategy, positive(row["step_time_s"]))


def _sailor(row: Row) -> Iterator[Run]:
    """Its stages count the embedding and the head as blocks."""
    counts = [int(count) for count in row["stage_sizes"].split()]
    counts[0] -= 1
    counts[-1] -= 1
    measured = positive(row["step_time_s"]), positive(row["peak_mem_bytes"])
    machines = Machines("GH200", "800 Gbit/s", host_size=4, link="150 GB/s")
    yield Run("", machines, _megatron_gpt(row), True, _strategy(row, stage_blocks=counts), *measured)


def _llm_foundry(row: Row) -> Iterator[Run]:
    precision = {"amp_bf16": {"autocast": "bfloat16"}, "bf16": {"dtype": "bfloat16"}}.get(row["precision"])
    if precision is None:  # float8 is not modelled
        return
    workload, zero = (
        _gpt(row, 50368, 0.0, **precision),
        {"FULL_SHARD": 3, "SHARD_GRAD_OP": 2}[row["sharding"]],
    )
    strategy = _strategy(
        row | {"dp": row["n_gpus"], "tp": "1", "pp": "1"}, zero=zero, recompute=row["recompute"]
    )
    machines = Machines(row["gpu"], "1600 Gbit/s" if row["gpu"].startswith("A100") else None)
    seconds = workload.batch * workload.length / positive(row["tokens_per_s"])
    yield Run("", machines, workload, False, strategy, seconds)


def _torchtitan(row: Row) -> Iterator[Run]:
    """Float8 and context parallelism are not modelled, which leaves its 8B model under FSDP."""
    if flag(row, "float8") or row["cp"] != "1" or row["model"] != "llama3.1-8B":
        return
    length, samples, sizes = (
        int(row["seq_len"] or 8192),
        int(row["local_batch"]),
        (32, 4096, 32, 8, 14336, 128256),
    )
    workload = _llama(row["model"], sizes, False, samples * int(row["fsdp"]), length)
    degrees = {"dp": row["fsdp"], "micro_batch": row["local_batch"], "layers": "32"}
    strategy = _strategy(row | degrees, zero=3, recompute=row["recompute"])
    seconds = samples * length / int(row["tp"]) / positive(row["tokens_per_s_per_gpu"])
    machines, peak = (
        Machines("H100", "3200 Gbit/s", memory_bandwidth=2.4e12),
        positive(row["peak_mem_gib"]) * 2**30,
    )
    yield Run("", machines, workload, flag(row, "compiled"), strategy, seconds, peak)


def _nanotron_stages(row: Row) -> list[int]:
    """A stage ends with the block that takes the weights so far past its share. The head counts too.

    Nanotron may leave several stages at the end without blocks. A strategy can do so only for the last.
    """
    layers, hidden, ffn, stages = (int(row[key]) for key in ("layers", "hidden", "ffn", "pp"))
    total = layers + _NANOTRON_VOCABULARY / (4 * hidden + 3 * ffn)  # in blocks
    ends = [0]
    for stage in range(1, stages):
        own = max(int(total * stage / stages), ends[-1]) + 1
        ends.append(max(min(own, layers - (stages - 1 - stage)), 0))
    return [end - start for start, end in pairwise([*ends, layers])]


def _ultra_scale(row: Row) -> Iterator[Run]:
    is_other_job = any(word in row["flag"].casefold() for word in ("batch_mismatch", "other_model"))
    if one_of(row, "status", "ok", "crash_or_oom") != "ok" or is_other_job:
        return
    sizes = tuple(int(row[key]) for key in ("layers", "hidden", "heads", "heads", "ffn"))
    batch, length = int(row["global_batch"]), int(row["seq_len"])
    workload = _llama(row["model"], (*sizes, _NANOTRON_VOCABULARY), flag(row, "tied"), batch, length)
    counts = _nanotron_stages(row)
    strategy = _strategy(row, zero=int(row["zero"]), sequence_parallel=row["tp"] != "1", stage_blocks=counts)
    seconds = workload.batch * workload.length / positive(row["tokens_per_s"])
    peak = positive(row["peak_mem_gib"]) * 2**30 if row["peak_mem_gib"] else None
    yield Run("", Machines(row["gpu"], "3200 Gbit/s"), workload, True, strategy, seconds, peak, True)
