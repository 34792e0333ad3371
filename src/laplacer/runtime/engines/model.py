"""What `apply` returns for a plan with a strategy."""

import warnings
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch

from laplacer.errors import LaplacerError
from laplacer.problem.files import PathLike
from laplacer.runtime.engines import checkpoints
from laplacer.runtime.engines.engine import Engine
from laplacer.runtime.engines.pretrained import save_pretrained
from laplacer.runtime.engines.state import local_weights
from laplacer.runtime.loss_scaling import loss_scale, share_overflow
from laplacer.runtime.placed import PlacedModel
from laplacer.sources.tracing.autocast import Autocast
from laplacer.sources.tracing.calls import Call
from laplacer.sources.tracing.capture import UNSCALED


class _Keys(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


class ParallelModel(PlacedModel):
    """A model that runs under a strategy. All ranks make the same calls.

    Weights that are split or sharded are DTensors.

    This rank belongs to replica number `replica` of `replicas`. With `own_share`, a call is given only that
    replica's samples, and else the whole batch.
    """

    own_share: bool
    replica: int
    replicas: int

    def __init__(
        self, model: torch.nn.Module, engine: Engine, devices: list[torch.device], own_share: bool
    ) -> None:
        settings, mesh, homes = engine.settings, engine.mesh, dict[str, int]()
        for name, entry in engine.state.entries.items():
            first = int(mesh.ranks[entry.holders[0], mesh.replica, mesh.tensor_rank])
            homes |= dict.fromkeys(entry.names, mesh.rank if name in engine.state.held else first)
        super().__init__(model, settings.plan, devices, mesh.transport, homes)
        self._engine = engine
        vars(self).update(own_share=own_share, replica=mesh.replica, replicas=settings.data)

    @property
    def state_devices(self) -> dict[str, int]:
        """The device of each parameter and buffer.

        It is this rank's own if the rank has a piece of the tensor, and else its counterpart on another
        stage.
        """
        return {name: int(self._engine.settings.devices[rank]) for name, rank in self._homes.items()}

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """The model's outputs, without gradients. With `own_share`, only a loss covers all the replicas."""
        return self._engine.evaluate(self._checked_call(args, kwargs), self.own_share)

    def step(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        """Run forward and backward, add to each weight's `.grad`, and return the whole batch's loss."""
        engine, scaler = self._engine, self.grad_scaler
        self._check_trains()
        call = self._checked_call(args, kwargs)
        if scaler is None:
            if engine.settings.autocast == torch.float16:
                warnings.warn(UNSCALED, stacklevel=2)
            return engine.step(call, self.own_share, 1.0)
        scale = loss_scale(scaler, local_weights(engine.state), self._transport)
        loss = engine.step(call, self.own_share, scale.to(engine.mesh.device))
        share_overflow(local_weights(engine.state), self._transport)
        return loss

    def generate(self, input_ids: torch.Tensor | None = None, **options: Any) -> Any:
        """Run a Hugging Face model's own `generate`. The plan must have no pipeline.

        With `own_share`, it takes and returns only this replica's prompts.
        """
        return self._engine.generate(
            {"input_ids": options.pop("inputs", input_ids), **options}, self.own_share
        )

    def _checked_call(self, args: Any, kwargs: Any) -> Call:
        if Autocast.for_plan(self.plan.graph_info).dtype != self._engine.settings.autocast:
            warnings.warn(
                "a strategy runs as it was traced, without the autocast around this call.", stacklevel=3
            )
        return Call.of(self._model, args, kwargs)

    def _weights_to_clip(self, each_once: bool) -> Iterable[torch.nn.Parameter]:
        return local_weights(self._engine.state, only_first_copies=each_once)

    def load_state_dict(self, state_dict: Any, strict: bool = True, assign: bool = False) -> Any:
        """Takes `full_state_dict()`, or this rank's `state_dict()` under the same strategy."""
        if assign:
            raise LaplacerError("assign=True would move the weights off their devices. Leave it out.")
        missing = [name for name in self.state_dict() if name not in state_dict]
        keys = _Keys(missing, [name for name in state_dict if name not in self._homes])
        if strict and any(keys):
            raise LaplacerError(f"the state dict does not fit the model: {keys}. Give this model's own.")
        self._engine.state.load(state_dict)
        return keys

    def full_state_dict(self) -> dict[str, torch.Tensor]:
        """Every whole tensor, on the CPU of every rank."""
        return checkpoints.whole_state(self._engine, is_kept=True)

    def save_checkpoint(
        self,
        folder: PathLike,
        optimizer: torch.optim.Optimizer | None = None,
        extra: Mapping[str, Any] | None = None,
    ) -> None:
        """Each rank writes its pieces. The folder's earlier checkpoint is removed once this one is whole.

        `extra` is anything else to resume from, such as the step's number, as values that JSON can hold.
        """
        checkpoints.save(self._engine, folder, optimizer, extra or {})

    def load_checkpoint(
        self, folder: PathLike, optimizer: torch.optim.Optimizer | None = None
    ) -> dict[str, Any]:
        """Load what `save_checkpoint` wrote, under this strategy or another. Returns its `extra`."""
        return checkpoints.load(self._engine, folder, optimizer)

    def save_pretrained(self, folder: PathLike, **options: Any) -> None:
        """A Hugging Face model's own `save_pretrained`, with the whole weights. The first rank writes it."""
        save_pretrained(self._engine, folder, options)
