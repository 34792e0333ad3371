"""The command that remakes the results of the running `bench`, as its tables quote it."""

import re
import shlex

from hydra.core.hydra_config import HydraConfig

_NO_EFFECT = re.compile(r"(out|workers|redo|shard|experiment\.cache|hydra[./].*)")


def bench_command() -> str:
    """The command, without keys that change no result, and with DIR and CONFIGS for local folders."""
    hydra, overrides = HydraConfig.get(), {}
    for override in hydra.overrides.task:
        name = override.partition("=")[0].lstrip("+~")
        if not _NO_EFFECT.fullmatch(name):
            overrides[override] = "data=DIR" if name == "data" else shlex.quote(override)
    words = ["laplacer", "bench", *overrides.values()]
    if not any(override.lstrip("+").startswith("experiment=") for override in overrides):
        # The experiment came from --config-name, and the config.yaml beside the results repeats it.
        return "laplacer bench --config-dir OUT --config-name config"
    if any(source.provider == "command-line" for source in hydra.runtime.config_sources):
        words += ["--config-dir", "CONFIGS"]
    return " ".join(words)
