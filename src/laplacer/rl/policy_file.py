"""The policy file: safetensors, with the format, version and settings as JSON in its metadata."""

import json
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import safetensors
import safetensors.torch
from pydantic import Field
from torch import Tensor, nn

from laplacer.cost.evaluator import Evaluator
from laplacer.errors import LaplacerError, escape_controls
from laplacer.nn.spectral import Reading
from laplacer.problem.files import PathLike, Record, as_path, check_version, located, validate, write_atomic
from laplacer.rl.cuts.network import CutNetwork
from laplacer.rl.encoders import EncoderName, encoder_named
from laplacer.rl.example_problem import example_problem, seconds_per_node
from laplacer.rl.instance import Instance, prepare
from laplacer.rl.outside_encoder import EncoderFactory, OutsideEncoder
from laplacer.rl.policy import Policy, isolated_torch
from laplacer.rl.weights import difference, part, restore, weights_of

FORMAT, VERSION = "laplacer-policy", 2
SHIPPED = Path(__file__).with_name("pretrained.safetensors")
MAX_POLICY_BYTES = 2**28
_WEIGHTS, _CUTS = "policy.", "cuts."  # version 1 has no cut network


class Design(Record):
    """All that is needed to build a policy and to prepare a problem for it."""

    encoder: EncoderName = "lpca_gat"
    components: Annotated[int, Field(ge=0, le=256)] = 8
    reading: Reading = "smooth"
    position_features: bool = True
    outside_encoder: str | None = None  # its class's name, for messages. Nothing is imported by it

    @classmethod
    def of(cls, settings: Any) -> "Design":
        """From the attributes of the same names. For an outside encoder, `named_after` completes it."""
        values = {name: getattr(settings, name) for name in cls.model_fields if name != "outside_encoder"}
        if callable(settings.encoder):
            values |= {"encoder": "none", "outside_encoder": "an outside encoder"}
        elif settings.encoder is None:
            raise LaplacerError(
                "encoder is empty. Give a name, such as lpca_gat or none, or a module's class."
            )
        return validate(cls, values)

    def named_after(self, policy: Policy) -> "Design":
        if not isinstance(policy.encoder, OutsideEncoder):
            return self
        return self.model_copy(update={"outside_encoder": type(policy.encoder.module).__name__})

    def build(self, outside: EncoderFactory | None = None) -> Policy:
        if outside is not None:
            return Policy(outside, example_problem(self.components, self.reading))
        return Policy(encoder_named(self.encoder, self.components))

    def build_cuts(self, outside: EncoderFactory | None = None) -> CutNetwork:
        return CutNetwork(self.encoder if outside is None else outside, self.components, self.reading)

    def prepare(self, evaluator: Evaluator, insertion: bool = True) -> Instance:
        return prepare(evaluator, self.components, self.reading, insertion, self.position_features)


class _Header(Record):
    design: Design
    training: dict[str, Any] = Field({})


class SavedPolicy(NamedTuple):
    policy: Policy
    design: Design
    training: Mapping[str, Any]  # how it was trained
    optimizer: Mapping[str, Tensor]  # the optimizers' state and the curves; empty but in a checkpoint
    cuts: CutNetwork | None = None

    def save(self, path: PathLike) -> None:
        tensors = {**weights_of(self.policy, _WEIGHTS), **self.optimizer}
        tensors |= weights_of(self.cuts, _CUTS) if self.cuts else {}
        header = {
            "format": FORMAT,
            "version": VERSION,
            "design": self.design.model_dump(exclude_none=True),
            "training": self.training,
        }
        # Copies, because safetensors refuses tied weights.
        content = {name: value.cpu().contiguous().clone() for name, value in tensors.items()}
        write_atomic(path, safetensors.torch.save(content, {"laplacer": json.dumps(header)}))


def load_policy(path: PathLike = SHIPPED, encoder: EncoderFactory | None = None) -> SavedPolicy:
    """The networks, in eval mode. A file of an outside encoder needs that `encoder` again."""
    with located(path := as_path(path)):
        header, tensors = _read(path)
        design = header.design
        _check_kind(design, encoder)
        policy = design.build(encoder)
        cuts = design.build_cuts(encoder) if part(tensors, _CUTS) else None
        buffers: set[str] = set()  # an outside encoder's may well be infinite, as in a mask
        for prefix, network in ((_WEIGHTS, policy), (_CUTS, cuts)):
            if network is None:
                continue
            _restore(network, part(tensors, prefix), design)
            buffers |= {prefix + name for name, _ in network.named_buffers() if ".module." in name}
        if broken := [name for name in tensors if name not in buffers and not tensors[name].isfinite().all()]:
            raise LaplacerError(f"{broken[0]} holds NaN or infinity. Train again with a lower learning rate.")
    if encoder is not None:
        example = example_problem(design.components, design.reading).data
        policy.seconds_per_node = seconds_per_node(policy.encoder, example)
    if cuts:
        cuts.seconds_per_node = policy.seconds_per_node
    optimizer = {name: tensor for name, tensor in tensors.items() if not name.startswith((_WEIGHTS, _CUTS))}
    return SavedPolicy(policy, design, header.training, optimizer, cuts)


def read_training(path: PathLike) -> Mapping[str, Any]:
    """How a policy was trained. This needs no encoder."""
    with located(path := as_path(path)):
        return _read(path)[0].training


def _read(path: Path) -> tuple[_Header, dict[str, Tensor]]:
    try:
        if path.stat().st_size > MAX_POLICY_BYTES:
            raise LaplacerError(f"larger than the limit of {MAX_POLICY_BYTES // 2**20} MiB for a policy.")
        with safetensors.safe_open(path, "pt") as file:
            data = json.loads((file.metadata() or {}).get("laplacer", "{}"))
            header = validate(_Header, check_version(data, FORMAT, VERSION))
            return header, {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (OSError, ValueError, RuntimeError, safetensors.SafetensorError) as error:
        raise _unusable(error) from None


def _unusable(reason: object) -> LaplacerError:
    return LaplacerError(f"not a usable policy ({reason}). Give a file that `laplacer train` wrote.")


def _check_kind(design: Design, encoder: EncoderFactory | None) -> None:
    if design.outside_encoder and encoder is None:
        name = escape_controls(design.outside_encoder)
        raise LaplacerError(
            f"trained with the outside encoder {name}, and a policy file holds no code. Give it again: "
            f"encoder={name} in Python, or placer.encoder._target_=<module>.{name} "
            "placer.encoder._partial_=true on the command line."
        )
    if encoder is not None and not design.outside_encoder:
        raise LaplacerError(
            f"trained with the built-in encoder {design.encoder!r}, not an outside one. "
            "Leave `encoder` out, or give a file that `laplacer train` wrote with yours."
        )


def _restore(network: nn.Module, weights: Mapping[str, Tensor], design: Design) -> None:
    if not (reason := difference(network, weights)):
        restore(network, weights)
    elif design.outside_encoder:
        raise LaplacerError(
            f"its weights do not match this encoder: {reason}. "
            f"Give {escape_controls(design.outside_encoder)} with the arguments that it was trained with."
        )
    else:
        raise _unusable(reason)


@cache
def shipped_policy() -> SavedPolicy:
    """Read once, and shared: copy a network before training it."""
    with isolated_torch(0):
        return load_policy(SHIPPED)
