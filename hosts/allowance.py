"""How much one member may ask of the gateway."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from aiohttp import web

RATE = 500  # Tokens a second. A request costs one, and more if it is large.
BURST = 1000
MAX_IN_FLIGHT = 32


class Allowance:
    """A token bucket and a count of requests in flight, for use on one event loop."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock, self._filled = clock, clock()
        self._tokens: float = BURST
        self._in_flight = 0

    @contextmanager
    def request(self) -> Iterator[None]:
        self.spend(0)
        if self._in_flight >= MAX_IN_FLIGHT:
            raise too_many(f"A member may have {MAX_IN_FLIGHT} requests in flight.")
        if self._tokens < 1:
            raise too_many(f"A member may make {RATE} calls a second.")
        self.spend(1)
        self._in_flight += 1
        try:
            yield
        finally:
            self._in_flight -= 1

    def spend(self, tokens: float) -> None:
        """What a request costs is known only once it is admitted, so a member can owe up to a second's worth."""
        now = self._clock()
        held = min(BURST, self._tokens + (now - self._filled) * RATE)
        self._tokens, self._filled = max(-RATE, held - tokens), now


def too_many(cause: str) -> web.HTTPException:
    return web.HTTPTooManyRequests(text=cause, headers={"Retry-After": "1"})
