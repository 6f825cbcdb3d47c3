"""What calls return. Later releases may add fields, so only this package makes them."""

from __future__ import annotations

from base64 import b64decode
from dataclasses import dataclass, field
from typing import Any, Literal

from ._errors import CommandError

Json = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Result:
    """How a command ended, and what it printed."""

    exit_code: int
    """As a shell would report it: 124 for a timeout, and 128 + N for a signal."""
    status: str
    """`exited`, `signaled`, `timed_out`, `detached` or `failed_to_start`."""
    stdout_bytes: bytes
    stderr_bytes: bytes
    stdout_truncated: bool
    stderr_truncated: bool
    oom_killed: bool
    full_disk: Json | None = field(compare=False)
    """The `mountpoint` and `remediation` of a disk that was full, if it failed."""
    denials: list[Json] = field(compare=False)
    """What egress rules denied while it ran."""
    error: str | None
    """Why it failed to start."""
    details: Json = field(repr=False, compare=False)
    """The rest of the server's answer."""

    @property
    def id(self) -> str | None:
        """The ID of its job, if it was started with `detach`."""
        return self.details.get("id")

    @property
    def ok(self) -> bool:
        return self.exit_code == 0

    @property
    def stdout(self) -> str:
        return self.stdout_bytes.decode(errors="replace")

    @property
    def stderr(self) -> str:
        return self.stderr_bytes.decode(errors="replace")

    def check(self) -> Result:
        """Returns this, or raises `CommandError` if the command failed."""
        if not self.ok:
            raise CommandError(self)
        return self


def parse_result(answer: Json) -> Result:
    """An `exec` gives its output in base64. A `run` nests it, as text unless it is not UTF-8."""
    ending = answer.get("result", answer)

    def output(name: str) -> bytes:
        text, exact = ending.pop(name), ending.pop(f"{name}_base64", None)
        return b64decode(exact or text) if exact or ending is answer else text.encode()

    names = ("exit_code", "status", "stdout_truncated", "stderr_truncated", "oom_killed", "error")
    fields = {name: ending[name] for name in names}
    fields |= {"full_disk": ending.get("full_disk"), "denials": answer.get("denials", [])}
    return Result(stdout_bytes=output("stdout"), stderr_bytes=output("stderr"), details=answer, **fields)


@dataclass(frozen=True, kw_only=True)
class Chunk:
    """Some of a running command's output."""

    stream: Literal["stdout", "stderr"]
    data: bytes
    text: str
    """The same, decoded. A character that is split between chunks is in the later one."""


@dataclass(frozen=True, kw_only=True)
class FileEntry:
    """One name in a guest's folder."""

    name: str
    kind: str
    """`file`, `folder`, `symlink` or `special`."""
    size: int | None
    target: str | None
    """Where a symlink leads."""
    mode: int


def parse_entry(entry: Json) -> FileEntry:
    return FileEntry(mode=int(entry["mode"], 8), **{name: entry[name] for name in ("name", "kind", "size", "target")})


@dataclass(frozen=True, kw_only=True)
class Snapshot:
    """A workspace as it once was, for `from_snapshot` and `Workspace.restore`. It is deleted with that workspace."""

    workspace: str
    tag: str
    memory: bool
    """Whether programs carry on in whatever starts from it. If not, that boots afresh on its disks."""
    created_at: str

    def __str__(self) -> str:
        return f"{self.workspace}:{self.tag}"


def parse_snapshot(answer: Json) -> Snapshot:
    return Snapshot(created_at=answer["createdAt"], **{name: answer[name] for name in ("workspace", "tag", "memory")})
