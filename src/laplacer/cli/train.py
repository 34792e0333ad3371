"""Train one policy over many graphs and clusters. The defaults remake the shipped policy.

  laplacer train out=out/policy
  laplacer place graph=nasnet cluster=4xV100-pcie placer.pretrained=out/policy/policy.safetensors

Ctrl-C or SIGTERM saves a checkpoint. Run the same command again to resume from the one in `out`.
"""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import partial

from laplacer.cli.folders import OutputFolder
from laplacer.cli.progress import progress_bar
from laplacer.cli.schema import key
from laplacer.cli.targets import build
from laplacer.cli.terminal import show
from laplacer.rl.training_settings import TrainingSettings


@dataclass
class Config(TrainingSettings):
    out: str = key(
        "the folder for policy.safetensors, the checkpoint, validation.csv and a cache", "out/policy"
    )


def run(config: Config) -> None:
    from laplacer.rl.pretraining import FILES, pretrain

    out = OutputFolder(config.out, FILES)
    values = {entry.name: getattr(config, entry.name) for entry in fields(TrainingSettings)}
    if isinstance(config.encoder, Mapping):
        values["encoder"] = build(config.encoder, "encoder")
    settings = TrainingSettings(**values)
    with out:
        out.reserve()
        with progress_bar() as bar:
            task = bar.add_task("tracing the first problems", total=None)

            def show_progress(stage: str, done: int, total: int) -> None:
                bar.update(task, description=stage, completed=done, total=total)

            saved = pretrain(settings, out.path, show_progress, partial(out.save, names=FILES))
    print("  step  the decoder's simulated cost over HEFT's, on validation problems")
    for step, ratio in saved.training["curve"]:
        print(f"{step:>6}  {ratio:.4f}")
    print(" round  a short search's simulated cost with the cut network, over its cost without")
    for number, ratio in saved.training["cut_curve"]:
        print(f"{number:>6}  {ratio:.4f}")
    show(f"Wrote {config.out}/policy.safetensors")
