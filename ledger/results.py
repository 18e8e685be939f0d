"""A round's result as the contract takes it, and the EIP-712 signatures on it."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Annotated, Any, Self

from eth_hash.auto import keccak
from pydantic import AfterValidator, Field

from ..common import cid
from ..common.cid import Cid
from ..common.files import Data
from .abi import checksummed
from .signing import Signer, signer_of

HALVING = 10**9

Address = Annotated[str, Field(pattern="^0x[0-9a-fA-F]{40}$"), AfterValidator(checksummed)]

_SCORE, _PENALTY = "Score(address peer,int64 amount)", "Penalty(address peer,bool slash)"
_RESULT = f"Result(uint32 round,bytes model,bytes report,Score[] scores,Penalty[] penalties){_PENALTY}{_SCORE}"
_DOMAIN = "EIP712Domain(string name,string version,uint256 chainId,address verifyingContract)"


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
        return Signer(key).sign(_digest(self, result))

    def signer(self, result: Result, signature: bytes) -> str | None:
        """Who signed, or None if the contract would not take the signature."""
        return signer_of(_digest(self, result), signature)


@lru_cache(maxsize=8)
def _digest(domain: Domain, result: Result) -> bytes:
    number, model, report, scores, penalties = result.to_abi()
    where = _struct(_DOMAIN, keccak(b"fedledger"), keccak(b"1"), domain.chain, int(domain.contract, 16))
    body = _struct(_RESULT, number, keccak(model), keccak(report), _list(_SCORE, scores), _list(_PENALTY, penalties))
    return keccak(b"\x19\x01" + where + body)


def _list(kind: str, pairs: Iterable[tuple[str, int]]) -> bytes:
    return keccak(b"".join(_struct(kind, int(peer, 16), value) for peer, value in pairs))


def _struct(kind: str, *fields: int | bytes) -> bytes:
    """EIP-712's `hashStruct`, of fields that are numbers or hashes."""
    words = (field if isinstance(field, bytes) else field.to_bytes(32, signed=field < 0) for field in fields)
    return keccak(_type_hash(kind) + b"".join(words))


@cache
def _type_hash(kind: str) -> bytes:
    return keccak(kind.encode())
