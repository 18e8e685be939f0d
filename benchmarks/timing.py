"""Times a command that ends by printing a JSON result."""

import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

RUN = Path(sys.executable).with_name("fedledger"), "run", "--json"
FIRST_SAMPLE_S, SAMPLE_S = 3, 8  # Reading the memory of many processes takes time from them, and more from Flower's.


def timed(command: Sequence[str | Path]) -> dict[str, Any]:
    """Its result, with the time until it exits and the peak of its processes' summed PSS."""
    with tempfile.TemporaryDirectory() as folder:
        output, errors = Path(folder) / "output", Path(folder) / "errors"
        started, ended, sizes = time.perf_counter(), threading.Event(), [0]
        with output.open("w") as out, errors.open("w") as err:
            process = subprocess.Popen(command, stdout=out, stderr=err, env=os.environ | {"FEDLEDGER_RUNS": folder})

        def sample(root: psutil.Process) -> None:
            while not ended.wait(SAMPLE_S if len(sizes) > 1 else FIRST_SAMPLE_S):
                with suppress(psutil.NoSuchProcess):
                    sizes.append(sum(each.memory_full_info().pss for each in [root, *root.children(True)]))

        threading.Thread(target=sample, args=(psutil.Process(process.pid),), daemon=True).start()
        failed, exit_s = process.wait(), time.perf_counter() - started
        ended.set()
        if failed:
            sys.exit(f"{' '.join(map(str, command))} failed:\n{errors.read_text()[-2000:]}")
        text = output.read_text()
        return json.loads(text[text.rfind("\n{") + 1 :]) | {"exit_s": exit_s, "peak_gib": max(sizes) / 2**30}
