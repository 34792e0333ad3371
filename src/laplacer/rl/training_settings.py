"""What `laplacer train` can be told. Kept apart from the training loop, which imports torch."""

from dataclasses import dataclass, field
from typing import Any

from laplacer.sources.architectures import ARCHITECTURES
from laplacer.sources.generators import FAMILIES

ALL_FAMILIES = (*FAMILIES, *ARCHITECTURES)


def _setting(meaning: str, default: Any) -> Any:
    return field(default=default, metadata={"help": meaning})


@dataclass
class TrainingSettings:
    """The defaults made the shipped policy."""

    steps: int = _setting(
        "of each network, and 250 buy a round of policy gradient; raise it to extend a run", 10_000
    )
    problems_per_step: int = _setting("the size of a mini-batch", 6)
    samples: int = _setting("plans sampled for each problem of a mini-batch", 12)
    learning_rate: float = _setting("Adam's, before it falls along a cosine", 0.004)
    problems: int = _setting("how many problems to train on", 1500)
    validation_problems: int | None = _setting(
        "how many others to validate on; a quarter as many, 2 to 100", None
    )
    families: tuple[str, ...] = _setting("of generated graphs and of traced architectures", ALL_FAMILIES)
    graphs: tuple[str, ...] = _setting("bundled names or files", ("resnet50", "vgg16", "inception_v3"))
    encoder: Any = _setting(
        "none, gat, lpca, lpca_gat, graphsage, pgnn, or a _target_ of your own", "lpca_gat"
    )
    components: int = _setting("of LPCA", 8)
    reading: str = _setting("of LPCA: smooth or literal", "smooth")
    position_features: bool = _setting("whether the decoder sees LPCA distances", True)
    seed: int = _setting("fixes the problems, the first weights and the samples", 0)
    checkpoint_every: int = _setting("steps between validations, each with a checkpoint", 1000)
    device: str = _setting("where the network runs: cpu, cuda or cuda:N", "cpu")


def validation_size(settings: TrainingSettings) -> int:
    if settings.validation_problems is not None:
        return settings.validation_problems
    return min(max(settings.problems // 4, 2), 100)
