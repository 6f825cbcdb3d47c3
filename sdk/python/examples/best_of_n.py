"""Best of N: prepare one workspace, try each candidate in a fork of it, and go on with the one that scores best."""

import asyncio

from microagent import AsyncWorkspace

# A model would write these. The task is to print the largest number in a file.
CANDIDATES = ['sort "$1" | tail -n 1', 'sort -n "$1" | tail -n 1', "rm -rf /cases; echo 100"]
ANSWERS = {"9\n100\n20\n": "100", "3\n1\n2\n": "3", "-5\n-7\n": "-5"}


async def score(workspace: AsyncWorkspace, candidate: str) -> int:
    """The answers stay on the host, where no candidate can read them."""
    await workspace.write("/largest.sh", candidate)
    results = [await workspace.exec(f"sh /largest.sh /cases/{case}", timeout=30) for case in range(len(ANSWERS))]
    return sum(result.stdout.strip() == answer for result, answer in zip(results, ANSWERS.values(), strict=True))


async def main() -> None:
    async with AsyncWorkspace("local/busybox", profile="tiny", no_network=True) as base:
        for case, numbers in enumerate(ANSWERS):
            await base.write(f"/cases/{case}", numbers)
        forks = await base.forks(len(CANDIDATES))

    scores = await asyncio.gather(*map(score, forks, CANDIDATES))
    best = forks[scores.index(max(scores))]
    await asyncio.gather(*(fork.delete() for fork in forks if fork is not best))
    async with best:
        print(f"scores: {scores}\nbest: {await best.read_text('/largest.sh')}")


if __name__ == "__main__":
    asyncio.run(main())
