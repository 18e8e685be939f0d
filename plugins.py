"""What a user's own behaviour, policy, codec, rule, scorer or payout imports. See docs/plugins.md."""

from .learning.behaviours import Behaviour, Offer, Turn
from .learning.codecs import Codec
from .learning.inputs import RoundInputs, Step
from .learning.payouts import Booking, Merits, Payout
from .learning.policies import Decision, Policy, View
from .learning.records import Records
from .learning.rules import Rule
from .learning.scorers import Scorer

__all__ = [
    "Behaviour",
    "Booking",
    "Codec",
    "Decision",
    "Merits",
    "Offer",
    "Payout",
    "Policy",
    "Records",
    "RoundInputs",
    "Rule",
    "Scorer",
    "Step",
    "Turn",
    "View",
]
