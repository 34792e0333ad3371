"""An experiment's file: graphs x clusters x methods x budgets x seeds."""

from collections.abc import Collection, Mapping
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import BeforeValidator, Field, model_validator

from laplacer.errors import suggest
from laplacer.placers.settings import Count
from laplacer.problem.files import Record
from laplacer.problem.units import Seconds, format_seconds

MAX_CELLS = 1_000_000


class Built(NamedTuple):
    """A placer or a cost model, with the config that made it: JSON values, defaults included."""

    value: Any
    recipe: Mapping[str, Any]


def _by_label(entries: Any) -> Any:
    """A list of names stands for entries with no settings. `false` drops an inherited entry."""
    if isinstance(entries, list) and all(isinstance(name, str) for name in entries):
        entries = dict.fromkeys(entries)
    if not isinstance(entries, Mapping):
        return entries
    return {str(label): {} if one is None else one for label, one in entries.items() if one is not False}


def _none_if_false(value: Any) -> Any:
    return None if value is False else value


def _count_or_list(seeds: Any) -> Any:
    if isinstance(seeds, str) and seeds.isdecimal():  # in quotes, as the other numbers may be
        seeds = int(seeds)
    return list(range(min(seeds, MAX_CELLS + 1))) if type(seeds) is int else seeds


_Labelled = BeforeValidator(_by_label)
_Seeds = Annotated[
    list[Annotated[int, Field(ge=0, lt=2**63)]], Field(min_length=1), BeforeValidator(_count_or_list)
]
_Groups = Count | Literal["all"]


class GraphEntry(Record):
    source: str | None = None  # as for `load_graph`; the label if not given
    find: str | None = None  # instead, every file under the data folder that matches this pattern
    batch_size: int | None = None
    sequence_length: int | None = None
    dtype: str | None = None
    optimizer: str | None = None
    training: bool | None = None
    autocast: str | None = None
    tf32: bool | None = None
    compiled: bool | None = None
    new_tokens: int | None = None
    lora_rank: int | None = None
    lora_targets: str | list[str] | None = None
    microbatches: Count = 1
    memory_share: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = None  # of its one-device peak
    clusters: list[str] | None = None  # only on these


class ClusterSource(Record):
    source: str | None = None  # as for `load_cluster`; the label if not given
    gpu: str | None = None
    network: str | float | None = None


class Method(Record):
    placer: str | dict[str, Any] | None = None  # a name or a `_target_`; the label if not given
    settings: dict[str, Any] = Field({})
    # Keys of `laplacer train`, to train its weights for each seed. `false` drops inherited ones.
    pretrain: Annotated[dict[str, Any] | None, BeforeValidator(_none_if_false)] = None
    groups: _Groups | None = None  # the budget's if not given
    graphs: list[str] | None = None  # only on these
    # Methods to compare with, beside the baseline. A list stands for the better of them on each problem.
    versus: list[str | list[str]] = Field([])


class BudgetEntry(Record):
    seconds: Annotated[Seconds, Field(gt=0)] | None = None
    evaluations: Count | None = None
    episodes: Count | None = None  # for the methods that have this setting; `seconds` then is a cap
    groups: _Groups | None = None  # the experiment's if not given
    reorder: bool = False  # turns that setting on in the methods that have it
    methods: list[str] | None = None  # only for these
    without: list[str] = Field(default=[])  # for all but these
    seeds: _Seeds | None = None  # the experiment's if not given
    title: str = ""  # of its tables

    @model_validator(mode="after")
    def _has_a_limit(self) -> Self:
        if not (self.seconds or self.evaluations):
            raise ValueError("a budget needs seconds or evaluations. Add one")
        return self

    def runs(self, method: str) -> bool:
        return (self.methods is None or method in self.methods) and method not in self.without

    @property
    def label(self) -> str:
        return f"{self._limit} with reordering" if self.reorder else self._limit

    @property
    def _limit(self) -> str:
        if self.episodes:
            return f"{self.episodes} episodes"
        time = self.seconds and (
            f"{self.seconds:g} s" if self.seconds >= 0.1 else format_seconds(self.seconds)
        )
        return " or ".join(filter(None, (time, self.evaluations and f"{self.evaluations} evaluations")))  # type: ignore[arg-type]


class Experiment(Record):
    about: str = ""
    graphs: Annotated[dict[str, GraphEntry], Field(min_length=1), _Labelled]
    clusters: Annotated[dict[str, str | dict[str, Any]], Field(min_length=1), _Labelled]
    methods: Annotated[dict[str, Method], Field(min_length=1), _Labelled]
    budgets: list[BudgetEntry] = Field(min_length=1)
    seeds: _Seeds = Field([0])
    threads: Count = 1
    groups: _Groups = "all"  # every method gets the graph coarsened to about this many
    cost_model: str | dict[str, Any] = "stream"
    also_score: list[str] = Field([])  # cost models under which each final plan is scored too
    baseline: str | None = None  # every method is compared with this one; the first if not given
    training_graphs_of: str | None = None  # a policy file or "shipped"; each graph's nearest one is reported

    @model_validator(mode="before")
    @classmethod
    def _forget_dropped(cls, data: Any) -> Any:
        """Remove the references to entries that are set to `false`.

        A file that drops an inherited method or graph cannot know where its parent names it, now or in a
        later version.
        """
        if not isinstance(data, Mapping):
            return data
        data, methods, graphs = dict(data), _dropped(data.get("methods")), _dropped(data.get("graphs"))
        if data.get("baseline") in methods:
            del data["baseline"]
        if isinstance(data.get("methods"), Mapping):
            data["methods"] = {
                label: _without(one, versus=methods, graphs=graphs) for label, one in data["methods"].items()
            }
        if isinstance(data.get("budgets"), list):
            data["budgets"] = [_without(one, methods=methods, without=methods) for one in data["budgets"]]
        return data

    @model_validator(mode="after")
    def _names_exist(self) -> Self:
        _require("baseline", [self.baseline] if self.baseline else None, self.methods)
        for label, method in self.methods.items():
            for rivals in method.versus:
                _require(
                    f"methods.{label}.versus", [rivals] if isinstance(rivals, str) else rivals, self.methods
                )
            _require(f"methods.{label}.graphs", method.graphs, self.graphs)
        for label, graph in self.graphs.items():
            _require(f"graphs.{label}.clusters", graph.clusters, self.clusters)
        for index, budget in enumerate(self.budgets):
            _require(f"budgets[{index}].methods", budget.methods, self.methods)
            _require(f"budgets[{index}].without", budget.without, self.methods)
        if len({(budget.title, budget.label) for budget in self.budgets}) < len(self.budgets):
            raise ValueError("two budgets are the same. Drop one, or give each a title")
        return self


def _dropped(entries: Any) -> list[str]:
    return (
        [str(label) for label in entries if entries[label] is False] if isinstance(entries, Mapping) else []
    )


def _without(entry: Any, **dropped: list[str]) -> Any:
    """The entry, with these names taken out of the list under each key."""
    if not isinstance(entry, Mapping):
        return entry
    return {**entry, **{key: _remaining(entry[key], names) for key, names in dropped.items() if key in entry}}


def _remaining(names: Any, dropped: list[str]) -> Any:
    """`names` without the dropped ones. Inner lists are filtered too, and go when they become empty."""
    if not isinstance(names, list):
        return names
    left = (_remaining(one, dropped) for one in names if one not in dropped)
    return [one for one in left if one != []]


def _require(place: str, names: list[str] | None, known: Collection[str]) -> None:
    for name in names or ():
        if name not in known:
            raise ValueError(f"{place} names {name!r}, which the experiment lacks. {suggest(name, known)}")
