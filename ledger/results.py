"""A round's result as the contract takes it, and the EIP-712 signatures on it."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Annotated, Any, Self

from eth_account import Account
from eth_account.messages import SignableMessage, encode_typed_data
from eth_keys.exceptions import BadSignature
from eth_utils.exceptions import ValidationError
from pydantic import AfterValidator, Field

from ..common import cid
from ..common.cid import Cid
from ..common.files import Data
from .abi import checksummed

HALVING = 10**9

Address = Annotated[str, Field(pattern="^0x[0-9a-fA-F]{40}$"), AfterValidator(checksummed)]

_TYPES = {
    struct: [dict(zip(("type", "name"), field.split(), strict=True)) for field in fields.split(",")]
    for struct, fields in {
        "Result": "uint32 round,bytes model,bytes report,Score[] scores,Penalty[] penalties",
        "Score": "address peer,int64 amount",
        "Penalty": "address peer,bool slash",
    }.items()
}


class Result(Data):
    round: int = Field(ge=1, lt=2**32)
    model: Cid
    report: Cid
    scores: tuple[tuple[Address, Annotated[int, Field(ge=-(2**63), lt=2**63)]], ...]
    """In billionths of a halving."""
    penalties: tuple[tuple[Address, bool], ...]
    """Each suspends a peer, and says whether its stake is slashed."""

    def __hash__(self) -> int:
        return hash(self.report)

    def to_abi(self) -> tuple[Any, ...]:
        return self.round, cid.to_bytes(self.model), cid.to_bytes(self.report), self.scores, self.penalties

    @classmethod
    def from_abi(cls, number: int, model: bytes, report: bytes, scores: Any, penalties: Any) -> Self:
        model_cid, report_cid = cid.from_bytes(model), cid.from_bytes(report)
        return cls(round=number, model=model_cid, report=report_cid, scores=scores, penalties=penalties)


@dataclass(frozen=True)
class Domain:
    """One contract on one chain. A signature holds nowhere else."""

    chain: int
    contract: str

    def sign(self, result: Result, key: str) -> bytes:
        return bytes(Account.sign_message(_message(self, result), key).signature)

    def signer(self, result: Result, signature: bytes) -> str | None:
        """Who signed, or None if the contract would not take the signature."""
        if len(signature) != 65 or signature[64] not in (27, 28):
            return None
        try:
            return Account.recover_message(_message(self, result), signature=signature)
        except (BadSignature, ValidationError, ValueError):
            return None


@lru_cache(maxsize=8)
def _message(domain: Domain, result: Result) -> SignableMessage:
    number, model, report, scores, penalties = result.to_abi()
    message = {
        "round": number,
        "model": model,
        "report": report,
        "scores": [{"peer": peer, "amount": amount} for peer, amount in scores],
        "penalties": [{"peer": peer, "slash": slash} for peer, slash in penalties],
    }
    where = {"name": "fedledger", "version": "1", "chainId": domain.chain, "verifyingContract": domain.contract}
    return encode_typed_data(where, _TYPES, message)
