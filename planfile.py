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
from .plan.section import Section, Unknown, show, suggest

MAX_BYTES = 100_000
MAX_PRIVATE_STEPS = 200_000
DEMO = {"local": {"behaviours": {"noise": 1, "flip-labels": 1}}}


def load_plan(path: str | Path | None = None, overrides: Sequence[str] = ()) -> LocalPlan:
    """The plan in a file, or the demonstration without one, changed by `section.key=value` overrides."""
    return make_plan(DEMO if path is None else read_tables(Path(path)), path, overrides)


def make_plan(given: Mapping[str, Any], path: str | Path | None = None, overrides: Sequence[str] = ()) -> LocalPlan:
    """The plan that these tables describe. `path` is the file that they came from, which other paths start from."""
    given, folder = deepcopy(dict(given)), (Path(path).parent if path else Path()).absolute()
    problems = [problem for override in overrides for problem in _override(given, override)]
    problems += _stray(given)
    tables = {name: table if isinstance(table := given.get(name), dict) else {} for name in SECTIONS}
    sections: dict[str, Any] = {}
    for name, table in _with_defaults(tables).items():
        try:
            sections[name] = SECTIONS[name].model_validate(table)
        except ValidationError as failure:
            problems += (_explain(name, error) for error in failure.errors())
    problems += _conflicts(sections)
    if problems:
        raise BadInput("\n".join(f"{path}: {problem}" if path else problem for problem in problems))
    aggregation = sections["aggregation"]
    names = [sections["task"].name, aggregation.rule, aggregation.scorer, sections["pay"].payout]
    files = {code.file_of(name) for name in [*names, *sections["local"].cast] if code.is_reference(name)}
    return LocalPlan(**sections, folder=folder, code={file: code.allow(folder / file) for file in sorted(files)})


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


def _override(given: dict[str, Any], override: str) -> Iterator[str]:
    key, equals, text = (part.strip() for part in override.partition("="))
    if not (key and equals):
        yield f"--set {show(override)} should have the form KEY=VALUE, as in --set privacy.epsilon=2."
        return
    *path, last = key.split(".")
    for name in path:
        if not isinstance(given.get(name), dict):
            given[name] = {}
        given = given[name]
    try:
        given[last] = tomllib.loads(f"value = {text}")["value"]
    except (ValueError, RecursionError):
        given[last] = text  # The shell has usually taken the quotes off.


def _stray(given: Mapping[str, Any]) -> Iterator[str]:
    for name, table in given.items():
        if name not in SECTIONS:
            yield f"there is no section {show(name)}. {_elsewhere(name) or suggest(name, SECTIONS)}"
        elif not isinstance(table, dict):
            yield f"{name} is a section: write [{name}] on a line of its own, with its keys below."


def _with_defaults(tables: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
    task = DEFAULTS.get(str(tables["task"].get("name")), DEFAULTS["digits"])
    defaults = {
        "task": {"model": task.models[0]},
        "training": task.plain if tables["privacy"].get("mode") == "off" else task.private,
        "local": {"peers": task.peers},
        "round": {"min_peers": 1} if tables["local"].get("peers") == 1 else {},
    }
    return {name: {**defaults.get(name, {}), **table} for name, table in tables.items()}


def _conflicts(sections: Mapping[str, Any]) -> Iterator[str]:
    """Problems between keys, among the sections that are sound on their own."""
    task, training, privacy, rules, local = map(sections.get, ("task", "training", "privacy", "round", "local"))
    if task and task.model not in (models := DEFAULTS[task.name].models):
        yield f"[task] model = {show(task.model)} does not fit {task.name}. {suggest('', models)}"
    if training and privacy and privacy.mode != "off" and training.rounds * training.steps > MAX_PRIVATE_STEPS:
        yield f"[training] rounds times steps is at most {MAX_PRIVATE_STEPS:,} with privacy on. Lower one of them."
    if local and not 1 <= len(local.cast) <= MAX_PEERS:
        yield f"[local] peers and behaviours add up to {len(local.cast)} peers. Use from 1 to {MAX_PEERS}."
    elif local and rules and rules.min_peers > len(local.cast):
        yield f"[round] min_peers = {rules.min_peers} is more than the {len(local.cast)} peers in [local]. Lower it."


def _explain(name: str, error: ErrorDetails) -> str:
    section: type[Section] = SECTIONS[name]
    key, value = str(error["loc"][0]), error["input"]
    if error["type"] == "extra_forbidden":
        return f"[{name}] has no key {show(key)}. {_elsewhere(key) or suggest(key, section.model_fields)}"
    cause = error.get("ctx", {}).get("error")
    if error["loc"][-1] == "[key]":
        return f"[{name}] {key} has no {show(value)}. {cause}"
    setting = f"[{name}] {'.'.join(map(str, error['loc']))} = {show(value)}"
    if isinstance(cause, Unknown):
        return f"{setting} is not known. {cause}"
    if error["type"] == "literal_error":
        return f"{setting} is not known. {suggest(value, get_args(section.model_fields[key].annotation))}"
    return f"{setting}: {error['msg'].removeprefix('Value error, ').replace('Input', 'it', 1)}."


def _elsewhere(key: str) -> str | None:
    homes = [name for name, section in SECTIONS.items() if key in section.model_fields]
    return f"That key belongs under [{homes[0]}]: {homes[0]}.{key}." if homes else None
