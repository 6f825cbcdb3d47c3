"""Workspaces for AI agents, in Linux microVMs.

    with Workspace("local/busybox") as workspace:
        print(workspace.exec("uname -a").stdout)

This is a client of `microagent serve http`. Unless it is given a `Client` with a URL, it starts a server of its own.
`microagent.pool` spreads workspaces over a Ray cluster.
"""

from ._asyncio import AsyncClient, AsyncJob, AsyncStream, AsyncWatch, AsyncWorkspace
from ._client import Client
from ._errors import (
    CommandError,
    ConflictError,
    ConnectionLostError,
    Error,
    NotFoundError,
    PermanentError,
    PolicyDeniedError,
    ResourceExhaustedError,
    TransientError,
    UnsupportedError,
)
from ._job import Job, JobOutput
from ._results import Chunk, FileEntry, Result, Snapshot
from ._settings import (
    BuildSettings,
    ExecSettings,
    ForkSettings,
    ImportSettings,
    JobSettings,
    PushSettings,
    RunSettings,
    Settings,
)
from ._stream import Stream
from ._watch import Watch
from ._workspace import Workspace

__all__ = [
    "AsyncClient",
    "AsyncJob",
    "AsyncStream",
    "AsyncWatch",
    "AsyncWorkspace",
    "BuildSettings",
    "Chunk",
    "Client",
    "CommandError",
    "ConflictError",
    "ConnectionLostError",
    "Error",
    "ExecSettings",
    "FileEntry",
    "ForkSettings",
    "ImportSettings",
    "Job",
    "JobOutput",
    "JobSettings",
    "NotFoundError",
    "PermanentError",
    "PolicyDeniedError",
    "PushSettings",
    "ResourceExhaustedError",
    "Result",
    "RunSettings",
    "Settings",
    "Snapshot",
    "Stream",
    "TransientError",
    "UnsupportedError",
    "Watch",
    "Workspace",
]
