"""The section [local]: who takes part in a run or an experiment on one machine."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo, field_validator, model_validator

from .section import MAX_PEERS, Section, Unknown, named, show, suggest

BEHAVIOURS = (
    *("honest", "late", "small", "noisy-labels", "dropout", "flaky", "silent"),
    *("noise", "replay-last", "replay-first", "reverse", "shrink", "pair", "probe"),
    *("flip-labels", "flip-sign", "sleeper", "sleeper-sign", "backdoor", "alie", "inner-product"),
    *("scaled", "replay-own", "copy", "split", "stolen-validation", "less-data", "more-noise", "inflate", "false-bid"),
)


def alpha_of(split: str) -> float | None:
    """The Dirichlet concentration of a peer's labels, or None for an even split."""
    kind, _, number = split.partition(":")
    try:
        alpha = float(number) if kind == "dirichlet" else 0.0
    except ValueError:
        alpha = 0.0
    if split != "iid" and not 0.001 <= alpha <= 1e6:
        raise ValueError('it should be "iid", or "dirichlet:0.5" with any number from 0.001 up')
    return alpha or None


def _known_split(split: str) -> str:
    alpha_of(split)
    return split


def _rising(ends: list[float]) -> list[float]:
    if not 1 <= len(ends) <= 2 or ends[0] > ends[-1]:
        raise ValueError("it should be a number, or the two ends of a range, as in [0.01, 0.2]")
    return ends


Listed = BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value])
Size = Annotated[int, Field(ge=1, lt=2**32, strict=True)]
Share = Annotated[float, Field(ge=0, le=1, strict=True)]
Split = Annotated[str, AfterValidator(_known_split)]
Range = Annotated[list[Annotated[float, Field(ge=0, le=1e6, strict=True)]], Listed, AfterValidator(_rising)]
PolicyName = Annotated[str, named("always", "learner")]


class Group(Section):
    """The further peers of one behaviour. A bare number is their count."""

    count: int = Field(default=1, ge=0, le=MAX_PEERS)
    strength: float | None = Field(default=None, ge=0, le=1000)
    records: Size | None = None
    split: Split = "iid"
    label_noise: Share | None = None
    sole_classes: list[Annotated[int, Field(ge=0, strict=True)]] = Field(default_factory=list)
    """Classes that no other peer is dealt."""
    policy: PolicyName = "always"
    round_cost: Range | None = None
    record_cost: Range | None = None

    @model_validator(mode="before")
    @classmethod
    def _table(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return {"count": given}
        for key in given.keys() - cls.model_fields.keys():
            raise Unknown(f"It has no key {show(key)}. {suggest(key, cls.model_fields)}")
        return given


class Local(Section):
    """How `run` populates the federation. It is not part of the published plan."""

    peers: int = Field(ge=0, le=MAX_PEERS)
    data: list[str] = Field(default_factory=list, max_length=MAX_PEERS)
    """A file for each honest peer."""
    screen: str | None = None
    behaviours: dict[Annotated[str, named(*BEHAVIOURS)], Group] = Field(default_factory=dict)
    records: Annotated[list[Size], Listed] = Field(default_factory=list)
    """This and the next two have one item for all honest peers, or one for each."""
    split: Annotated[list[Split], Listed] = Field(default=["iid"], min_length=1)
    label_noise: Annotated[list[Share], Listed] = Field(default=[0.0], min_length=1)
    size_skew: float = Field(default=0, ge=0, le=5)
    policy: PolicyName = "always"
    round_cost: Range = Field(default=[0.0])
    record_cost: Range = Field(default=[0.0])
    costs: Literal["even", "drawn"] = "even"
    gas_price_gwei: float = Field(default=1, ge=0, le=1e9)
    seed: int = Field(default=0, ge=0, lt=2**63)
    replicas: Literal[3, 5] = 3
    ceiling: float | None = Field(default=None, gt=0)

    @field_validator("records", "split", "label_noise")
    @classmethod
    def _one_for_each(cls, items: list[Any], info: ValidationInfo) -> list[Any]:
        if len(items) > 1 and len(items) != (peers := info.data.get("peers", len(items))):
            raise ValueError(f"give one value, or one for each of the {peers} peers in local.peers")
        return items

    @property
    def cast(self) -> list[str]:
        """Each peer's behaviour, in the plan's order."""
        return ["honest"] * self.peers + [name for name, group in self.behaviours.items() for _ in range(group.count)]
