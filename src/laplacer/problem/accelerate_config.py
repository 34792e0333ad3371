"""A plan's strategy as a config for `accelerate launch`."""

import warnings
from typing import Any

from laplacer.errors import LaplacerError
from laplacer.problem.plan_data import PlanData
from laplacer.problem.strategy import Strategy
from laplacer.problem.strategy_summary import host_devices

_PRECISIONS = {None: "no", "bfloat16": "bf16", "float16": "fp16"}


def accelerate_config(plan: PlanData) -> dict[str, Any]:
    """Refuses what accelerate cannot run as planned, and warns of what the script must add."""
    if (strategy := plan.strategy) is None:
        raise LaplacerError(
            'this plan has no strategy for `accelerate launch` to run. Place with strategy="auto", or for '
            'a plan with granularity="module" use laplacer.dispatch.'
        )
    data, hosts = strategy.data or 1, int(plan.details.get("hosts", 1))
    shards = (strategy.shard_size or data) if strategy.zero else 1
    recomputes = strategy.recompute not in (None, "none")
    _check(plan, strategy, hosts, shards)
    uses_fsdp = shards > 1 or recomputes or bool(strategy.offload)
    config: dict[str, Any] = {
        "compute_environment": "LOCAL_MACHINE",
        "distributed_type": "FSDP" if uses_fsdp else "MULTI_GPU" if data > 1 else "NO",
        "num_processes": data,
        "num_machines": hosts,
        "machine_rank": 0,
        "same_network": True,
        "mixed_precision": _PRECISIONS[plan.graph_info.get("autocast")],
    }
    if uses_fsdp:
        config["fsdp_config"] = {
            "fsdp_version": 2,
            "fsdp_auto_wrap_policy": "TRANSFORMER_BASED_WRAP",
            "fsdp_reshard_after_forward": strategy.zero == 3,
            "fsdp_offload_params": bool(strategy.offload),
            "fsdp_activation_checkpointing": recomputes,
        }
    if 1 < shards < data:
        config["parallelism_config"] = {
            "parallelism_config_dp_replicate_size": data // shards,
            "parallelism_config_dp_shard_size": shards,
        }
    if plan.graph_info.get("compiled"):
        config["dynamo_config"] = {"dynamo_backend": "INDUCTOR"}
    for note in _left_to_the_user(plan, strategy, uses_fsdp):
        warnings.warn(note, stacklevel=3)
    return config


def _check(plan: PlanData, strategy: Strategy, hosts: int, shards: int) -> None:
    data, recompute = strategy.data or 1, strategy.recompute or "none"
    if isinstance(recompute, int) and plan.layout and recompute >= len(plan.layout.blocks):
        recompute = "full"
    is_ddp = data > 1 and shards == 1
    is_uneven = data % hosts or len({len(host.on_host) for host in host_devices(plan)}) > 1
    has_dropout = any("dropout" in op.rpartition("/")[2] or "bernoulli" in op for op in plan.op_names)
    for field, is_refused, reason, remedy in (
        ("pipeline", (strategy.pipeline or 1) > 1, "it trains no pipelines", "pipeline=1"),
        ("tensor", (strategy.tensor or 1) > 1, "it leaves splitting the layers to the script", "tensor=1"),
        ("zero", strategy.zero == 1 and shards > 1, "FSDP always shards gradients too", "zero=2"),
        ("shard_size", data % shards, f"it does not divide data = {data}", "a shard_size that does"),
        ("data", is_uneven, f"{hosts} hosts would run unequal numbers of processes", "whole hosts"),
        ("offload", strategy.offload and is_ddp, "it offloads only sharded weights", "zero=3"),
        (
            "recompute",
            recompute not in ("none", "full"),
            "it recomputes all blocks or none",
            'recompute="full"',
        ),
        ("recompute", recompute == "full" and is_ddp, "it recomputes only under FSDP", "zero=2"),
        (
            "recompute",
            recompute == "full" and has_dropout,
            "it would draw new dropout masks when it recomputes, which gives wrong gradients",
            'recompute="none" or a model without dropout',
        ),
    ):
        if is_refused:
            raise LaplacerError(
                f"accelerate's config cannot say strategy.{field} = {getattr(strategy, field)!r}: {reason}. "
                f"Run this plan with laplacer.apply, or place again with {remedy}."
            )


def _left_to_the_user(plan: PlanData, strategy: Strategy, uses_fsdp: bool) -> list[str]:
    notes, info, layout = [], plan.graph_info, plan.layout
    if plan.microbatches > 1:  # the launcher passes this on only to DeepSpeed
        size = f", and batches of {strategy.microbatch_size} for each process" * bool(
            strategy.microbatch_size
        )
        sync = " Set sync_each_batch=True too, or FSDP holds whole gradients in between." * uses_fsdp
        notes.append(
            "accelerate's config has no key for gradient accumulation. Give Accelerator or TrainingArguments "
            f"gradient_accumulation_steps={plan.microbatches}{size}.{sync}"
        )
    if uses_fsdp and "config_dtype" not in info:  # only an `hf:` graph is known to be of transformers
        block = repr(layout.blocks[0]) if layout and layout.blocks else "the model's blocks"
        notes.append(
            "accelerate finds the blocks to shard and recompute only in a transformers model. For any other, "
            f'set config["fsdp_config"]["fsdp_transformer_layer_cls_to_wrap"] to the class name of {block}.'
        )
    if uses_fsdp and info.get("autocast") and info.get("dtype") not in (None, "float32"):
        notes.append(
            f"the plan's memory is for {info['dtype']} weights, and with mixed precision accelerate's FSDP "
            "casts trained ones to float32. Plan without autocast, or with dtype=float32."
        )
    for in_cluster, on_host in host_devices(plan):
        if on_host != list(range(len(on_host))):
            notes.append(
                f"the plan uses the cluster's devices {in_cluster}, which their host numbers {on_host}. "
                "Name those to accelerate with --gpu_ids."
            )
    return notes
