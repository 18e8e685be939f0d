"""GTG-Shapley (Liu et al., 2022): Shapley values from guided samples of orders, each cut short once little is left."""

import hashlib
import math
from collections.abc import Iterator

from .game import Game, GameScorer

LITTLE = 1e-3  # Of the loss. A round that gains less is not scored, and an order ends when less is left to explain.
SETTLED = 0.05  # Sampling ends when a cycle moves the values by less than this share.
MIN_ORDERS = 30
MAX_PASSES = 4096  # Over the validation set. With more than 64 updates, only the start of each order fits in.


class Gtg(GameScorer):
    def values(self, game: Game) -> list[float]:
        players, whole, little = game.players, game.worth(game.everyone), LITTLE * game.loss
        sums, values = [0.0] * players, [0.0] * players
        if abs(whole) <= little:
            return values
        depth = min(players, MAX_PASSES // players)
        for cycle in range(1, MAX_PASSES // (players * depth) + 1):
            for order in _orders(game, cycle, depth):
                coalition = 0
                for i in order:
                    if abs(whole - (before := game.worth(coalition))) < little:
                        break
                    coalition |= 1 << i
                    sums[i] += game.worth(coalition) - before
            earlier, values = values, [total / (cycle * players) for total in sums]
            moved = math.fsum(abs(new - old) for new, old in zip(values, earlier, strict=True))
            if cycle * players >= MIN_ORDERS and moved <= SETTLED * math.fsum(map(abs, values)):
                break
        return values


def _orders(game: Game, cycle: int, depth: int) -> Iterator[list[int]]:
    """A Latin square, so that each player takes each place once in a cycle. The first places count the most."""
    seed = f"{game.inputs.number} {cycle} {' '.join(update.peer.lower() for update in game.inputs.updates)}"
    players, shifts = (_shuffled(game.players, f"{seed} {use}") for use in ("players", "shifts"))
    for start in range(game.players):
        yield [players[(start + shift) % game.players] for shift in shifts[:depth]]


def _shuffled(count: int, seed: str) -> list[int]:
    """`random.shuffle` may differ between versions of Python."""
    keys = hashlib.shake_256(seed.encode()).digest(8 * count)
    return sorted(range(count), key=lambda i: keys[8 * i : 8 * i + 8])
