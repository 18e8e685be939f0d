"""Reads a plan from TOML and `--set`, and names every problem in it with its key and its fix."""

import json
import tomllib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Any, get_args

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from .common.errors import BadInput
from .plan import DEFAULTS, MAX_PEERS, BehaviourName, LocalPlan, Section

MAX_BYTES = 100_000
MAX_PRIVATE_STEPS = 200_000
DEMO = {"local": {"behaviours": {"noise": 1, "flip-labels": 1}}}

_SECTIONS: dict[str, Any] = {name: field.annotation for name, field in LocalPlan.model_fields.items()}


def load_plan(path: str | Path | None = None, overrides: Sequence[str] = ()) -> LocalPlan:
    """The plan in a file, or the demonstration without one, changed by `section.key=value` overrides."""
    given = _read(Path(path)) if path is not None else json.loads(json.dumps(DEMO))
    problems = [problem for override in overrides for problem in _override(given, override)]
    problems += _stray(given)
    tables = {name: table if isinstance(table := given.get(name), dict) else {} for name in _SECTIONS}
    sections: dict[str, Any] = {}
    for name, table in _with_defaults(tables).items():
        try:
            sections[name] = _SECTIONS[name].model_validate(table)
        except ValidationError as failure:
            problems += (_explain(name, error) for error in failure.errors())
    problems += _conflicts(sections)
    if problems:
        raise BadInput("\n".join(f"{path}: {problem}" if path else problem for problem in problems))
    return LocalPlan(**sections)


def _read(path: Path) -> dict[str, Any]:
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
        yield f"--set {_show(override)} should have the form KEY=VALUE, as in --set privacy.epsilon=2."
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
        if name not in _SECTIONS:
            yield f"there is no section {_show(name)}. {_elsewhere(name) or _suggest(name, _SECTIONS)}"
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
        yield f"[task] model = {_show(task.model)} does not fit {task.name}. {_suggest('', models)}"
    if training and privacy and privacy.mode != "off" and training.rounds * training.steps > MAX_PRIVATE_STEPS:
        yield f"[training] rounds times steps is at most {MAX_PRIVATE_STEPS:,} with privacy on. Lower one of them."
    if local and not 1 <= len(local.cast) <= MAX_PEERS:
        yield f"[local] peers and behaviours add up to {len(local.cast)} peers. Use from 1 to {MAX_PEERS}."
    elif local and rules and rules.min_peers > len(local.cast):
        yield f"[round] min_peers = {rules.min_peers} is more than the {len(local.cast)} peers in [local]. Lower it."


def _explain(name: str, error: ErrorDetails) -> str:
    section: type[Section] = _SECTIONS[name]
    key, value = str(error["loc"][0]), error["input"]
    if error["type"] == "extra_forbidden":
        return f"[{name}] has no key {_show(key)}. {_elsewhere(key) or _suggest(key, section.model_fields)}"
    if error["loc"][-1] == "[key]":
        return f"[{name}] {key} has no {_show(value)}. {_suggest(value, get_args(BehaviourName))}"
    setting = f"[{name}] {'.'.join(map(str, error['loc']))} = {_show(value)}"
    if error["type"] == "literal_error":
        return f"{setting} is not known. {_suggest(value, get_args(section.model_fields[key].annotation))}"
    return f"{setting}: {error['msg'].removeprefix('Value error, ').replace('Input', 'it', 1)}."


def _elsewhere(key: str) -> str | None:
    homes = [name for name, section in _SECTIONS.items() if key in section.model_fields]
    return f"That key belongs under [{homes[0]}]: {homes[0]}.{key}." if homes else None


def _suggest(wrong: object, choices: Iterable[object]) -> str:
    names = [str(choice) for choice in choices]
    close = get_close_matches(str(wrong).strip().lower()[:100], names, n=1)
    return f'Did you mean "{close[0]}"?' if close else f"Use one of: {', '.join(names)}."


def _show(value: object) -> str:
    text = json.dumps(value, default=str, ensure_ascii=False)
    return text if len(text) <= 60 else f"{text[:60]}..."
