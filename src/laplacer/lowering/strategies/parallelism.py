"""A strategy with every field filled in, on its devices."""

from dataclasses import asdict, dataclass
from functools import cached_property

import numpy as np

from laplacer.lowering.strategies.schedules import Schedule
from laplacer.lowering.strategies.sharding import Sharding, sharding_of
from laplacer.problem import Strategy
from laplacer.problem.arrays import Bools, Ints, ints
from laplacer.problem.strategy import given_fields


@dataclass(frozen=True, eq=False)
class Parallelism:
    """All of a strategy but its `Stages`, which are chosen to suit this."""

    devices: Ints  # by pipeline, data and tensor rank
    zero: int
    shard_size: int
    offload: bool
    sequence_parallel: bool
    microbatch_size: int
    schedule: Schedule

    @classmethod
    def of(cls, strategy: Strategy, devices: Ints, batch: int, is_training: bool) -> "Parallelism":
        given = given_fields(strategy)
        microbatches = batch // (given["data"] * given["microbatch_size"])
        order = given["schedule"], given["pipeline"], given["virtual_stages"], microbatches
        keys = ("zero", "shard_size", "offload", "sequence_parallel", "microbatch_size")
        return cls(devices, **{key: given[key] for key in keys}, schedule=Schedule(*order, is_training))

    @property
    def pipeline(self) -> int:
        return len(self.devices)

    @property
    def data(self) -> int:
        return int(self.devices.shape[1])

    @property
    def tensor(self) -> int:
        return int(self.devices.shape[2])

    @cached_property
    def sharding(self) -> Sharding:
        return sharding_of(
            self.zero, self.shard_size, self.offload, self.pipeline, self.schedule.microbatches
        )

    def with_stages(self, stages: "Stages") -> Strategy:
        return Strategy(
            data=self.data,
            tensor=self.tensor,
            pipeline=self.pipeline,
            zero=self.zero,
            microbatch_size=self.microbatch_size,
            schedule=self.schedule.name,
            offload=self.offload,
            shard_size=self.shard_size,
            sequence_parallel=self.sequence_parallel,
            virtual_stages=self.schedule.virtual_stages,
            **asdict(stages),
        )


@dataclass(frozen=True)
class Stages:
    """Which layers each stage has, and which of them it recomputes. Arrays are by layer."""

    stage_blocks: tuple[int, ...]
    recompute: int | str

    @cached_property
    def of_layer(self) -> Ints:
        numbers = np.arange(len(self.stage_blocks))
        return ints(np.concatenate([[0], np.repeat(numbers, self.stage_blocks), numbers[-1:]]))

    @cached_property
    def first_layers(self) -> Ints:
        """The first layer of each stage."""
        return ints(np.searchsorted(self.of_layer, np.arange(len(self.stage_blocks))))

    @property
    def kind(self) -> str:
        """The kind of recomputation, in the layers that have any."""
        return "selective" if self.recompute == "selective" else "full"

    @cached_property
    def is_recomputed(self) -> Bools:
        layers = np.arange(len(self.of_layer))
        most = self.recompute if isinstance(self.recompute, int) else len(layers) * (self.recompute != "none")
        in_stage = layers - np.maximum(self.first_layers, 1)[self.of_layer]
        return (in_stage < most) & (layers > 0) & (layers < layers[-1])
