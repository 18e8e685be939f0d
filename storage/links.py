"""A node's connections to the others of its swarm."""

import re
from collections import Counter
from contextlib import suppress

from .rpc import Refused, Rpc, tcp_address

_WAIT_S = 2.0
_ANSWER_BYTES = 4096
_MISSES = 2  # One late answer may only have queued behind a large file.


class Links:
    def __init__(self, rpc: Rpc) -> None:
        self._rpc = rpc
        self._missed: Counter[str] = Counter()

    def any_open(self) -> bool:
        try:
            return b'"Peer"' in self._rpc.call("swarm/peers", [], _ANSWER_BYTES, _WAIT_S)
        except Refused:  # The node is offline.
            return False

    def keep(self, host: str, port: int, node_id: str) -> bool:
        """Dial a node unless it is connected, and say whether it answers. Kubo's connect skips libp2p's backoff.

        A connection that died in silence counts as open for most of a minute, and no new one is made meanwhile.
        So one that misses its pings is closed.
        """
        try:
            self._ask("swarm/connect", f"{tcp_address(host, port)}/p2p/{node_id}")
        except Refused:
            return False
        if self._answers(node_id):
            del self._missed[node_id]
            return True
        self._missed[node_id] += 1
        if self._missed[node_id] >= _MISSES:
            del self._missed[node_id]
            with suppress(Refused):
                self._ask("swarm/disconnect", f"/p2p/{node_id}")
        return False

    def _answers(self, node_id: str) -> bool:
        # Kubo sends a heading and the result at once, and then idles for a second. Reading stops after the result.
        heading = f'{{"Success":true,"Time":0,"Text":"PING {node_id}."}}\n'
        try:
            answer = self._rpc.call("ping", [("arg", node_id), ("count", "1")], len(heading), _WAIT_S)
        except Refused:
            return False
        return re.search(rb'"Success":true,"Time":[1-9]', answer) is not None

    def _ask(self, command: str, address: str) -> None:
        self._rpc.call(command, [("arg", address)], _ANSWER_BYTES, _WAIT_S)
