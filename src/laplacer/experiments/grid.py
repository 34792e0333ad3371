"""An experiment spelled out as cells: one for each run of a placer."""

import hashlib
import json
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from laplacer import __version__
from laplacer.cost import COST_MODELS
from laplacer.errors import LaplacerError, suggest
from laplacer.experiments.cases import Case, load_cases
from laplacer.experiments.fingerprints import code_fingerprint, recipe_fingerprint, training_fingerprint
from laplacer.experiments.leakage import nearest_training_graphs, warn_if_seen
from laplacer.experiments.spec import MAX_CELLS, BudgetEntry, Built, Experiment
from laplacer.experiments.trainings import Training, pretraining_of
from laplacer.placers import Budget
from laplacer.problem.files import located
from laplacer.rl.curriculum import training_graph
from laplacer.rl.training_settings import TrainingSettings

# Makes a "placer" or a "cost_model" from its name or config, and settings that replace its own.
Builder = Callable[[str, str | Mapping[str, Any], Mapping[str, Any]], Built]


@dataclass(frozen=True, eq=False)
class Cell:
    """One run: a method on a problem, with one budget and one seed."""

    case: Case
    label: str
    placer: Built
    groups: int | None
    cost_model: Built
    also_score: tuple[str, ...]
    budget: Budget
    budget_entry: BudgetEntry
    seed: int
    code: str  # fingerprint of the library's files, and of those that the recipes name
    training: Training | None = None  # gives the placer its weights

    @cached_property
    def key(self) -> str:
        """The name of the cell's result. It depends on all that could change the result, but on no label."""
        recipes = self.placer.recipe, self.cost_model.recipe
        facts = [__version__, self.case.fingerprint, self.code, recipes, self.groups, self.also_score]
        facts += [self.training.key] if self.training else []
        content = json.dumps([*facts, repr(self.budget), self.seed], sort_keys=True, default=repr)
        return hashlib.sha256(content.encode()).hexdigest()[:24]

    @property
    def plan_name(self) -> str:
        return f"{self.key}.plan"

    def __str__(self) -> str:
        problem = f"{self.case.graph_label} on {self.case.cluster_label}"
        return f"{self.label}, {problem}, {self.budget_entry.label}, seed {self.seed}"


class Grid:
    """All cells of an experiment. Graphs and placers are made at once, so that a mistake shows early."""

    def __init__(
        self,
        name: str,
        experiment: Experiment,
        build: Builder,
        *,
        data: str | None = None,
        graphs: Collection[str] | None = None,
        methods: Collection[str] | None = None,
    ) -> None:
        self.name, self.experiment, self._build = name, experiment, build
        for label, names, known in (
            ("methods", methods or (), experiment.methods),
            ("also_score", experiment.also_score, COST_MODELS),
        ):
            if unknown := [one for one in names if one not in known]:
                raise LaplacerError(
                    f"{label} names {unknown[0]!r}, which is not known. {suggest(unknown[0], known)}"
                )
        self.methods = [label for label in experiment.methods if methods is None or label in methods]
        self.cases = load_cases(experiment, data, graphs)
        runs = sum(len(budget.seeds or experiment.seeds) for budget in experiment.budgets)
        if (count := runs * len(self.cases) * len(self.methods)) > MAX_CELLS:
            raise LaplacerError(f"{count:,} runs are past the limit of {MAX_CELLS:,}. Use fewer seeds.")
        self._cost_model = build("cost_model", experiment.cost_model, {})
        self.cells = [
            cell
            for budget in experiment.budgets
            for label in self.methods
            if budget.runs(label)
            for cell in self._cells(label, budget)
        ]
        if not self.cells:
            raise LaplacerError("no method is left to run on any graph. Choose other graphs or methods.")
        policy = experiment.training_graphs_of
        by_label = {case.graph_label: case.graph for case in self.cases}
        self.nearest = nearest_training_graphs(by_label, policy) if policy else {}

    def _cells(self, label: str, entry: BudgetEntry) -> Iterator[Cell]:
        experiment, method = self.experiment, self.experiment.methods[label]
        with located(f"methods.{label}"):
            placer, settings = self._placer(label, {})
            if entry.episodes and "episodes" not in placer.recipe:
                return
            asked = {"episodes": entry.episodes, "reorder": entry.reorder}
            if given := {name: value for name, value in asked.items() if value and name in placer.recipe}:
                placer, settings = self._placer(label, given)
        code = code_fingerprint(placer.recipe, self._cost_model.recipe)
        seeds = dict.fromkeys(entry.seeds or experiment.seeds)
        cases = [case for case in self.cases if method.graphs is None or case.entry_label in method.graphs]
        trainings = self._trainings(label, settings, placer.recipe["pretrain"], seeds) if settings else {}
        if settings:
            warn_if_seen(label, settings, {case.graph_label: case.graph for case in cases})
        groups = method.groups or entry.groups or experiment.groups
        cell = partial(
            Cell,
            label=label,
            placer=placer,
            groups=groups if isinstance(groups, int) else None,
            cost_model=self._cost_model,
            also_score=tuple(experiment.also_score),
            budget=Budget(entry.seconds, entry.evaluations, experiment.threads),
            budget_entry=entry,
            code=code,
        )
        for case in cases:
            yield from (cell(case, seed=seed, training=trainings.get(seed)) for seed in seeds)

    def _placer(self, label: str, more: Mapping[str, Any]) -> tuple[Built, TrainingSettings | None]:
        method = self.experiment.methods[label]

        def build(settings: Mapping[str, Any]) -> Built:
            return self._build("placer", method.placer or label, {**settings, **more})

        return (build(method.settings), None) if method.pretrain is None else pretraining_of(method, build)

    def _trainings(
        self, label: str, settings: TrainingSettings, recipe: Mapping[str, Any], seeds: Iterable[int]
    ) -> dict[int, Training]:
        library = training_fingerprint()
        graphs = [training_graph(source).fingerprint for source in settings.graphs]
        code = " ".join([__version__, library, recipe_fingerprint(recipe), *graphs])
        threads, cache = self.experiment.threads, f"cache-{library[:12]}"
        return {
            seed: Training(label, replace(settings, seed=seed), recipe, threads, code, cache)
            for seed in seeds
        }
