"""`fedledger check`: what a plan would publish, and how a peer's file would be read. Nothing leaves the machine."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from ..common.errors import BadInput
from .options import CodeOption, JsonOption, SetOption, refuse_data
from .output import print_json, printable

if TYPE_CHECKING:
    from ..learning.screening import Findings
    from ..learning.tasks import Task
    from ..plan import Plan


@dataclass(frozen=True)
class Checked:
    file: str
    records: int
    people: int | None
    notes: list[str]
    screening: "Findings | None"


def check(
    source: Annotated[Path, Argument(metavar="PLAN", help="The owner's plan, or a peer's invite.")],
    files: Annotated[
        list[Path] | None, Argument(metavar="[FILE]...", help="A peer's records. By default, the plan's own files.")
    ] = None,
    screen: Annotated[
        str | None, Option(metavar="FILE|schema", help="Show which records screening by public data would mute.")
    ] = None,
    overrides: SetOption = None,
    code: CodeOption = None,
    json: JsonOption = False,
) -> None:
    """Check data against a plan before anything is published or staked."""
    refuse_data(source)
    if screen and not files:
        raise BadInput("--screen needs the FILE to screen, after the plan.")
    plan, task, own = (
        _invited(source, files, overrides, code) if _is_invite(source) else _planned(source, files, overrides)
    )

    from ..node.founder import revealed

    reveals, checked = revealed(plan), [_check(task, path, screen) for path in files or own]
    if json:
        return print_json({"reveals": reveals, "files": checked})
    lines = [] if files else [*reveals, "The plan can be published."]
    if not (checked or plan.task.is_public):
        lines += [f"Its labels mean {plan.task.problem}. No peer's records were read: `run` and `join` do that first."]
    for each in checked:
        people = f" of {each.people:,} people" if each.people else ""
        lines += [f"{each.file} fits the plan: {each.records:,} records{people}."]
        lines += [f"  {line}" for line in [*each.notes, *(each.screening.lines() if each.screening else [])]]
    return print(*map(printable, lines), sep="\n")


def _is_invite(source: Path) -> bool:
    try:
        with source.open("rb") as file:
            return file.read(100).lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"{")
    except OSError as error:
        raise BadInput(f"cannot read {source}: {error.strerror}.") from None


def _planned(source: Path, files: list[Path] | None, overrides: list[str] | None) -> tuple["Plan", "Task", list[Path]]:
    from ..planfile import load_plan

    plan = load_plan(source, overrides or ())

    from ..learning.tasks import load_task
    from ..network.preflight import preflight
    from ..node.founder import prepare, resolve

    # Without [local] data it may be an owner's plan, whose peers' records are elsewhere.
    plan = preflight(plan, lambda _: None) if plan.local.data and not files else resolve(plan)
    prepare(plan, task := load_task(plan))
    own = [plan.path(name) for name in (plan.task.validation, plan.task.test, *plan.local.data) if name]
    return plan, task, own


def _invited(
    source: Path, files: list[Path] | None, overrides: list[str] | None, code: list[Path] | None
) -> tuple["Plan", "Task", list[Path]]:
    if overrides or not files:
        raise BadInput("an invite is checked with this peer's FILE, and without --set: fedledger check INVITE FILE.")

    from ..common.code import adopt_files
    from ..hosts.creating import read_invite
    from ..learning.tasks import load_task

    plan = read_invite(source, 0).plan
    adopt_files(plan.code, code or ())
    return plan, load_task(plan), []


def _check(task: "Task", path: Path, screen: str | None) -> Checked:
    from ..learning.screening import screen_by

    records = task.read(path)
    people = None if records.people is None else len(records.people.unique())
    findings = screen_by(screen, records, task)[1] if screen else None
    return Checked(str(path), len(records), people, task.notes(path), findings)
