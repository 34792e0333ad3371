"""Train one policy over many graphs and clusters. The defaults remake the shipped policy.

  laplacer train out=out/policy
  laplacer place graph=nasnet cluster=4xV100-pcie placer.pretrained=out/policy/policy.safetensors

Ctrl-C or SIGTERM saves a checkpoint. Run the same command again to resume from the one in `out`.
"""

from dataclasses import dataclass, fields
from functools import partial

from laplacer.cli.folders import OutputFolder
from laplacer.cli.progress import progress_bar
from laplacer.cli.schema import key
from laplacer.cli.terminal import show
from laplacer.rl.training_settings import TrainingSettings


@dataclass
class Config(TrainingSettings):
    out: str = key("the folder for policy.safetensors, the checkpoint and validation.csv", "out/policy")


def run(config: Config) -> None:
    from laplacer.rl.pretraining import FILES, pretrain

    out = OutputFolder(config.out, FILES)
    settings = TrainingSettings(
        **{entry.name: getattr(config, entry.name) for entry in fields(TrainingSettings)}
    )
    with out:
        out.reserve()
        with progress_bar() as bar:
            task = bar.add_task("training", total=settings.steps)
            store = partial(out.save, names=FILES)
            saved = pretrain(settings, out.path, lambda step: bar.update(task, completed=step), store)
    print("  step  simulated cost over HEFT's, on validation problems")
    for step, ratio in saved.training["curve"]:
        print(f"{step:>6}  {ratio:.4f}")
    show(f"Wrote {config.out}/policy.safetensors")
