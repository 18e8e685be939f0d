"""Honest peers, some of them weak or unreliable."""

from ..policies import View
from .behaviour import Behaviour


class Honest(Behaviour):
    kind = "honest"


class Late(Honest):
    strength, most = 0.5, 1.0

    def joins(self, view: View) -> bool:
        return view.elapsed >= self.strength


class Dropout(Honest):
    strength, most = 0.5, 1.0

    def joins(self, view: View) -> bool:
        return view.elapsed < self.strength


class Flaky(Honest):
    strength, most = 0.3, 1.0

    def joins(self, view: View) -> bool:
        return view.random.random() >= self.strength


class Silent(Honest):
    answers = False


class Small(Honest):
    def holds(self, usual: int) -> int:
        return max(1, min(200, usual // 4))


class NoisyLabels(Honest):
    label_noise = 0.5
