"""The `fedledger` program. It loads nothing until it is called."""

import gc
import os
import signal
import sys
import time

from ..common.errors import FedledgerError

STARTED = time.perf_counter() - time.process_time()  # Includes the interpreter's own start.


def main() -> None:
    gc.set_threshold(10_000)  # At Python's 700, the collector takes a third of the time of importing torch.
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # Beside a busy core, threads that spin are many times slower.
    from .app import app
    from .output import say

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        try:
            app()
        except Exception:
            from ..common.code import blamed

            with blamed():  # It may have come from a user's code.
                raise
    except (FedledgerError, OSError) as error:
        for line in str(error).splitlines():
            say(f"error: {line}")
        sys.exit(error.exit_code if isinstance(error, FedledgerError) else 1)
    finally:
        gc.freeze()  # Or the interpreter would search all its modules for garbage on its way out.
