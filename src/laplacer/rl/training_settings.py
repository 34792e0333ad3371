"""What `laplacer train` can be told. Kept apart from the training loop, which imports torch."""

from dataclasses import dataclass, field


@dataclass
class TrainingSettings:
    """The defaults made the shipped policy."""

    steps: int = 4000
    problems_per_step: int = 6
    samples: int = 8
    learning_rate: float = 0.003
    problems: int = 600
    validation_problems: int = 60
    families: list[str] = field(
        default_factory=lambda: [
            "branches",
            "residual",
            "towers",
            "nested",
            "random_wiring",
            "layered",
            "long_skips",
        ]
    )
    graphs: list[str] = field(default_factory=lambda: ["resnet50", "vgg16", "inception_v3"])
    encoder: str = "lpca_gat"
    components: int = 8
    reading: str = "smooth"
    position_features: bool = True
    seed: int = 0
    checkpoint_every: int = 250
    device: str = "cpu"
