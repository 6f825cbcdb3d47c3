"""A command that runs in the background of a workspace."""

from __future__ import annotations

from base64 import b64decode, b64encode
from collections.abc import Iterator
from dataclasses import dataclass
from urllib.parse import quote

from ._client import Client
from ._results import Json
from ._settings import Quantity

_FOLLOW_SECONDS = 60


@dataclass(frozen=True, kw_only=True)
class JobOutput:
    """Part of a job's log. Offsets count the bytes of both streams."""

    stdout_bytes: bytes
    stderr_bytes: bytes
    next_offset: int
    """The offset to read on from."""
    dropped: int
    """The bytes after the offset that was asked for which are no longer kept."""
    exit_code: int | None
    """None while the job runs."""
    is_last: bool
    """Whether the job has ended, and this reaches the end of its log."""

    @property
    def stdout(self) -> str:
        return self.stdout_bytes.decode(errors="replace")

    @property
    def stderr(self) -> str:
        return self.stderr_bytes.decode(errors="replace")


class Job:
    """A handle on a job. Any number of programs can hold one, and dropping it leaves the job as it is."""

    def __init__(self, client: Client, workspace_route: str, id: str) -> None:
        self.id, self._client, self._route = id, client, f"{workspace_route}/jobs/{quote(id, safe='')}"

    def __repr__(self) -> str:
        return f"<Job {self.id}>"

    def status(self) -> Json:
        """Its `status`, `exit_code` and `command`, among others."""
        answer = self._client.request("GET", f"{self._route}/logs", limit=0)
        return {
            name: value for name, value in answer.items() if name not in ("stdout", "stderr", "dropped", "next_offset")
        }

    def read(self, offset: int = 0, *, wait: float = 0) -> JobOutput:
        """Its output from `offset` on, of which the newest 1 MiB is kept. If there is none yet, this waits up to
        `wait` seconds for some, or for its end."""
        answer = self._client.request("GET", f"{self._route}/logs", offset=offset, wait_ms=round(wait * 1000))
        return JobOutput(
            stdout_bytes=b64decode(answer["stdout"]),
            stderr_bytes=b64decode(answer["stderr"]),
            is_last=answer["exit_code"] is not None and answer["next_offset"] >= answer["output_bytes"],
            **{name: answer[name] for name in ("next_offset", "dropped", "exit_code")},
        )

    def follow(self, offset: int = 0) -> Iterator[JobOutput]:
        """Its output as it comes, until it ends."""
        while True:
            output = self.read(offset, wait=_FOLLOW_SECONDS)
            yield output
            if output.is_last:
                return
            offset = output.next_offset

    def wait(self, timeout: Quantity | None = None) -> int | None:
        """Its exit code, or None if it is still running after `timeout`."""
        code: int | None = self._post("wait", timeout=timeout)["exit_code"]
        return code

    def kill(self, signal: str = "KILL") -> None:
        """Ends it and its descendants, or sends its process group another signal, such as `TERM`."""
        self._post("kill", signal=signal)

    def write(self, data: str | bytes = b"", *, close: bool = False) -> None:
        """Writes to its stdin, if it was started with `interactive`. `close` then ends that."""
        data = data.encode() if isinstance(data, str) else data
        self._post("stdin", stdin_base64=b64encode(data).decode(), close=close)

    def resize(self, rows: int, columns: int) -> None:
        """Resizes its terminal, if it was started with `tty`."""
        self._post("resize", rows=rows, columns=columns)

    def _post(self, verb: str, /, **fields: object) -> Json:
        return self._client.request("POST", f"{self._route}/{verb}", **fields)
