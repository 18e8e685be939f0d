"""What to do with a trained model."""

import logging
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ..common.errors import BadInput
from .ledger import ContractOption, IpfsOption, RpcOption, print_comparison
from .options import CodeOption, HomeOption, JsonOption
from .output import print_json, printable, say

RoundOption = Annotated[int | None, Option("--round", metavar="N", help="By default the last. 0 is the first model.")]
ForceOption = Annotated[bool, Option("--force", help="Replace files that exist.")]
PeerOption = Annotated[str | None, Option("--peer", metavar="NAME", help="Which peer of a local run.")]


def export(
    file: Annotated[Path, Argument(help="The .safetensors to write. Its card goes beside it, as .md.")],
    round: RoundOption = None,
    home: HomeOption = None,
    rpc: RpcOption = None,
    contract: ContractOption = None,
    ipfs: IpfsOption = None,
    code: CodeOption = None,
    force: ForceOption = False,
    json: JsonOption = False,
) -> None:
    """Write a round's model for plain PyTorch, with a model card."""
    from ..trained import exporting
    from ..trained.page import privacy_in_words

    _show_notes()
    done = exporting.export(
        file, home=home, round=round, rpc=rpc, contract=contract, ipfs=ipfs, code=code or (), force=force
    )
    if json:
        return print_json(
            {"file": str(done.file), "card_file": str(done.card_file)} | done.card.model_dump(mode="json")
        )
    print(printable(f"The model of round {done.card.round} is in {done.file}, and its card in {done.card_file}."))
    return print(privacy_in_words(done.card))


def predict(
    inputs: Annotated[Path, Argument(metavar="INPUT", help="A table, a .npz with x, or what the task reads.")],
    home: HomeOption = None,
    model: Annotated[Path | None, Option(metavar="FILE", help="An exported model, in place of a home's.")] = None,
    round: RoundOption = None,
    personal: Annotated[bool, Option("--personal", help="Use what `personalise` kept.")] = False,
    peer: PeerOption = None,
    code: CodeOption = None,
    keep: Annotated[list[str] | None, Option(metavar="COLUMN", help="Copy a table's column. Repeatable.")] = None,
    threshold: Annotated[
        float | None, Option(metavar="P", help="Of two classes, predict the positive one from this probability.")
    ] = None,
    out: Annotated[Path | None, Option(metavar="FILE", help="Write here, and not to stdout.")] = None,
    force: ForceOption = False,
    json: JsonOption = False,
) -> None:
    """Predict for each record of a file, in its order, as CSV."""
    from ..trained.saving import vacant

    if peer and not personal:
        raise BadInput("--peer says whose personal model to use. Add --personal, or leave it out.")
    if personal and (model or round is not None):
        raise BadInput("a peer has one personal model. Give --personal without --model and --round.")
    inputs, out = inputs.expanduser(), out and vacant(out, force)
    if out and out.suffix.lower() in (".xlsx", ".xls", ".ods", ".parquet", ".tsv", ".csv" if json else ".json"):
        kind = "JSON" if json else "CSV"
        raise BadInput(f"the predictions are {kind}. Name the file {out.with_suffix(f'.{kind.lower()}')}.")
    if out and out.exists() and any(each and each.exists() and out.samefile(each) for each in (inputs, model)):
        raise BadInput(f"the predictions would replace {out}, which they are made from. Choose another --out.")

    from ..common.files import write
    from ..trained import predicting
    from ..trained.personal import load_personal
    from ..trained.sources import load_model

    _show_notes()
    chosen = (
        load_personal(home=home, peer=peer) if personal else load_model(model, home=home, round=round, code=code or ())
    )
    found = predicting.predictions(chosen, inputs, keep or (), threshold)
    parts = (predicting.as_json if json else predicting.as_csv)(found)
    write(out, b"".join(parts)) if out else sys.stdout.buffer.writelines(parts)
    whose = "the model" if chosen.personal is None else f"{chosen.personal}'s personal version of the model"
    say(f"{len(found):,} predictions by {whose} of round {chosen.card.round}" + (f" are in {out}" if out else ""))


def personalise(
    home: HomeOption = None,
    peer: PeerOption = None,
    round: RoundOption = None,
    data: Annotated[Path | None, Option(metavar="FILE", help="These records, and not those it joined with.")] = None,
    json: JsonOption = False,
) -> None:
    """Fine-tune the global model on one peer's records, compare the two, and keep the result in its home."""
    from ..trained import personal

    done = personal.personalise(home=home, peer=peer, round=round, data=data)
    if json:
        return print_json(done)
    print(printable(f"{done.peer} fine-tuned the model of round {done.round} on {done.tuned_on:,} {done.unit}."))
    if not done.passes:
        print("No pass helped, so the personal model is the same as the global one.")
    print(f"On {done.held_out:,} other {done.unit}:\n")
    print_comparison({"global": done.global_metrics, "personal": done.personal_metrics})
    print("\nThese were held out from the fine-tuning alone. If this peer trained on them in the federation, both")
    print("models have seen them, and both may do worse on new ones.")
    print(printable(f"The personal model is in {done.file}, for `fedledger predict --personal`."))
    return print("It has no privacy, and no budget counts it: guard it as you guard the records.")


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(record.getMessage())


def _show_notes() -> None:
    logging.getLogger("fedledger.trained").handlers = [_Notes()]


COMMANDS = [export, predict, personalise]
