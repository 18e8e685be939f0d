"""Peers that train, and point the result the wrong way."""

from dataclasses import replace

from torch import Tensor

from .behaviour import Behaviour, Turn


class FlipLabels(Behaviour):
    kind = "poison"

    def act(self, turn: Turn) -> Tensor:
        records = turn.records
        if self.poisons(turn.view.number, turn.view.rounds):
            records = replace(records, y=turn.labels().flipped(records.y))
        return turn.train(records)


class FlipSign(Behaviour):
    kind, strength = "poison", 1.0

    def act(self, turn: Turn) -> Tensor:
        return turn.train(turn.records) * (-self.strength if self.poisons(turn.view.number, turn.view.rounds) else 1)


class Turncoat(Behaviour):
    def poisons(self, number: int, rounds: int) -> bool:
        return (number - 1) / rounds >= 0.5


class Sleeper(Turncoat, FlipLabels):
    pass


class SleeperSign(Turncoat, FlipSign):
    pass
