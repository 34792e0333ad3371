"""The policy file: safetensors, with the format, version and settings as JSON in its metadata."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import safetensors
import safetensors.torch
from pydantic import Field
from torch import Tensor

from laplacer.cost.evaluator import Evaluator
from laplacer.errors import LaplacerError
from laplacer.nn.spectral import Reading
from laplacer.problem.files import PathLike, Record, as_path, check_version, located, validate, write_atomic
from laplacer.rl.encoders import EncoderName, encoder_named
from laplacer.rl.instance import Instance, prepare
from laplacer.rl.policy import Policy

FORMAT, VERSION = "laplacer-policy", 1
SHIPPED = Path(__file__).with_name("pretrained.safetensors")
MAX_POLICY_BYTES = 2**28
_WEIGHTS = "policy."


class Design(Record):
    """All that is needed to build a policy and to prepare a problem for it."""

    encoder: EncoderName = "lpca_gat"
    components: Annotated[int, Field(ge=0, le=256)] = 8
    reading: Reading = "smooth"
    position_features: bool = True

    def build(self) -> Policy:
        return Policy(encoder_named(self.encoder, self.components))

    def prepare(self, evaluator: Evaluator, insertion: bool = True) -> Instance:
        return prepare(evaluator, self.components, self.reading, insertion, self.position_features)


class _Header(Record):
    design: Design
    training: dict[str, Any] = Field({})


class SavedPolicy(NamedTuple):
    policy: Policy
    design: Design
    training: Mapping[str, Any]  # how it was trained
    optimizer: Mapping[str, Tensor]  # empty but in a checkpoint

    def save(self, path: PathLike) -> None:
        tensors = {_WEIGHTS + name: value for name, value in self.policy.state_dict().items()} | dict(
            self.optimizer
        )
        header = {
            "format": FORMAT,
            "version": VERSION,
            "design": self.design.model_dump(),
            "training": self.training,
        }
        content = {name: value.cpu().contiguous() for name, value in tensors.items()}
        write_atomic(path, safetensors.torch.save(content, {"laplacer": json.dumps(header)}))


def load_policy(path: PathLike = SHIPPED) -> SavedPolicy:
    path = as_path(path)
    with located(path):
        try:
            if path.stat().st_size > MAX_POLICY_BYTES:
                raise LaplacerError(f"larger than the limit of {MAX_POLICY_BYTES // 2**20} MiB for a policy.")
            with safetensors.safe_open(path, "pt") as file:
                data = json.loads((file.metadata() or {}).get("laplacer", "{}"))
                header = validate(_Header, check_version(data, FORMAT, VERSION))
                tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            policy = header.design.build()
            policy.load_state_dict(
                {n.removeprefix(_WEIGHTS): t for n, t in tensors.items() if n.startswith(_WEIGHTS)}
            )
        except (OSError, ValueError, RuntimeError, safetensors.SafetensorError) as error:
            raise LaplacerError(
                f"not a usable policy ({error}). Give a file that `laplacer train` wrote."
            ) from None
        if broken := [name for name, tensor in tensors.items() if not tensor.isfinite().all()]:
            raise LaplacerError(f"{broken[0]} holds NaN or infinity. Train again with a lower learning rate.")
    return SavedPolicy(
        policy,
        header.design,
        header.training,
        {n: t for n, t in tensors.items() if not n.startswith(_WEIGHTS)},
    )
