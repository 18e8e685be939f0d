"""Reads a plan from TOML and `--set`, and names every problem in it with its key and its fix."""

import tomllib
from collections.abc import Iterator, Mapping, Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any, get_args

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from .common import code
from .common.errors import BadInput
from .plan import DEFAULTS, MAX_PEERS, SECTIONS, LocalPlan
from .plan.local import Local
from .plan.section import Section, Unknown, show, suggest
from .plan.task import OWN, TABLE_KEYS, Defaults, Task
from .plan.training import MAX_PRIVATE_STEPS

MAX_BYTES = 100_000
DEMO = {"local": {"behaviours": {"noise": 1, "flip-labels": 1}}}


def load_plan(path: str | Path | None = None, overrides: Sequence[str] = ()) -> LocalPlan:
    """The plan in a file, or the demonstration without one, changed by `section.key=value` overrides."""
    return make_plan(DEMO if path is None else read_tables(Path(path)), path, overrides)


def make_plan(
    given: Mapping[str, Any],
    path: str | Path | None = None,
    overrides: Sequence[str] = (),
    *,
    known: Mapping[str, str] | None = None,
    deployed: bool = False,
) -> LocalPlan:
    """The plan that these tables describe. `path` is the file that they came from, which other paths start from.

    `known` has the hashes of code that is allowed already, and is in no file. A `deployed` plan has no local peers.
    """
    given, folder = deepcopy(dict(given)), (Path(path).parent if path else Path()).absolute()
    problems = [problem for setting in overrides for problem in override(given, setting)]
    problems += _stray(given)
    tables = {name: table if isinstance(table := given.get(name), dict) else {} for name in SECTIONS}
    if {"steps", "epochs"} <= tables["training"].keys():
        problems.append("[training] has both steps and epochs. Remove one of them.")
    sections: dict[str, Any] = {}
    for name, table in _with_defaults(tables).items():
        try:
            sections[name] = SECTIONS[name].model_validate(table)
        except ValidationError as failure:
            problems += (_explain(name, error) for error in failure.errors())
    problems += _conflicts(sections | {"local": None} if deployed else sections)
    if problems:
        raise BadInput("\n".join(f"{path}: {problem}" if path else problem for problem in problems))
    unset = [key for key in ("deadline_s", "patience_s") if key not in tables["round"]]
    plan = LocalPlan(**sections, folder=folder, unset=unset)
    hashes = {file: (known or {}).get(file) or code.allow(plan.path(file)) for file in _code_files(sections)}
    return plan.model_copy(update={"code": hashes})


def load_owners_plan(path: str | Path | None, overrides: Sequence[str]) -> LocalPlan:
    """For a deployment, whose peers come by invitation. Of [local], only `replicas` and `seed` count."""
    given = {} if path is None else read_tables(Path(path))
    if problems := [problem for setting in overrides for problem in override(given, setting)]:
        raise BadInput("\n".join(problems))
    if isinstance(local := given.get("local", {}), dict):
        kept = {
            key: value for key, value in local.items() if key in ("replicas", "seed") or key not in Local.model_fields
        }
        given["local"] = kept
    return make_plan(given, path, deployed=True)


def read_tables(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise BadInput(f"{path}: a plan is at most {MAX_BYTES:,} bytes. Is this the right file?")
        return tomllib.loads(data.decode("utf-8-sig"))
    except OSError as error:
        raise BadInput(f"{path}: cannot read the plan: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise BadInput(f"{path}: the plan is not UTF-8 text. Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        hint = 'Text needs straight quotes, and numbers a decimal point, as in name = "digits" and epsilon = 2.5.'
        raise BadInput(f"{path}: not valid TOML: {error}. {hint}") from None


def override(given: dict[str, Any], setting: str) -> Iterator[str]:
    """Apply one `section.key=value`, or yield why not."""
    key, equals, text = (part.strip() for part in setting.partition("="))
    if not (key and equals):
        yield f"--set {show(setting)} should have the form KEY=VALUE, as in --set privacy.epsilon=2."
        return
    try:
        value = tomllib.loads(f"value = {text}")["value"]
    except (ValueError, RecursionError):
        value = text  # The shell has usually taken the quotes off.
    put(given, key, value)


def put(tables: dict[str, Any], key: str, value: Any) -> None:
    """Set a dotted key. A behaviour's name may hold dots, and a bare count stays its count."""
    *path, last = key.split(".")
    if of_behaviour := path[:2] == ["local", "behaviours"] and len(path) > 2:
        name = ".".join(path[2:])
        path, last = (path[:2], f"{name}.{last}") if code.is_reference(f"{name}.{last}") else ([*path[:2], name], last)
    for depth, name in enumerate(path):
        if not isinstance(tables.get(name), dict):
            tables[name] = {"count": tables[name]} if of_behaviour and depth == 2 and name in tables else {}
        tables = tables[name]
    tables[last] = value


def _stray(given: Mapping[str, Any]) -> Iterator[str]:
    for name, table in given.items():
        if name == "sweep":
            yield "[sweep] makes this an experiment's file. Give it to `fedledger experiment`."
        elif name not in SECTIONS:
            yield f"there is no section {show(name)}. {_elsewhere(name) or suggest(name, SECTIONS)}"
        elif not isinstance(table, dict):
            yield f"{name} is a section: write [{name}] on a line of its own, with its keys below."


def _with_defaults(tables: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
    task, data = _defaults(str(tables["task"].get("name"))), tables["local"].get("data")
    peers = len(data) if data and isinstance(data, list) else task.peers
    defaults = {
        "task": {"model": task.models[0]},
        "training": task.plain if tables["privacy"].get("mode") == "off" else task.private,
        "local": {"peers": peers},
        "round": {"min_peers": 1} if tables["local"].get("peers", peers) == 1 else {},
    }
    return {name: {**defaults.get(name, {}), **table} for name, table in tables.items()}


def _defaults(task: str) -> Defaults:
    return OWN if code.is_reference(task) else DEFAULTS.get(task, DEFAULTS["digits"])


def _code_files(sections: Mapping[str, Section | None]) -> list[str]:
    return sorted({code.file_of(name) for section in sections.values() if section for name in section.references})


def _conflicts(sections: Mapping[str, Any]) -> Iterator[str]:
    """Problems between keys, among the sections that are sound on their own."""
    task, training, privacy, rules, local = map(sections.get, ("task", "training", "privacy", "round", "local"))
    if task:
        yield from _task_conflicts(task)
    if task and local:
        yield from _data_conflicts(task, local)
    if local and (aggregation := sections.get("aggregation")):
        yield from aggregation.conflicts(len(local.cast))
    names: dict[str, str] = {}
    for file in _code_files(sections):
        if (other := names.setdefault(Path(file).name, file)) != file:
            yield f"{other} and {file} would be published under one name. Rename one of them."
    private = training and privacy and privacy.mode != "off" and not training.epochs
    if training and private and training.rounds * training.steps > MAX_PRIVATE_STEPS:
        yield f"[training] rounds times steps is at most {MAX_PRIVATE_STEPS:,} with privacy on. Lower one of them."
    if local and not 1 <= len(local.cast) <= MAX_PEERS:
        yield f"[local] peers and behaviours add up to {len(local.cast)} peers. Use from 1 to {MAX_PEERS}."
    elif local and rules and rules.min_peers > len(local.cast):
        yield f"[round] min_peers = {rules.min_peers} is more than the {len(local.cast)} peers in [local]. Lower it."


def _task_conflicts(task: Task) -> Iterator[str]:
    if task.model not in (models := _defaults(task.name).models):
        hint = suggest("", models) if models[0] else "Your task gives the model: remove the key."
        yield f"[task] model = {show(task.model)} does not fit {task.name}. {hint}"
    if task.name != "table":
        for key in TABLE_KEYS:
            if key in task.model_fields_set and (key != "problem" or task.is_public):
                yield f'[task] {key} is only for name = "table". Remove it, or set that name.'
        return
    if task.label is None:
        yield '[task] a table needs the column to predict, as in label = "diagnosis".'
    if task.validation is None:
        yield '[task] a table needs the owner\'s file to score with, as in validation = "validation.csv".'


def _data_conflicts(task: Task, local: Local) -> Iterator[str]:
    if local.data and local.peers != len(local.data):
        yield f"[local] peers = {local.peers}, and data names {len(local.data)} files. Remove peers."
    if local.screen and task.is_public and not local.data:
        yield "[local] screen is for peers with data of their own. Name their files in data, or remove it."


def _explain(name: str, error: ErrorDetails) -> str:
    section: type[Section] = SECTIONS[name]
    key, value = str(error["loc"][0]), error["input"]
    if error["type"] == "extra_forbidden":
        return f"[{name}] has no key {show(key)}. {_elsewhere(key) or suggest(key, section.model_fields)}"
    cause = error.get("ctx", {}).get("error")
    if error["loc"][-1] == "[key]":
        return f"[{name}] {key} has no {show(value)}. {cause}"
    setting = f"[{name}] {'.'.join(part for part in error['loc'] if isinstance(part, str))} = {show(value)}"
    if isinstance(cause, Unknown):
        return f"{setting} is not known. {cause}"
    if error["type"] == "dict_type":
        return f"{setting}: it should be a table, as in {{ noise = 1 }}."
    if error["type"] == "literal_error":
        return f"{setting} is not known. {suggest(value, _choices(section.model_fields[key].annotation))}"
    return f"{setting}: {error['msg'].removeprefix('Value error, ').replace('Input', 'it', 1)}."


def _choices(annotation: Any) -> list[Any]:
    """The values of a `Literal`, which may be optional."""
    return [value for part in get_args(annotation) if part is not type(None) for value in get_args(part) or [part]]


def _elsewhere(key: str) -> str | None:
    homes = [name for name, section in SECTIONS.items() if key in section.model_fields]
    return f"That key belongs under [{homes[0]}]: {homes[0]}.{key}." if homes else None
