"""A back end for deepagents. It needs `microagent[deepagents]`, and `python3` in the workspace's image.

with Workspace("local/debian") as workspace:
    agent = create_deep_agent(model, backend=MicroagentSandbox(workspace))
"""

from __future__ import annotations

try:
    from deepagents.backends.protocol import ExecuteResponse, FileDownloadResponse, FileUploadResponse
    from deepagents.backends.sandbox import BaseSandbox
except ImportError as error:
    raise ImportError("microagent.deepagents needs deepagents: install microagent[deepagents]") from error

from ._asyncio import _call
from ._errors import NotFoundError, PermanentError, PolicyDeniedError
from ._workspace import Workspace

__all__ = ["MicroagentSandbox"]

# Runs a line in bash, or else in sh, with its two streams as one.
_SHELL = ["/bin/sh", "-c", 'exec 2>&1; command -v bash > /dev/null && exec bash -c "$0"; exec sh -c "$0"']

_FILE_ERRORS = (NotFoundError, PolicyDeniedError, PermanentError)


class MicroagentSandbox(BaseSandbox):
    """An agent's commands and files, in a workspace that stays yours to delete. A command that names no timeout is
    killed after `timeout` seconds, and 0 is no limit. Files have the permissions of the workspace's user."""

    def __init__(self, workspace: Workspace, *, timeout: int = 1800) -> None:
        self.workspace, self._timeout = workspace, timeout

    @property
    def id(self) -> str:
        return self.workspace.name

    def execute(self, command: str, *, timeout: int | None = None) -> ExecuteResponse:
        timeout = self._timeout if timeout is None else timeout
        result = self.workspace.exec([*_SHELL, command], timeout=timeout)
        output = result.error or result.stdout
        if result.status == "timed_out":
            output += f"\nThe command was killed after {timeout} seconds."
        return ExecuteResponse(output=output, exit_code=result.exit_code, truncated=result.stdout_truncated)

    async def aexecute(self, command: str, *, timeout: int | None = None) -> ExecuteResponse:
        """Cancelling this kills the command."""
        return await _call(lambda: self.execute(command, timeout=timeout))

    def upload_files(self, files: list[tuple[str, bytes]]) -> list[FileUploadResponse]:
        return [self._upload(path, content) for path, content in files]

    def download_files(self, paths: list[str]) -> list[FileDownloadResponse]:
        return [self._download(path) for path in paths]

    def _upload(self, path: str, content: bytes) -> FileUploadResponse:
        if not path.startswith("/"):
            return FileUploadResponse(path=path, error="invalid_path")
        try:
            self.workspace.write(path, content, user="")
        except _FILE_ERRORS as error:
            return FileUploadResponse(path=path, error=_describe(error))
        return FileUploadResponse(path=path)

    def _download(self, path: str) -> FileDownloadResponse:
        if not path.startswith("/"):
            return FileDownloadResponse(path=path, error="invalid_path")
        try:
            return FileDownloadResponse(path=path, content=self.workspace.read_bytes(path, user=""))
        except _FILE_ERRORS as error:
            return FileDownloadResponse(path=path, error=_describe(error))


def _describe(error: NotFoundError | PolicyDeniedError | PermanentError) -> str:
    cause = error.as_os_error()
    if isinstance(cause, FileNotFoundError):
        return "file_not_found"
    if isinstance(cause, PermissionError):
        return "permission_denied"
    return "is_directory" if isinstance(cause, IsADirectoryError) else error.message
