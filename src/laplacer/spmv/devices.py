"""From device names or a described cluster to workers with models, fitting and caching as needed."""

import logging
import os
import platform
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from llvmlite.binding import get_host_cpu_name

from laplacer.errors import LaplacerError, suggest
from laplacer.problem import Cluster
from laplacer.problem.hardware import GENERIC, GENERIC_RATES, LAUNCH_OVERHEAD, usable_cores
from laplacer.spmv import fitting
from laplacer.spmv.model import VERSION, DeviceModel, Rates, from_datasheet, typical_cpu
from laplacer.spmv.structure import TERMS
from laplacer.spmv.team import Worker

MAX_DEVICES = 64
MAX_TEAM = 8
CACHE_VARIABLE = "LAPLACER_CACHE"

log = logging.getLogger(__name__)


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "laplacer"
    return Path(os.environ.get(CACHE_VARIABLE) or default).expanduser()


def model_path(kind: str) -> Path:
    return cache_folder() / f"spmv-v{VERSION}-{re.sub(r'[^a-z0-9]+', '-', kind.lower())}.json"


def fit_device(device: str = "cpu") -> DeviceModel:
    """Measure a device type on synthetic matrices, and save its model to the cache."""
    (device,) = _checked([device])
    guess = _assumed_model(device)
    log.info("Fitting the sparse product model of %s. This is done once.", guess.kind)
    model = fitting.fit(device, guess, min(usable_cores(), MAX_TEAM) if device == "cpu" else 1)
    try:
        model.save(model_path(model.kind))
    except LaplacerError as error:
        log.warning("%s The fit will be repeated until %s names a writable folder.", error, CACHE_VARIABLE)
    return model


def local_workers(devices: Sequence[str], models: Mapping[str, DeviceModel], may_fit: bool) -> list[Worker]:
    """Each device takes its model from `models`, the cache, a new fit or assumed rates, in that order."""
    names = _checked(devices)
    models = {_checked(name)[0]: model for name, model in models.items()}
    _check_models(models, names, "name")
    workers = {}
    for name in dict.fromkeys(names):
        kind, memory = _kind_and_memory(name)
        model = models.get(name) or _cached(kind) or (fit_device(name) if may_fit else _assumed_model(name))
        workers[name] = Worker(
            name, model, name == "cpu", memory, model.latency, model.transfer_per_byte, name
        )
    return [workers[name] for name in names]


def described_workers(cluster: Cluster, models: Mapping[str, DeviceModel]) -> list[Worker]:
    """The vectors live on device 0. `models` holds fitted models by device kind."""
    _check_count(cluster.num_devices)
    _check_models(models, [device.kind for device in cluster.devices], "kind")
    workers = []
    for index, device in enumerate(cluster.devices):
        bandwidth = (device.memory_bandwidth or GENERIC_RATES["memory_bandwidth"]) * device.speed
        if not device.memory_bandwidth and device.kind not in (GENERIC, *models):
            raise LaplacerError(
                f"{cluster.name}: device {index} of kind {device.kind!r} has no `memory_bandwidth`. "
                "Add it, or give a fitted model for that kind."
            )
        model = models.get(device.kind) or from_datasheet(device.kind, bandwidth, device.launch_overhead)
        latency = float(cluster.latency[0, index] + cluster.latency[index, 0]) / 2
        per_byte = 1 / float(min(cluster.bandwidth[0, index], cluster.bandwidth[index, 0]))
        link = int(cluster.link_of[0, index])
        workers.append(Worker(device.kind, model, False, device.memory, latency, per_byte, link))
    return workers


def names_in(given: object) -> list[str]:
    """One name or several, in lower case."""
    several = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    return [str(name).strip().lower() for name in several]


def _check_models(models: Mapping[str, DeviceModel], known: Sequence[str], key: str) -> None:
    for name, model in models.items():
        if name not in known:
            raise LaplacerError(
                f"models has {name!r}, which is no device's {key}. {suggest(str(name), known)}"
            )
        if not isinstance(model, DeviceModel):
            raise LaplacerError(
                f"models[{name!r}] is {model!r}. Give one from fit_device or DeviceModel.load."
            )


def _check_count(count: int) -> None:
    if not 1 <= count <= MAX_DEVICES:
        raise LaplacerError(f"{count} devices were given. A sparse product takes 1 to {MAX_DEVICES}.")


def _checked(devices: Sequence[str]) -> list[str]:
    names = names_in(devices)
    _check_count(len(names))
    for name in names:
        if not re.fullmatch(r"(cpu|cuda)(:\d+)?|torch:cpu", name):
            raise LaplacerError(f"unknown device {name!r}. {suggest(name, ['cpu', 'cuda:0', 'torch:cpu'])}")
    return ["cpu" if name.startswith("cpu") else "cuda:0" if name == "cuda" else name for name in names]


def _kind_and_memory(name: str) -> tuple[str, float]:
    if name == "cpu":
        return f"{platform.machine()} {get_host_cpu_name()} x{usable_cores()}", float("inf")
    from laplacer.spmv.torch_runner import kind_and_memory

    return kind_and_memory(name)


def _cached(kind: str) -> DeviceModel | None:
    path = model_path(kind)
    try:
        return DeviceModel.load(path) if os.path.isfile(path) else None  # noqa: PTH113 (never raises)
    except LaplacerError as error:
        log.warning("Ignoring a cached model. %s", error)
        return None


def _assumed_model(name: str) -> DeviceModel:
    kind, _ = _kind_and_memory(name)
    if name == "cpu":
        return typical_cpu(kind)
    from laplacer.spmv.torch_runner import measure_link

    latency, per_byte = measure_link(name)
    # A fit scales these prices, so none may be zero: a typical core's, at the device's bandwidth.
    speed = 1 if name == "torch:cpu" else 30
    core = typical_cpu().alone.prices()
    terms = core.terms / speed
    terms[:, [TERMS.index("blocks"), TERMS.index("width")]] = LAUNCH_OVERHEAD
    rates = Rates.of(core._replace(start=10 * LAUNCH_OVERHEAD, terms=terms, per_byte=core.per_byte / speed))
    return DeviceModel(
        kind=kind, fitted=False, alone=rates, together=rates, latency=latency, transfer_per_byte=per_byte
    )
