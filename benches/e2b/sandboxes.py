"""Times making a sandbox, one command and its removal, through E2B's SDK and through our own package."""

import json
import os
import statistics
import subprocess
import time
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path

import httpx
from e2b import Sandbox, TimeoutException

from microagent import Workspace

WARM_UPS, SAMPLES, IN_A_ROW, REPORT_EVERY = 3, 20, 200, 20
LINE = "echo hi"
PATIENCE = 3
MAX_HUNG = 20
STEPS = ["create", "command", "remove"]

hung: list[str] = []


def through_e2b(mark: Callable[[], None]) -> str:
    sandbox = Sandbox.create(request_timeout=PATIENCE, timeout=2 * PATIENCE)
    mark()
    printed: str = sandbox.commands.run(LINE, timeout=PATIENCE).stdout
    mark()
    sandbox.kill()
    return printed


def through_ours(mark: Callable[[], None]) -> str:
    """With the image and the shell that E2B's SDK gets."""
    workspace = Workspace("local/debian")
    mark()
    printed = workspace.exec(["/bin/bash", "-l", "-c", LINE], timeout=PATIENCE).stdout
    mark()
    workspace.delete(force=True)
    return printed


def milliseconds(way: Callable[[Callable[[], None]], str]) -> list[float]:
    """The time of each step, and of the whole. A guest can hang in this host: it is then counted, and replaced."""
    marks = [time.perf_counter()]
    try:
        printed = way(lambda: marks.append(time.perf_counter()))
    except (httpx.TimeoutException, TimeoutException):
        printed = ""
    marks.append(time.perf_counter())
    if printed != "hi\n":
        hung.append(way.__name__)
        print(f"a guest hung {way.__name__}: {len(hung)} so far")
        assert marks[-1] - marks[0] >= PATIENCE and len(hung) < MAX_HUNG
        return milliseconds(way)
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
        median = statistics.median(milliseconds(through_e2b)[-1] for _ in range(REPORT_EVERY))
        resident, shared = (int(pages) / 256 for pages in Path(f"/proc/{server}/statm").read_text().split()[1:3])
        files = len(os.listdir(f"/proc/{server}/fd"))
        print(
            f"after {done:3}: {median:.1f} ms each, {resident:.1f} MiB, {resident - shared:.1f} its own, {files} files"
        )


def main() -> None:
    command = [os.environ["MICROAGENT_PROGRAM"], "serve", "e2b", "--until-stdin-closes"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        assert server.stdout
        os.environ.update({name: text for name, text in json.loads(server.stdout.readline()).items() if name != "ok"})
        compare()
        in_a_row(server.pid)


main()
