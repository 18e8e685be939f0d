"""Codecs: how few bytes an update travels in."""

from functools import partial

from ...plan import Plan
from ..vetting import part
from .codec import Codec
from .dense import Dense
from .int8 import Int8
from .sign import Sign
from .top_k import TopK

__all__ = ["Codec", "codec_of"]


def codec_of(plan: Plan) -> Codec:
    terms = plan.aggregation
    built_in = {
        "dense": Dense,
        "top-k": partial(TopK, terms.keep, terms.error_feedback),
        "int8": Int8,
        "sign": partial(Sign, terms.error_feedback),
    }
    return part(plan, terms.codec, built_in, Codec, "decode")
