"""A batch evaluation: each answer is graded in a workspace of its own, on a Ray cluster or else on this machine.

It needs `microagent[ray]`.
"""

from typing import NamedTuple

from microagent import Workspace
from microagent.pool import Pool


class Sample(NamedTuple):
    question: str
    answer: str
    expected: str


# A model would write the answers.
SAMPLES = [
    Sample("Count the words", "wc -w < /words", "4"),
    Sample("Count the different words", "sort /words | uniq | wc -l", "3"),
    Sample("Print the last word", "head -n 1 /words", "plum"),
]


def prepare(workspace: Workspace) -> None:
    workspace.write("/words", "fig\npear\nfig\nplum\n")


def grade(workspace: Workspace, sample: Sample) -> bool:
    return workspace.exec(sample.answer, timeout=30).stdout.strip() == sample.expected


if __name__ == "__main__":
    with Pool("local/busybox", prepare=prepare, memory=256, no_network=True) as pool:
        grades = pool.map(grade, SAMPLES, retries=2)
    for sample, is_right in zip(SAMPLES, grades, strict=True):
        print("pass" if is_right else "FAIL", sample.question)
    print(f"{sum(grades)} of {len(grades)} passed")
