"""Exported configs, read by `accelerate launch`'s own code as far as the settings that a script gets."""

import os
from dataclasses import replace
from functools import cache
from unittest.mock import patch

import pytest
import torch
import yaml
from instances import chain, uniform_cluster

import laplacer as lp
from laplacer.problem.strategy_results import StrategyLayout

pytestmark = pytest.mark.filterwarnings("error:.*(accelerate's|accelerate finds|gpu_ids)")
FILLED = {"data": 4, "tensor": 1, "pipeline": 1, "zero": 0, "recompute": "none", "offload": False}


@cache
def ordinary():
    return lp.place(chain(), uniform_cluster(), "single")


def planned(hosts=1, microbatches=1, first_device=0, info=None, **fields):
    strategy = lp.Strategy(**FILLED | {"microbatch_size": 2} | fields)
    devices = [[[first_device + rank] for rank in range(strategy.data)]]
    return replace(
        ordinary(),
        strategy=strategy,
        layout=StrategyLayout(devices=devices, blocks=["layers.0", "layers.1"]),
        microbatches=microbatches,
        details={"hosts": hosts} if hosts > 1 else {},
        graph_info={"config_dtype": "float32", "dtype": "float32"} if info is None else info,
    )


@pytest.fixture
def launch(tmp_path, monkeypatch):
    """The launcher's arguments for a plan. The environment becomes the one that its script would get."""
    launcher = pytest.importorskip("accelerate.commands.launch")
    monkeypatch.setattr("accelerate.utils.launch.is_port_in_use", lambda _: False)

    def parse(plan, *options):
        (path := tmp_path / "accelerate.yaml").write_text(yaml.safe_dump(plan.to_accelerate_config()))
        given = launcher.launch_command_parser().parse_args(
            ["--config_file", str(path), *options, "train.py"]
        )
        arguments = launcher._validate_launch_command(given)[0]
        if arguments.multi_gpu or arguments.use_fsdp:
            os.environ.update(launcher.prepare_multi_gpu_env(arguments))
        return arguments

    with patch.dict(os.environ):
        yield parse


@pytest.mark.parametrize(("autocast", "precision"), [(None, "no"), ("bfloat16", "bf16"), ("float16", "fp16")])
def test_plain_data_parallelism_on_two_hosts(autocast, precision, launch):
    arguments = launch(planned(hosts=2, info={"autocast": autocast}), "--machine_rank", "1")
    assert arguments.multi_gpu and not arguments.use_fsdp
    assert (arguments.nnodes, arguments.nproc_per_node, arguments.node_rank) == ("2", "2", 1)
    assert os.environ["ACCELERATE_MIXED_PRECISION"] == precision
    assert os.environ["ACCELERATE_DYNAMO_BACKEND"] == "NO"


def test_nothing_is_sharded_on_one_device_or_in_groups_of_one(launch):
    alone = launch(planned(data=1, zero=1))
    assert (alone.multi_gpu, alone.use_fsdp, alone.num_processes) == (False, False, 1)
    assert launch(planned(zero=3, shard_size=1)).multi_gpu


def test_a_compiled_plan_is_compiled(launch):
    launch(planned(info={"compiled": True}))
    assert os.environ["ACCELERATE_DYNAMO_BACKEND"] == "INDUCTOR"


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"zero": 2}, (False, False, False)),
        ({"zero": 3, "shard_size": 4, "recompute": "full"}, (True, False, True)),
        ({"zero": 3, "offload": True, "recompute": 2}, (True, True, True)),
        ({"data": 1, "offload": True}, (False, True, False)),
    ],
)
def test_fsdp_gets_the_strategys_fields(fields, expected, launch):
    assert not launch(planned(**fields)).use_parallelism_config
    from accelerate import FullyShardedDataParallelPlugin

    plugin = FullyShardedDataParallelPlugin()
    offloads = isinstance(plugin.cpu_offload, torch.distributed.fsdp.CPUOffloadPolicy)
    assert (plugin.reshard_after_forward, offloads, plugin.activation_checkpointing) == expected
    assert plugin.fsdp_version == 2 and plugin.auto_wrap_policy.__name__ == "transformer_auto_wrap_policy"


def test_hybrid_sharding_has_groups_of_the_shard_size(launch):
    assert launch(planned(data=8, zero=3, shard_size=2)).use_parallelism_config
    from accelerate import ParallelismConfig

    mesh = ParallelismConfig()
    assert (mesh.dp_replicate_size, mesh.dp_shard_size, mesh.total_size) == (4, 2, 8)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"microbatches": 8}, r"gradient_accumulation_steps=8, and batches of 2 for each process\.$"),
        ({"microbatches": 8, "zero": 3}, "sync_each_batch=True"),
        ({"zero": 3, "info": {}}, r"fsdp_transformer_layer_cls_to_wrap.*'layers\.0'"),
        ({"zero": 3, "info": {"config_dtype": "", "dtype": "bfloat16", "autocast": "bfloat16"}}, "float32"),
        ({"first_device": 4}, r"\[4, 5, 6, 7\].*--gpu_ids"),
    ],
)
def test_what_the_config_leaves_to_the_user_gets_a_warning(fields, message):
    with pytest.warns(UserWarning, match=message):
        planned(**fields).to_accelerate_config()


@pytest.mark.parametrize(
    ("fields", "field"),
    [
        ({"pipeline": 2}, "pipeline = 2"),
        ({"tensor": 2}, "tensor = 2"),
        ({"zero": 1}, "zero = 1"),
        ({"zero": 3, "shard_size": 3}, "shard_size = 3"),
        ({"hosts": 3}, "data = 4"),
        ({"offload": True}, "offload = True"),
        ({"zero": 3, "recompute": "selective"}, "recompute = 'selective'"),
        ({"zero": 3, "recompute": 1}, "recompute = 1"),
        ({"recompute": "full"}, "recompute = 'full'"),
    ],
)
def test_a_field_that_cannot_be_said_is_named(fields, field):
    with pytest.raises(lp.LaplacerError, match=rf"strategy\.{field}: .*laplacer\.apply"):
        planned(**fields).to_accelerate_config()


def test_recomputed_dropout_and_a_plan_without_a_strategy_are_refused():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Dropout())
    plan = replace(planned(zero=3, recompute="full"), op_names=lp.trace(model, torch.ones(2, 2)).op_names)
    with pytest.raises(lp.LaplacerError, match="new dropout masks"):
        plan.to_accelerate_config()
    with pytest.raises(lp.LaplacerError, match="no strategy"):
        ordinary().to_accelerate_config()
