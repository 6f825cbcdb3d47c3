"""Workspaces for AI agents, in Linux microVMs.

    with Workspace("local/busybox") as workspace:
        print(workspace.exec("uname -a").stdout)

This is a client of `microagent serve http`. Unless it is given a `Client` with a URL, it starts a server of its own.
`microagent.pool` spreads workspaces over a Ray cluster.
"""

from ._asyncio import AsyncClient, AsyncStream, AsyncWorkspace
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
from ._results import Chunk, FileEntry, Result, Snapshot
from ._settings import BuildSettings, ExecSettings, ForkSettings, RunSettings, Settings
from ._stream import Stream
from ._workspace import Workspace

__all__ = [
    "AsyncClient",
    "AsyncStream",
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
    "NotFoundError",
    "PermanentError",
    "PolicyDeniedError",
    "ResourceExhaustedError",
    "Result",
    "RunSettings",
    "Settings",
    "Snapshot",
    "Stream",
    "TransientError",
    "UnsupportedError",
    "Workspace",
]
