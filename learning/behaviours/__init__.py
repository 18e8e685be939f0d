"""What a local peer sends. Cheats are here so that a run can show what they earn."""

from . import backdoor, collusion, gamers, poisoners, probe, riders, thief, workers
from .behaviour import Behaviour, Offer, Turn

__all__ = ["BEHAVIOURS", "Behaviour", "Offer", "Turn"]

BEHAVIOURS: dict[str, type[Behaviour]] = {
    "honest": workers.Honest,
    "late": workers.Late,
    "small": workers.Small,
    "noisy-labels": workers.NoisyLabels,
    "dropout": workers.Dropout,
    "flaky": workers.Flaky,
    "silent": workers.Silent,
    "noise": riders.Noise,
    "replay-last": riders.ReplayLast,
    "replay-first": riders.ReplayFirst,
    "reverse": riders.Reverse,
    "shrink": riders.Shrink,
    "pair": riders.Pair,
    "probe": probe.Probe,
    "flip-labels": poisoners.FlipLabels,
    "flip-sign": poisoners.FlipSign,
    "sleeper": poisoners.Sleeper,
    "sleeper-sign": poisoners.SleeperSign,
    "backdoor": backdoor.Backdoor,
    "alie": collusion.Alie,
    "inner-product": collusion.InnerProduct,
    "scaled": gamers.Scaled,
    "replay-own": gamers.ReplayOwn,
    "copy": gamers.Copy,
    "split": gamers.Split,
    "stolen-validation": thief.StolenValidation,
    "less-data": gamers.LessData,
    "more-noise": gamers.MoreNoise,
    "inflate": gamers.Inflate,
    "false-bid": gamers.FalseBid,
}
