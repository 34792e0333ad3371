"""Train one policy over many graphs and clusters. The defaults remake the shipped policy.

  laplacer train out=out/policy
  laplacer place graph=nasnet cluster=4xV100-pcie placer.pretrained=out/policy/policy.safetensors

Run the same command again to resume from the latest checkpoint in `out`.
"""

from dataclasses import dataclass, fields

from laplacer.cli.folders import sole_writer, writable_folder
from laplacer.cli.progress import progress_bar
from laplacer.cli.schema import key
from laplacer.rl.training_settings import TrainingSettings


@dataclass
class Config(TrainingSettings):
    out: str = key("the folder for policy.safetensors, the checkpoint and validation.csv", "out/policy")


def run(config: Config) -> None:
    from laplacer.rl.pretraining import pretrain

    out = writable_folder(config.out, "policy.safetensors", "checkpoint.safetensors", "validation.csv")
    settings = TrainingSettings(
        **{entry.name: getattr(config, entry.name) for entry in fields(TrainingSettings)}
    )
    with sole_writer(out), progress_bar() as bar:
        task = bar.add_task("training", total=settings.steps)
        saved = pretrain(settings, out, lambda step: bar.update(task, completed=step))
    print("  step  simulated cost over HEFT's, on validation problems")
    for step, ratio in saved.training["curve"]:
        print(f"{step:>6}  {ratio:.4f}")
    print(f"Wrote {config.out}/policy.safetensors")
