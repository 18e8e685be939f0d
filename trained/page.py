"""A model card as Markdown. Users' text stands only in code spans and blocks, where nothing is rendered."""

import json
import re
import shlex
from collections.abc import Iterable, Iterator, Sequence

from torch import nn

from ..common.text import printable
from ..learning.tasks.table import Rescale, Table
from ..node.card import Card, Contributor
from ..plan import SECTIONS, Plan
from .model import Model

_ENCODE = '''
def encode(rows):
    """From dicts with a number or None for a number, and the schema's spelling or "" for a category."""
    def cells(column, value):
        if "shares" in column:
            known = value in column["shares"]
            return [2**0.5 * known * ((value == name) - share) for name, share in column["shares"].items()]
        missing = value is None or value != value
        z = 0 if missing else (value - column["centre"]) / column["scale"]
        return [max(-{furthest}, min({furthest}, z))] + [missing] * column["gaps"]

    columns = schema["columns"]
    x = [[cell for column in columns for cell in cells(column, row[column["name"]])] for row in rows]
    return torch.tensor(x, dtype=torch.float32) * {norm} / len(columns) ** 0.5
'''


def page(model: Model, name: str) -> str:
    """For the model's file of this name."""
    card = model.card
    facts = [
        ("Task", _span(card.plan.task.name)),
        ("Round", f"{card.round} of {card.plan.training.rounds}"),
        ("CID of the trained weights", _span(card.cid)),
        *([("CID of the frozen base", _span(card.frozen))] if card.frozen else []),
        ("Contract", _span(card.contract)),
    ]
    parts = [
        "# Model card",
        _table(["File", _span(name)], facts),
        *_metrics(card),
        *_privacy(card),
        *_contributors(card),
        *_use(model, name),
        "## Plan",
        _block("toml", _toml(card.plan)),
    ]
    return "\n\n".join(parts) + "\n"


def privacy_in_words(card: Card) -> str:
    if card.epsilon is None:
        who = "It was trained" if card.plan.privacy.mode == "off" else "At least one contributor trained"
        return f"No privacy. {who} without differential privacy, so the weights may reveal the peers' records."
    unit = "person" if card.plan.task.person else "record"
    return f"Epsilon {card.epsilon:.2f} at delta {card.plan.privacy.delta:g} for each {unit}, as of round {card.round}."


def _metrics(card: Card) -> Iterator[str]:
    yield "## Metrics"
    if not card.validation_metrics:
        yield "None: this is the first model, from before any round."
        return
    sets = {"Validation set": card.validation_metrics} | ({"Test set": card.test_metrics} if card.test_metrics else {})
    names = dict.fromkeys(name for metrics in sets.values() for name in metrics)
    rows = ([_span(name), *(_figure(metrics.get(name), ".4g") for metrics in sets.values())] for name in names)
    yield _table(["Metric", *sets], rows)
    yield "The aggregators scored updates with the validation set, so its figures may flatter the model. " + (
        "They never saw the test set." if card.test_metrics else "There are none from a separate test set."
    )


def _privacy(card: Card) -> Iterator[str]:
    yield "## Privacy"
    yield privacy_in_words(card)
    if card.epsilon is not None:
        yield (
            "That is the most that a contributor had stated on the chain. It covers this federation's rounds. "
            "It does not cover the validation set, or whatever the first model was trained on."
        )


def _contributors(card: Card) -> Iterator[str]:
    def row(peer: Contributor) -> list[str]:
        total = "no bound" if peer.unbounded or peer.epsilon is None else _figure(peer.epsilon_total, ".2f", "unknown")
        figures = f"{peer.records:,}", str(peer.updates), f"{peer.score:.4f}", f"{peer.earned:.4f}"
        return [_span(peer.name), _span(peer.address), *figures, _figure(peer.epsilon, ".2f", "no privacy"), total]

    size = "People" if card.plan.task.person else "Records"
    heading = ["Peer", "Address", size, "Updates sent", "Score", "Earned", "Epsilon", "Data set's total"]
    yield "## Contributors"
    yield _table(heading, map(row, card.contributors)) if card.contributors else "None."
    if card.contributors:
        yield (
            f"Figures are as of round {card.round}, but for the total. That is the epsilon of all federations on the "
            "data set until the export, and only the machine that holds the data set knows it."
        )


def _use(model: Model, name: str) -> Iterator[str]:
    choice, task = model.card.plan.task, model.task
    own = not choice.is_public and not isinstance(task, Table)
    command = ["fedledger", "predict", "INPUT", "--model", name, *["--code", choice.name.rpartition(":")[0]] * own]
    yield "## Use"
    yield _block("sh", printable(shlex.join(command)))
    if isinstance(task, Table):
        yield (
            "In plain PyTorch, `predict` below gives each row's "
            + ("probabilities, in the order of `classes`." if task.schema.classes else "value, in the label's units.")
            + " The schema comes from the file."
        )
        yield _block("python", "\n".join(["import json", "", *_for_table(task, model.network.module, name)]))
        yield "## Schema"
        yield _block("text", "\n".join(map(printable, task.schema.reveals()[1:])))
        return
    yield "In plain PyTorch, build the task's model and load the file. It takes inputs as the task prepares them."
    lines = [
        "from safetensors.torch import load_file",
        "",
        "model = ...  # The torch.nn.Module below.",
        f"model.load_state_dict(load_file({name!a}))",
        "model.eval()",
    ]
    yield _block("python", "\n".join(lines))
    yield _block("text", "\n".join(map(printable, str(model.network.module).splitlines())))


def _for_table(task: Table, module: nn.Module, name: str) -> Iterator[str]:
    from ..learning.tables.encoding import FURTHEST
    from ..learning.tables.schema import NORM

    *layers, last = module.children()
    assert isinstance(last, Rescale)
    yield from ("import torch", "from safetensors import safe_open", "from safetensors.torch import load_file", "")
    yield f"file = {name!a}"
    yield 'schema = json.loads(json.loads(safe_open(file, "pt").metadata()["plan"])["table"])'
    if task.schema.classes:
        yield 'classes = list(schema["label"]["shares"])'
    yield f"model = torch.nn.Sequential({', '.join(f'torch.nn.{layer}' for layer in layers)})"
    yield "model.load_state_dict(load_file(file))"
    yield _ENCODE.format(furthest=FURTHEST, norm=NORM)
    yield "def predict(rows):"
    yield f"    outputs = {last.centre!r} + {last.scale!r} * model(encode(rows)).detach()"
    yield f"    return outputs{'.softmax(1)' if task.schema.classes else '[:, 0]'}"


def _toml(plan: Plan) -> str:
    sections = plan.model_dump(mode="json", include={*SECTIONS, "code"}, exclude_none=True)
    lines = []
    for section, keys in sections.items():
        lines += [f"[{section}]"] * bool(keys)
        for key, value in keys.items():
            if value != []:
                lines.append(f"{json.dumps(key) if section == 'code' else key} = {json.dumps(value)}")
    return "\n".join(lines)


def _figure(value: float | None, form: str, otherwise: str = "-") -> str:
    return otherwise if value is None else format(value, form)


def _table(heading: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (heading, ["---"] * len(heading), *rows))


def _fence(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])


def _span(text: str) -> str:
    """For a table's cell. Renderers differ on an escaped bar, so it is spelled out, as control characters are."""
    fence = _fence(text := printable(text).replace("|", r"\x7c") or " ", 1)
    return f"{fence} {text} {fence}" if len(fence) > 1 else f"`{text}`"


def _block(language: str, text: str) -> str:
    return f"{(fence := _fence(text, 3))}{language}\n{text}\n{fence}"
