"""Each peer's evidence over time, and when it is bad enough to suspend."""

from collections.abc import Mapping
from statistics import median

from .state import Memory, Standing

SUSPEND_BELOW = -10.0


def standings_after(memory: Memory, evidence: Mapping[str, float]) -> dict[str, Standing]:
    usual = max(0.0, median(evidence.values()))
    return memory.standings | {
        peer: Standing(shown=memory.standing(peer).shown + shown, usual=memory.standing(peer).usual + usual)
        for peer, shown in evidence.items()
    }


def is_harmful(standing: Standing) -> bool:
    """Whether the evidence against a peer is beyond doubt, and large beside what others showed for theirs."""
    return standing.shown < SUSPEND_BELOW - standing.usual / 4
