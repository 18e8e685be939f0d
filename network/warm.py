"""Imported by the fork server alone. It does once what each replica and each process of peers would do on first use."""

import multiaddr.codecs.ip4  # noqa: F401
import numpy.fft  # noqa: F401
from cryptography.hazmat.backends import openssl  # noqa: F401

from ..ledger.wallet import address_of, new_key
from ..node.aggregator import Vote
from ..node.documents import Charter, Report
from ..node.federation import ModelHeader
from ..node.settler import Workings
from ..node.updates import UpdateHeader
from ..plan.local import Group
from .home import Keys
from .roster import Card

address_of(new_key())
for kind in Card, Charter, Group, Keys, ModelHeader, Report, UpdateHeader, Vote, Workings:
    kind.model_rebuild()
