"""Deals a public data set among local peers."""

import numpy as np


def deal(labels: np.ndarray, peers: int, alpha: float | None, seed: int) -> list[np.ndarray]:
    """Disjoint shards of one size. With `alpha`, each leans towards its own Dirichlet mix of the labels."""
    rng, size = np.random.default_rng(seed), len(labels) // peers
    if alpha is None:
        return np.split(rng.permutation(len(labels))[: size * peers], peers)
    shards, free = [], np.ones(len(labels), bool)
    for _ in range(peers):
        chance = (rng.dirichlet([alpha] * (labels.max() + 1)) + 1e-6)[labels] * free
        shards.append(rng.choice(len(labels), size, replace=False, p=chance / chance.sum()))
        free[shards[-1]] = False
    return shards
