"""Leave-one-out (the deletion method of Wang et al., 2019): how much higher the loss is without the update."""

from .game import Game, GameScorer


class LeaveOneOut(GameScorer):
    def values(self, game: Game) -> list[float]:
        return [game.worth(game.everyone) - game.worth(game.everyone ^ 1 << i) for i in range(game.players)]
