"""Each peer's record over time: how far it is trusted, when it is left out, and when it is suspended."""

from collections.abc import Mapping
from statistics import median

from .evidence import Reading
from .state import Memory, Standing

CREDIT = 2.0  # Evidence that every peer is lent, so that a newcomer starts trusted.
DOUBTED, TRUSTED = 0.05, 0.45  # Shares of the median peer's evidence, between which trust rises to its full.
ALLOWED, KEPT = 0.5, 0.8  # Contrary standard deviations that a round excuses, and the share of suspicion that it keeps.
SUSPECT, MOST_SUSPECT = 2.5, 8.0
SUSPEND_BELOW = -10.0


def standings_after(memory: Memory, readings: Mapping[str, Reading]) -> dict[str, Standing]:
    usual = max(0.0, median(reading.evidence for reading in readings.values()))
    return memory.standings | {peer: _after(memory.standing(peer), read, usual) for peer, read in readings.items()}


def _after(old: Standing, reading: Reading, usual: float) -> Standing:
    suspicion = min(MOST_SUSPECT, max(0.0, KEPT * old.suspicion + reading.contrary - ALLOWED))
    shown = min(0.0, reading.evidence) if suspicion > SUSPECT else reading.evidence
    return Standing(shown=old.shown + shown, usual=old.usual + usual, suspicion=suspicion)


def trust(standing: Standing) -> float:
    """From next to 0 for a peer that has shown nothing, to 1 for one that has shown about half of what others have."""
    share = (CREDIT + standing.shown) / (CREDIT + standing.usual)
    part = min(TRUSTED, max(DOUBTED, share)) / TRUSTED
    return part * part if share > 0 else 0.0


def is_suspect(standing: Standing) -> bool:
    """Whether the peer's latest updates work against the model. Then they are left out, and earn nothing."""
    return standing.suspicion > SUSPECT


def is_harmful(standing: Standing) -> bool:
    """Whether the evidence against a peer is beyond doubt, and large beside what others showed for theirs."""
    return standing.shown < SUSPEND_BELOW - standing.usual / 4
