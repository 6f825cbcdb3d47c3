"""Times making a sandbox, one command and its removal, through E2B's SDK and through our own package. Or, with
the argument `row`, reports the server's memory over many sandboxes."""

import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path

from e2b import Sandbox

from microagent import Workspace

WARM_UPS, SAMPLES, IN_A_ROW, REPORT_EVERY = 3, 20, 200, 20
LINE = "echo hi"
STEPS = ["create", "command", "remove"]


def through_e2b(mark: Callable[[], None]) -> str:
    sandbox = Sandbox.create()
    mark()
    printed: str = sandbox.commands.run(LINE).stdout
    mark()
    sandbox.kill()
    return printed


def through_ours(mark: Callable[[], None]) -> str:
    """With the image and the shell that E2B's SDK gets."""
    workspace = Workspace("local/debian")
    mark()
    printed = workspace.exec(["/bin/bash", "-l", "-c", LINE]).stdout
    mark()
    workspace.delete(force=True)
    return printed


def milliseconds(way: Callable[[Callable[[], None]], str]) -> list[float]:
    """The time of each step, and of the whole."""
    marks = [time.perf_counter()]
    printed = way(lambda: marks.append(time.perf_counter()))
    marks.append(time.perf_counter())
    assert printed == "hi\n", printed
    return [1e3 * (end - start) for start, end in [*pairwise(marks), (marks[0], marks[-1])]]


def compare() -> None:
    """The two take turns, and the host finishes its work on each before the next."""
    samples: dict[object, list[list[float]]] = {through_e2b: [], through_ours: []}
    for number in range(WARM_UPS + SAMPLES):
        for way in through_e2b, through_ours:
            time.sleep(0.2)
            samples[way].append(milliseconds(way))
        print(f"sample {number}")
    theirs, ours = (
        [statistics.median(step) for step in zip(*rows[WARM_UPS:], strict=True)] for rows in samples.values()
    )
    print(f"\n{'Median ms, in model time':28}{'E2B SDK':>10}{'ours':>10}{'ratio':>8}")
    for step, their_ms, our_ms in zip([*STEPS, "all three"], theirs, ours, strict=True):
        print(f"{step:28}{their_ms:10.1f}{our_ms:10.1f}{their_ms / our_ms:8.2f}")


def in_a_row(server: int) -> None:
    print(f"\n{IN_A_ROW} sandboxes in a row, and the server's memory")
    for done in range(REPORT_EVERY, IN_A_ROW + 1, REPORT_EVERY):
        for _ in range(REPORT_EVERY):
            milliseconds(through_e2b)
        resident, shared = (int(pages) / 256 for pages in Path(f"/proc/{server}/statm").read_text().split()[1:3])
        files = len(os.listdir(f"/proc/{server}/fd"))
        print(f"after {done:3}: {resident:.1f} MiB, {resident - shared:.1f} its own, {files} files")


def main() -> None:
    command = [os.environ["MICROAGENT_PROGRAM"], "serve", "e2b", "--until-stdin-closes"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        assert server.stdout
        os.environ.update({name: text for name, text in json.loads(server.stdout.readline()).items() if name != "ok"})
        if sys.argv[1] == "compare":
            compare()
        else:
            in_a_row(server.pid)


main()
