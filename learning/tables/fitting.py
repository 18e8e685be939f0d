"""The schema of the owner's validation file. What it publishes is coarse, and shared by several people."""

import math
import re
from pathlib import Path

import numpy as np

from ...common.errors import BadInput
from ...plan import Task
from ...plan.section import show, suggest
from . import encoding
from .files import read_sheet
from .numbers import read_numbers, share_of_numbers
from .schema import CROWD, MAX_CATEGORIES, MAX_CLASSES, MAX_FEATURES, Category, Number, Schema
from .sheet import Sheet
from .spelling import MISSING, NO, YES, name_key, places, value_key

FEW = 10  # A label with more whole numbers than this is a quantity.
KEEP = "To use it, list it under numbers or categories."
DATES = "it holds dates. To use them, add a column of numbers, such as an age."

_IDENTIFIER = re.compile(
    r"(?i:(^|[\W_])(id|uuid|mrn|ssn|e-?mail|phone|address|(first|last|full|sur)?name)$|^(id[\W_]|unnamed: |__index)"
    r"|^(patient|person|customer|subject|user)[\W_]?(id|no\.?|nr\.?|number)?$)|[a-z]I[Dd]$"
)
_CODE = re.compile(r"(?i:(^|[\W_])(zip|(zip|post|postal)?code)$)|[a-z]Code$")
_DATE_NAME = re.compile(r"(?i:(^|(?<!\bto)(?<!_to)[\W_])(dob|(birth)?date|timestamp)$|^date[\W_])|[a-z](?<!To)Date$")
_DATE = re.compile(r"\d{4}-\d\d-\d\d|\d\d?[./-]\d\d?[./-]\d{2,4}\b|\d{4}/\d\d?/\d\d?")


def fit(path: Path, task: Task) -> Schema:
    own = [task.label or "", *filter(None, [task.person])]
    sheet = read_sheet(path, [*own, *task.numbers, *task.categories])
    roles = _roles(sheet, task)
    people = encoding.people(sheet, task.person) if task.person else np.arange(len(sheet))
    label = _label(sheet, own[0], task, people)
    names = sorted((name for name in sheet.names if name), key=name_key)
    left_out = {name: "the plan ignores it" for name in names if roles.get(name_key(name)) == "ignore"}
    kinds: dict[str, str] = {}
    for name in names:
        if (role := roles.get(name_key(name))) in ("numbers", "categories"):
            kinds[name] = role
        elif role is None and _IDENTIFIER.search(name):
            left_out[name] = f"its name is an identifier's. {KEEP}"
        elif role is None:
            kinds[name] = "numbers" if not _CODE.search(name) and share_of_numbers(sheet, name) > 0.5 else "categories"
    numeric = [name for name, kind in kinds.items() if kind == "numbers"]
    numbers = dict(zip(numeric, read_numbers(sheet, numeric), strict=True))
    y, columns, telling = encoding.labels(sheet, label).numpy(), [], []
    for name in kinds:
        forced = name_key(name) in roles
        found = (
            _number(name, numbers[name], people, forced) if name in numbers else _category(sheet, name, people, forced)
        )
        if isinstance(found, str):
            left_out[name] = found
            continue
        columns.append(found)
        if not forced and _gives_away(sheet, name, numbers.get(name), y):
            telling.append(name)
    if not columns:
        reasons = "".join(f"\n{show(name)} is left out: {reason}" for name, reason in left_out.items())
        raise BadInput(f"{path} has no column to predict {show(label.name)} from.{reasons}")
    if (width := sum(column.width for column in columns)) > MAX_FEATURES:
        raise BadInput(f"{path}: its columns make {width:,} features, and the limit is {MAX_FEATURES:,}. Ignore some.")
    return Schema(label=label, columns=columns, person=task.person, left_out=left_out, telling=telling)


def _roles(sheet: Sheet, task: Task) -> dict[str, str]:
    """The key of the plan that names a column, by the column's key."""
    given = {"label": [task.label], "person": [task.person]}
    roles: dict[str, str] = {}
    for role, names in (
        given | {"ignore": task.ignore, "numbers": task.numbers, "categories": task.categories}
    ).items():
        for name in filter(None, names):
            if (first := roles.setdefault(name_key(name), role)) != role and (first, role) != ("person", "ignore"):
                raise BadInput(f"[task] names the column {show(name)} under both {first} and {role}. Choose one.")
    present = set(map(name_key, sheet.names))
    sheet.find(name for name in task.ignore if name_key(name) not in present)  # A misspelt one would be published.
    return roles


def _label(sheet: Sheet, name: str, task: Task, people: np.ndarray) -> Number | Category:
    encoding.refuse_gaps(sheet, name, "label")
    keys, spellings, codes = sheet.values(name)
    if len(keys) < 2:
        raise BadInput(f"{sheet.path}: every row has the label {show(spellings[0])}, so nothing can be scored with it.")
    quantity = len(keys) > FEW or (len(keys) > 2 and any("." in key for key in keys))
    if task.problem == "regression" or (task.problem == "auto" and quantity and share_of_numbers(sheet, name) > 0.5):
        if task.positive is not None:
            raise BadInput(f"[task] positive needs two classes, and {show(name)} is a quantity. Remove that key.")
        y = encoding.targets(sheet, name)
        if isinstance(found := _number(name, y, people, forced=True), str):
            raise BadInput(f"{sheet.path}: the label {show(name)} cannot be scored with: {found}.")
        return found
    if len(keys) > MAX_CLASSES:
        raise BadInput(
            f"{sheet.path}: the label {show(name)} has {len(keys):,} classes, and the limit is {MAX_CLASSES}."
        )
    counts, order = (
        np.bincount(codes),
        sorted(range(len(keys)), key=lambda code: (len(keys[code]) * keys[code].isdigit(), keys[code])),
    )
    if task.positive is not None:
        if len(keys) > 2:
            raise BadInput(f"[task] positive needs two classes, and {show(name)} has {len(keys)}. Remove that key.")
        if (positive := places(keys).get(value_key(task.positive))) is None:
            hint = suggest(task.positive, spellings)
            raise BadInput(f"[task] positive = {show(task.positive)} is not a label in {sheet.path}. {hint}")
        order = [1 - positive, positive]
    elif len(keys) == 2:
        order.sort(key=lambda code: (keys[code] not in NO, keys[code] in YES, -counts[code]))
    shares = {_spelt(keys[code], spellings[code]): float(f"{counts[code] / len(codes):.2g}") for code in order}
    return Category(name=name, shares=shares)


def _spelt(key: str, spelling: str) -> str:
    return key if key[-1:].isdigit() and not any(map(str.isalpha, key)) else " ".join(spelling.split())


def _number(name: str, values: np.ndarray, people: np.ndarray, forced: bool) -> Number | str:
    """The column, or why it is left out."""
    there = ~np.isnan(values)
    gaps, values, people = len(np.unique(people[~there])) >= CROWD, values[there].clip(-1e100, 1e100), people[there]
    if len(np.unique(people)) < CROWD:
        return f"fewer than {CROWD} people have a value"
    if not forced and _DATE_NAME.search(name) and np.median(values) > 10_000:  # A spreadsheet's count of days.
        return DATES
    if not forced and len(values) >= 20 and np.array_equal(np.sort(values), values.min() + np.arange(len(values))):
        return f"it numbers the rows. {KEEP}"
    # Values are pulled in to those of the third most extreme person at least, so that no outlier shows.
    order = values.argsort()
    ends = [values[rows[np.sort(np.unique(people[rows], return_index=True)[1])]] for rows in (order, order[::-1])]
    for trim in (max(2, len(ends[0]) // 200), 2):
        if (low := ends[0][trim]) < (high := ends[1][trim]) and (spread := (inner := values.clip(low, high)).std()):
            digits = 1 - math.floor(math.log10(spread))
            return Number(
                name=name,
                centre=round(float(inner.mean()), digits) + 0.0,
                scale=round(float(spread), digits),
                gaps=gaps,
            )
    return "it hardly varies"


def _category(sheet: Sheet, name: str, people: np.ndarray, forced: bool) -> Category | str:
    """The column, or why it is left out."""
    keys, spellings, codes = sheet.values(name)
    counts = np.bincount(codes)
    crowds = np.bincount(np.unique(people * len(keys) + codes) % len(keys))
    given = np.array([key not in MISSING for key in keys])
    if not forced and 2 * counts[[bool(_DATE.match(key)) for key in keys]].sum() > counts[given].sum():
        return DATES
    common = sorted(np.flatnonzero(crowds >= CROWD), key=lambda code: (-counts[code], keys[code]))[:MAX_CATEGORIES]
    if not forced and 2 * (counts * given)[common].sum() < counts[given].sum():
        return f"most of its values are rare, as in free text or identifiers. {KEEP}"
    if len(keys) < 2 or not common:
        return "it hardly varies" if len(keys) < 2 else f"no value is shared by {CROWD} people"
    common.sort(key=lambda code: (not given[code], keys[code]))
    shares = {_spelt(keys[code], spellings[code]): round(counts[code] / len(codes), 2) for code in common}
    return Category(name=name, shares=shares)


def _gives_away(sheet: Sheet, name: str, numbers: np.ndarray | None, y: np.ndarray) -> bool:
    """Whether a column alone predicts the label without a fault. One that only restates it is refused."""
    if y.dtype.kind == "f":
        if numbers is None or (there := ~np.isnan(numbers)).sum() < 20 or not y[there].std():
            return False
        match = abs(np.corrcoef(numbers[there], y[there])[0, 1])
        same, telling = match > 1 - 1e-9, match > 0.999
    else:
        codes = sheet.values(name).codes if numbers is None else np.unique(numbers, return_inverse=True)[1]
        kinds, classes = codes.max() + 1, y.max() + 1
        if np.bincount(y).min() < CROWD or len(np.unique(codes * classes + y)) > kinds:
            return False
        same = kinds == classes
        telling = (
            kinds * CROWD <= len(y) if numbers is None else np.count_nonzero(np.diff(y[codes.argsort()])) < classes
        )
    if same:
        fix = "List it under ignore, or under numbers or categories if it is known before the label."
        raise BadInput(f"{sheet.path}: the column {show(name)} only restates the label. {fix}")
    return bool(telling)
