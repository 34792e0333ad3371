"""The keys and files of `laplacer bench`, and the grid of runs that they describe."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from hydra.core.hydra_config import HydraConfig

from laplacer.cli.config_file import CONFIG_FILE
from laplacer.cli.hydra_internals import config_named
from laplacer.cli.schema import BudgetKeys, group, key
from laplacer.cli.targets import build, defaults_of
from laplacer.errors import LaplacerError, suggest
from laplacer.experiments import Built, Experiment, Grid
from laplacer.experiments.outputs import REPORT_FILES
from laplacer.experiments.results import RESULTS_FILE
from laplacer.experiments.runner import KEEPABLE
from laplacer.problem.files import located, validate

ENVIRONMENT_FILE = "environment.json"
BENCH_FILES = (RESULTS_FILE, CONFIG_FILE, ENVIRONMENT_FILE, *REPORT_FILES)


@dataclass
class Config:
    experiment: Any = group("the grid of runs; `laplacer list` shows them all")
    out: str = key("the folder for results.csv and all else", "out")
    data: str | None = key("the folder of graphs for experiment=measured, or of timings for fidelity", None)
    graphs: Any = key("run only these, such as [vgg16,nmt]", None)
    methods: Any = key("run only these, such as [heft,anneal]", None)
    seeds: Any = key("a count or a list, in place of the experiment's", None)
    budget: BudgetKeys = key("in place of the experiment's", BudgetKeys)
    cost_model: Any = group("in place of the experiment's", None)
    keep: Any = key(
        "also write each run's plan or pretrained policy: plans, weights or [plans,weights]", None
    )
    redo: Any = key("methods whose finished cells are run again", None)
    workers: int | None = key("processes or launcher jobs; cores / threads if not given; 0: none", None)
    shard: int | None = key("run only this share out of `workers`; a launcher's jobs get it set", None)


def as_names(value: Any) -> list[str] | None:
    return None if value is None else [str(one) for one in (value if isinstance(value, list) else [value])]


def kept(config: Config) -> list[str]:
    for name in (names := as_names(config.keep) or []):
        if name not in KEEPABLE:
            raise LaplacerError(f"keep names {name!r}, which bench cannot keep. {suggest(name, KEEPABLE)}")
    return names


def make_grid(config: Config) -> Grid:
    choices = HydraConfig.get().runtime.choices
    name = choices.get("experiment") or "unnamed"
    with located(f"experiment {name}"):
        experiment = validate(Experiment, config.experiment)
        changes = {"seeds": config.seeds, "threads": config.budget.threads, "cost_model": config.cost_model}
        content = experiment.model_dump() | {
            key: value for key, value in changes.items() if value is not None
        }
        if config.budget.seconds is not None or config.budget.evaluations is not None:
            given = {"seconds": config.budget.seconds, "evaluations": config.budget.evaluations}
            content["budgets"] = _budgets_with(given, experiment)
        only = {"graphs": as_names(config.graphs), "methods": as_names(config.methods)}
        return Grid(name, validate(Experiment, content), _build, data=config.data, **only)


def _budgets_with(limits: dict[str, Any], experiment: Experiment) -> list[dict[str, Any]]:
    """Budgets in episodes stay. The others become one, unless a title or reordering tells them apart."""
    in_episodes = [budget.model_dump() for budget in experiment.budgets if budget.episodes]
    timed = [budget for budget in experiment.budgets if not budget.episodes]
    if not any(budget.title or budget.reorder or budget.without or budget.groups for budget in timed):
        return [limits, *in_episodes]
    merged = []
    for kind in dict.fromkeys((budget.title, budget.reorder) for budget in timed):
        alike = [budget for budget in timed if (budget.title, budget.reorder) == kind]
        methods = [label for label in experiment.methods if any(budget.runs(label) for budget in alike)]
        merged.append(alike[0].model_dump() | limits | {"methods": methods, "without": []})
    return [*merged, *in_episodes]


def _build(kind: str, choice: str | Mapping[str, Any], settings: Mapping[str, Any]) -> Built:
    node = {**(config_named(kind, choice) if isinstance(choice, str) else choice), **settings}
    value = build(node, kind, **({"_partial_": True} if kind == "cost_model" else {}))
    if kind == "placer" and not hasattr(value, "place"):
        raise LaplacerError(f"{node['_target_']} is no placer. Give it place(simulator, budget, seed).")
    return Built(value, defaults_of(node["_target_"], kind) | node)
