"""A Hugging Face model's own `generate`, on each replica's share of the prompts."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.nn import functional

from laplacer.errors import LaplacerError
from laplacer.lowering.batch import share_out
from laplacer.runtime.draws import call_seed
from laplacer.runtime.engines.mesh import Mesh, broadcast
from laplacer.runtime.engines.parts import check_same_batch, checksum
from laplacer.runtime.engines.settings import Settings
from laplacer.sources.tracing.calls import Call

Generate = Callable[[dict[str, Any], int], Any]  # from the options and a seed
# These number the prompts, or return more than tokens.
_OF_THE_WHOLE_BATCH = ("streamer", "prefix_allowed_tokens_fn", "past_key_values", "return_dict_in_generate")
_ELSEWHERE = "Or call save_pretrained, and generate from that folder."


def prompt_call(model: Any, settings: Settings, options: Mapping[str, Any]) -> Call:
    """The forward pass on the prompts, to be checked against the plan."""
    if not hasattr(model, "generate"):
        raise LaplacerError(f"{type(model).__name__} has no generate. Call the placed model for each token.")
    if settings.pipeline > 1:
        raise LaplacerError(f"a pipeline cannot generate. Place with strategy.pipeline=1. {_ELSEWHERE}")
    if model.config.is_encoder_decoder or not isinstance(options.get("input_ids"), torch.Tensor):
        raise LaplacerError(f"generate needs a decoder-only model and input_ids. {_ELSEWHERE}")
    planned = settings.plan.graph_info["inputs"]
    return Call.of(model, (), {name: options[name] for name in planned if name in options})


def generated(
    generate: Generate,
    call: Call,
    options: Mapping[str, Any],
    defaults: Any,
    settings: Settings,
    mesh: Mesh,
    own_share: bool,
) -> Any:
    """Generate for one micro-batch after another, and join all replicas' tokens.

    `defaults` is the model's generation config.
    """

    def option(name: str) -> Any:
        found = (
            options.get(name),
            *(getattr(own, name, None) for own in (options.get("generation_config"), defaults)),
        )
        return next((value for value in found if value is not None), None)

    is_split, samples = settings.data * settings.microbatches > 1, len(options["input_ids"])
    if is_split and (named := next(filter(option, _OF_THE_WHOLE_BATCH), None)):
        raise LaplacerError(f"this plan splits the prompts, so generate takes no {named}. {_ELSEWHERE}")
    shares = share_out(samples, 1 if own_share else settings.data, settings.microbatches)
    own = shares[0 if own_share else mesh.replica]
    everyone = mesh.gather([call_seed() % 2**52, checksum(call), len(own)])
    check_same_batch(everyone[..., 1], own_share)
    # Replicas that gather weights together must make equally many passes.
    rounds = int(everyone[..., 2].max()) if settings.is_sharded else len(own)
    in_step = {"synced_gpus": True} if settings.shards > 1 else {}
    results = []
    for number in range(rounds):
        rows = own[number] if number < len(own) else range(1)
        part = {name: _share(value, rows, samples, mesh.device) for name, value in options.items()}
        results.append(generate(part | in_step, hash((int(everyone.flat[0]), mesh.replica, number))))
    if not is_split:
        return results[0]
    # As in one batch, sequences that end early are filled up.
    filler = next(filter(lambda token: token is not None, map(option, ("pad_token_id", "eos_token_id"))), 0)
    filler = int(torch.as_tensor(filler).flatten()[0])
    tokens = _joined(results[: len(own)], filler, mesh.device)
    if own_share or mesh.data is None:
        return tokens
    shapes, pieces = mesh.gather(tokens.shape)[0, :, 0].astype(int).tolist(), []
    for replica, shape in enumerate(shapes):
        pieces.append(
            broadcast(tokens if replica == mesh.replica else tokens.new_zeros(shape), mesh.data, replica)
        )
    return _joined(pieces, filler, mesh.device)


def _share(value: Any, rows: range, samples: int, device: torch.device) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    return (value[rows.start : rows.stop] if value.dim() > 1 and len(value) == samples else value).to(device)


def _joined(pieces: list[torch.Tensor], filler: int, device: torch.device) -> torch.Tensor:
    if not pieces:
        return torch.zeros(0, 0, dtype=torch.long, device=device)
    length = max(piece.shape[1] for piece in pieces)
    return torch.cat(
        [functional.pad(piece.long(), (0, length - piece.shape[1]), value=filler) for piece in pieces]
    )
