"""Train one policy over many graphs and clusters. The defaults remake the shipped policy.

  laplacer train out=out/policy
  laplacer place graph=nasnet cluster=4xV100-pcie placer.pretrained=out/policy/policy.safetensors

For an encoder of your own, add encoder._target_=<module>.<class> encoder._partial_=true.
Ctrl-C or SIGTERM saves a checkpoint. Run the same command again to resume from the one in `out`,
or with more `steps` to extend a finished run.
"""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import partial
from typing import Any

from laplacer.cli.folders import OutputFolder
from laplacer.cli.progress import progress_bar
from laplacer.cli.schema import key
from laplacer.cli.targets import build
from laplacer.cli.terminal import show
from laplacer.rl.training_settings import TrainingSettings


@dataclass
class Config(TrainingSettings):
    out: str = key("the folder for policy.safetensors, the checkpoint and the curves", "out/policy")
    cache: str | None = key(
        "a folder for traces and long searches, which runs may share; else in `out`", None
    )
    tensorboard: bool = key("also write the curves for TensorBoard, to tensorboard/ in `out`", False)
    callback: Any = key("a _target_ whose object is called with (stage, step, figures); True stops", None)


def run(config: Config) -> None:
    from laplacer.rl.checkpoint import FILES
    from laplacer.rl.pretraining import pretrain

    out = OutputFolder(config.out, FILES)
    values = {entry.name: getattr(config, entry.name) for entry in fields(TrainingSettings)}
    if isinstance(config.encoder, Mapping):
        values["encoder"] = build(config.encoder, "encoder")
    settings = TrainingSettings(**values)
    callback = None if config.callback is None else build(config.callback, "callback")
    with out:
        out.reserve()
        with progress_bar() as bar:
            task = bar.add_task("tracing the first problems", total=None)

            def show_progress(stage: str, done: int, total: int) -> None:
                bar.update(task, description=stage.replace("_", " "), completed=done, total=total)

            saved = pretrain(
                settings,
                out.path,
                show_progress,
                partial(out.save, names=FILES),
                cache=config.cache,
                callback=callback,
                tensorboard=config.tensorboard,
            )
    print("  step  the decoder's simulated cost over HEFT's, on validation problems")
    for step, ratio in saved.training["curve"]:
        print(f"{step:>6}  {ratio:.4f}")
    if saved.training.get("cut_curve"):  # a callback may have stopped the run before that
        print(" round  a short search's simulated cost with the cut network, over its cost without")
    for number, ratio in saved.training.get("cut_curve", ()):
        print(f"{number:>6}  {ratio:.4f}")
    show(f"Wrote {config.out}/policy.safetensors")
