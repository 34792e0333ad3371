"""Where the first values of a model's weights and buffers come from."""

from collections.abc import Callable

import torch

from laplacer.errors import LaplacerError
from laplacer.runtime.engines.state import State
from laplacer.runtime.engines.twin import meta_copy
from laplacer.runtime.stored_weights import Weights, find_stored
from laplacer.runtime.weights import put
from laplacer.sources.checkpoint_names import is_hugging_face
from laplacer.sources.tracing.calls import state_names
from laplacer.sources.tracing.shared_memory import sharing_sets


def loader(model: torch.nn.Module, weights: Weights | None) -> Callable[[State], None]:
    """Find all values before anything is touched. Returns a function that loads this rank's pieces."""
    state = list(state_names(model).items())
    if shared := [
        names[0] for tensors in sharing_sets(model) for t, names in state if any(t is x for x in tensors)
    ]:
        raise LaplacerError(
            f"{shared[0]} shares its memory with another tensor, and a strategy would part them. "
            "Tie them as one parameter, or give each its own memory with `.clone()`."
        )
    stored = {} if weights is None else find_stored(model, state, weights)
    given = {names[0]: tensor for tensor, names in reversed(state)}
    lacking = [name for name, tensor in given.items() if tensor.is_meta and name not in stored]
    given |= _computed_buffers(model, lacking) if lacking and is_hugging_face(model) else {}
    if lacking := [name for name in lacking if given[name].is_meta]:
        raise LaplacerError(
            f"{lacking[-1]} is on the meta device and has no values. Pass weights=<checkpoint> that holds "
            "it. For buffers that checkpoints leave out, build under accelerate.init_empty_weights()."
        )

    @torch.no_grad()
    def load(state: State) -> None:
        while given:
            name, tensor = given.popitem()  # so that a replaced tensor is freed at once
            values = None if name in stored else state.of_first_rank(tensor)
            if name in state.held:
                state.fill(name, stored[name].read() if values is None else values, is_mapped=values is None)

    return load


def _computed_buffers(model: torch.nn.Module, lacking: list[str]) -> dict[str, torch.Tensor]:
    """Work out buffers that checkpoints lack, such as rotary frequencies, as `from_pretrained` does."""
    saved, found = model.state_dict().keys(), []
    for filler in (0, 1):  # a buffer that keeps its filler has not been worked out
        copy = meta_copy(model)
        for module in copy.modules():
            vars(module).pop("_is_hf_initialized", None)
        for tensor, names in state_names(copy).items():
            if names[0] in lacking and names[0] not in saved:
                put(copy, tensor, names, torch.full(tensor.shape, filler, dtype=tensor.dtype, device="cpu"))
        with torch.random.fork_rng([]), torch.device("cpu"):
            copy.initialize_weights()  # type: ignore[operator]
        found.append({name: tensor for name, tensor in copy.named_buffers() if not tensor.is_meta})
    return {
        name: tensor for name, tensor in found[0].items() if name in lacking and tensor.equal(found[1][name])
    }
