"""Deals a public data set among local peers."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..common.errors import BadInput

BANDS = 10  # Numbers are skewed as if each tenth of them were a class.


@dataclass(frozen=True)
class Hand:
    size: int
    alpha: float | None = None
    """With it, the shard leans towards a Dirichlet mix of the labels that is its own."""
    barred: Sequence[int] = ()


def deal(labels: np.ndarray, peers: int, alpha: float | None, seed: int) -> list[np.ndarray]:
    """Disjoint shards of one size."""
    return deal_hands(labels, [Hand(len(labels) // peers, alpha)] * peers, seed)


def deal_hands(labels: np.ndarray, hands: Sequence[Hand], seed: int) -> list[np.ndarray]:
    """Disjoint shards. None depends on the hands after it."""
    if (wanted := sum(hand.size for hand in hands)) > len(labels):
        raise BadInput(f"[local] asks for {wanted:,} records, and the task has {len(labels):,}. Lower local.records.")
    classes, rng = _classes(labels), np.random.default_rng(seed)
    order = np.random.default_rng(seed).permutation(len(labels))
    shards, free = [], np.ones(len(labels), bool)
    for hand in hands:
        if hand.alpha is None and not len(hand.barred):  # The usual hand takes no pass over all the records.
            shards.append(order[: hand.size].copy())
            order, free[shards[-1]] = order[hand.size :], False
            continue
        allowed = free & ~np.isin(classes, hand.barred)
        if (left := int(allowed.sum())) < hand.size:
            raise BadInput(
                f"[local] asks for {hand.size:,} records for one peer, and {left:,} are left outside others' "
                "sole_classes. Lower local.records."
            )
        if hand.alpha is None:
            shards.append(order[allowed[order]][: hand.size].copy())
        else:
            chance = (rng.dirichlet([hand.alpha] * (classes.max() + 1)) + 1e-6)[classes] * allowed
            shards.append(rng.choice(len(labels), hand.size, replace=False, p=chance / chance.sum()))
        free[shards[-1]] = False
        if len(hand.barred):  # Or the next hand would start with all that this one passed over.
            order = rng.permutation(len(labels))
        order = order[free[order]]
    return shards


def _classes(labels: np.ndarray) -> np.ndarray:
    if labels.dtype.kind != "f":
        return labels
    first = labels.reshape(len(labels), -1)[:, 0]
    return np.digitize(first, np.quantile(first, np.arange(1, BANDS) / BANDS))
