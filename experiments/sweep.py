"""An experiment's file: a plan, and under [sweep] what to vary. It imports nothing heavy."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from difflib import get_close_matches
from itertools import product
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from pydantic import Field, ValidationError

from ..common.errors import BadInput
from ..plan import SECTIONS, LocalPlan
from ..plan.section import Section, show, suggest
from ..planfile import make_plan, override, put, read_tables

MAX_RUNS = 5000
MAX_ENTRIES = 1_000_000
MAX_COALITIONS = 100_000
MAX_SHAPLEY_PEERS = 10
MAX_PROBLEMS = 10

Name = Literal[
    "cheats_pay", "others_pay", "honest_pay", "least_pay", "penalised",
    "honest_left_out", "poison_left_out", "poison_kept_out", "backdoor",
    "accuracy", "accuracy_lost", "auc", "auc_lost", "rmse", "rmse_lost",
    "misplaced", "misplaced_overall", "misplaced_simply", "deviation_gain", "identities_gain",
    "participation", "participation_overall", "participation_gain", "spend", "upload", "download",
]  # fmt: skip
"""Of a measure."""
Reference = Literal["alone", "shapley"]
Label = str | int | float
EXAMPLES = {
    "seeds": "List the seeds themselves, as in seeds = [0, 1, 2].",
    "cases": "Each case is a table, as in small = { local.peers = 3 }. Other keys of [sweep] go above [sweep.cases].",
}


class Settings(Section):
    """The keys of [sweep] that are not varied."""

    title: str = Field(default="", max_length=200)
    question: str = Field(default="", max_length=1000)
    assumptions: str = Field(default="", max_length=5000)
    answer: list[Name] = Field(default_factory=list)
    """The measures that the report leads with."""
    seeds: list[Annotated[int, Field(ge=0, lt=2**63, strict=True)]] | None = Field(default=None, min_length=1)
    cases: dict[str, dict[str, Any]] = Field(default_factory=dict)
    only: list[str] | None = Field(default=None, min_length=1)
    retrain: Reference | None = None
    interest: float = Field(default=0, ge=0, le=1)
    """What it costs to have a stake locked for the run, as a share of the stake."""


@dataclass(frozen=True)
class Run:
    """One cell, which is one combination of the swept values, under one seed."""

    cell: int
    labels: dict[str, Label]
    plan: LocalPlan

    @property
    def where(self) -> dict[str, Label]:
        return {"cell": self.cell, **self.labels, "seed": self.plan.local.seed}


@dataclass(frozen=True)
class Sweep:
    path: Path
    settings: Settings
    runs: list[Run]

    @property
    def keys(self) -> list[str]:
        return list(self.runs[0].labels)


def load_sweep(path: str | Path, overrides: Sequence[str] = ()) -> Sweep:
    """Every cell's plan, validated. An override holds in every cell, so the key that it names is no longer varied."""
    path, base = Path(path), read_tables(Path(path))
    given = {"sweep": base.pop("sweep", {})}
    near = (name for name in base if get_close_matches(name.lower(), ["sweep"]))
    _refuse(path, [f'there is no section {show(name)}. Did you mean "sweep"?' for name in near])
    if not isinstance(given["sweep"], dict):
        raise BadInput(f"{path}: sweep is a section: write [sweep] on a line of its own, with its keys below.")
    fixed = [text for text in overrides if not text.lstrip().startswith("sweep.")]
    _refuse(path, [problem for text in overrides if text not in fixed for problem in override(given, text)])
    settings, axes = _read(path, given["sweep"])
    axes = {key: values for key, values in axes.items() if not any(_covers(_key_of(text), key) for text in fixed)}
    cases = {name: dict(_changes(settings.cases[name])) for name in settings.only or settings.cases} or {"": {}}
    _refuse(path, list(_overlaps(axes, cases)))
    if (count := len(cases) * math.prod(map(len, axes.values())) * len(settings.seeds or [0])) > MAX_RUNS:
        raise BadInput(f"{path}: cells times seeds is {count:,}, and the limit is {MAX_RUNS:,}. Split the sweep.")

    runs: list[Run] = []
    problems: dict[str, Mapping[str, Label]] = {}
    for cell, (case, *values) in enumerate(product(cases, *axes.values()), 1):
        varied = dict(zip(axes, values, strict=True))
        labels = ({"case": case} if settings.cases else {}) | {key: label(value) for key, value in varied.items()}
        try:
            plan = make_plan(_changed(base, cases[case] | varied), path, fixed)
            _check_retraining(path, settings, plan)
        except BadInput as error:
            problems = dict.fromkeys(str(error).splitlines(), labels) | problems
            if len(problems) >= MAX_PROBLEMS:
                break
        else:
            seeds = [plan.local.seed] if "local.seed" in map(_key_of, fixed) else settings.seeds or [plan.local.seed]
            runs += (Run(cell, labels, _seeded(plan, seed)) for seed in seeds)
    if problems:
        raise BadInput("\n".join(_placed(problems, base, path, fixed)))
    if (entries := sum(run.plan.training.rounds * len(run.plan.local.cast) for run in runs)) > MAX_ENTRIES:
        raise BadInput(f"{path}: all runs' rounds times peers is {entries:,}, and the limit is {MAX_ENTRIES:,}.")
    if settings.retrain == "shapley" and (count := sum(2**run.plan.local.peers for run in runs)) > MAX_COALITIONS:
        raise BadInput(f"{path}: all runs have {count:,} coalitions, and the limit is {MAX_COALITIONS:,}.")
    return Sweep(path, settings, runs)


def label(value: Any) -> Label:
    """A swept value as it stands in a table."""
    if isinstance(value, dict):
        forms = {True: "{}({})", False: "{}={}"}
        return " ".join(forms[isinstance(each, dict)].format(key, label(each)) for key, each in value.items()) or "none"
    return value if isinstance(value, Label) else json.dumps(value, default=str)


def describe(labels: Mapping[str, Label]) -> str:
    return ", ".join(f"{key} = {show(value)}" for key, value in labels.items())


def _placed(
    problems: Mapping[str, Mapping[str, Label]], base: Mapping[str, Any], path: Path, fixed: Sequence[str]
) -> Iterator[str]:
    """Each problem with the first cell that has it, unless the plan has it whatever is swept."""
    general = []
    try:
        make_plan(base, path, fixed)
    except BadInput as error:
        general = str(error).splitlines()
    listed = {
        f"[{name}] {key} = {show(value)}: it should be a valid": f"{name}.{key}"
        for name, table in base.items()
        for key, value in (table.items() if isinstance(table, dict) else ())
        if isinstance(value, list)
    }
    for text, at in problems.items():
        sentence = text if text.endswith((".", "?")) else f"{text}."
        if at and text not in general:
            yield f"{sentence} First in: {describe(at)}."
        elif key := next((key for start, key in listed.items() if start in text), None):
            yield f'{sentence} To try each value, move the list under [sweep], as "{key}" = [...].'
        else:
            yield text


def _read(path: Path, table: Mapping[str, Any]) -> tuple[Settings, dict[str, list[Any]]]:
    own = {key: value for key, value in table.items() if key in Settings.model_fields}
    axes = dict(_leaves({key: value for key, value in table.items() if key not in own}))
    problems = [problem for key, values in axes.items() if (problem := _axis_problem(key, values))]
    if isinstance(own.get("answer"), str):
        own["answer"] = [own["answer"]]
    try:
        settings = Settings.model_validate(own)
    except ValidationError as failure:
        for error in failure.errors():
            choices = {"answer": Name, "retrain": Reference}.get(str(error["loc"][0]))
            cause = error["msg"].removeprefix("Value error, ").replace("Input", "it", 1)
            hint = f" is not known. {suggest(error['input'], get_args(choices))}" if choices else f": {cause}."
            if error["type"] in ("list_type", "dict_type") and error["loc"][0] in EXAMPLES:
                hint = f": {EXAMPLES[str(error['loc'][0])]}"
            problems.append(f"{'.'.join(k for k in error['loc'] if isinstance(k, str))} = {show(error['input'])}{hint}")
        settings = Settings()
    for key, values in ("seeds", settings.seeds or []), ("only", settings.only or []):
        problems += [f"{key} names a value twice."] * (len(set(values)) < len(values))
    unknown = (name for name in settings.only or () if name not in settings.cases)
    problems += (f"has no case {show(name)}. {suggest(name, settings.cases)}" for name in unknown)
    _refuse(path, [f"[sweep] {problem}" for problem in problems])
    return settings, axes


def _axis_problem(key: str, values: Any) -> str | None:
    known = [f"{name}.{field}" for name, section in SECTIONS.items() for field in section.model_fields]
    if not any(_covers(name, key) for name in known):
        homes = [name for name in known if name.endswith(f".{key}") and key != "seed"]
        hint = suggest(homes[0] if homes else key, [*Settings.model_fields, *known])
        return f"has no key {show(key)}. {hint}"
    if key == "local.seed":
        return "varies the seed by `seeds`, as in seeds = [0, 1, 2]."
    if not isinstance(values, list) or not values:
        return f"{key} = {show(values)} should be a list of the values to try."
    if key == "local.behaviours" and not all(isinstance(value, dict) for value in values):
        return f"{key} = {show(values)} should list tables of counts, as in [{{ noise = 1 }}, {{ flip-labels = 2 }}]."
    return f"{key} names a value twice." if len(set(map(label, values))) < len(values) else None


def _overlaps(axes: Mapping[str, Any], cases: Mapping[str, Mapping[str, Any]]) -> Iterator[str]:
    for key in axes:
        if wider := next((other for other in axes if other != key and _covers(other, key)), None):
            yield f"[sweep] varies both {wider} and {key}. Keep one of them."
        if case := next((name for name, case in cases.items() if any(_covers(key, each) for each in case)), None):
            yield f"[sweep] varies {key}, which the case {show(case)} sets too. Keep one of them."


def _check_retraining(path: Path, settings: Settings, plan: LocalPlan) -> None:
    cast = plan.local.cast
    if settings.retrain and "honest" not in cast:
        raise BadInput(f"{path}: [sweep] retrain needs at least one honest peer.")
    if settings.retrain == "shapley" and (set(cast) != {"honest"} or len(cast) > MAX_SHAPLEY_PEERS):
        raise BadInput(
            f'{path}: [sweep] retrain = "shapley" trains every coalition, so it takes at most {MAX_SHAPLEY_PEERS} '
            "peers, all of them honest."
        )


def _leaves(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """TOML reads a dotted key without quotes as tables within tables."""
    for key, value in table.items():
        yield from _leaves(value, f"{prefix}{key}.") if isinstance(value, dict) and value else [(prefix + key, value)]


def _changes(case: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """A case replaces whole keys of the plan, and never a whole section."""
    for key, value in case.items():
        section = "." not in key and isinstance(value, dict)
        yield from ((f"{key}.{name}", each) for name, each in value.items()) if section else [(key, value)]


def _changed(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    tables = deepcopy(dict(base))
    for key, value in changes.items():
        put(tables, key, deepcopy(value))
    return tables


def _seeded(plan: LocalPlan, seed: int) -> LocalPlan:
    return plan.model_copy(update={"local": plan.local.model_copy(update={"seed": seed})})


def _key_of(override: str) -> str:
    return override.partition("=")[0].strip()


def _covers(wider: str, key: str) -> bool:
    return f"{key}.".startswith(f"{wider}.")


def _refuse(path: Path, problems: Sequence[str]) -> None:
    if problems:
        raise BadInput("\n".join(f"{path}: {problem}" for problem in problems))
