"""Inspect's interface to a sandbox, over one workspace."""

from __future__ import annotations

import errno
import logging
import os
import posixpath
import secrets
import shlex
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, Literal, overload

from inspect_ai.util import (
    ExecResult,
    OutputLimitExceededError,
    SandboxConnection,
    SandboxEnvironment,
    SandboxEnvironmentConfigType,
    SandboxEnvironmentLimits,
    SandboxTimeoutError,
    SandboxUnavailableError,
    SandboxUserUnsupportedError,
    sandboxenv,
)

from .._asyncio import _call
from .._client import Client, default_client
from .._errors import ConflictError, Error, NotFoundError, PermanentError
from .._results import Result
from .._settings import ExecSettings
from .._workspace import Workspace
from ._launch import LABEL, launch
from ._services import SPEC_FILES, read_services

# More input than this would not fit in one request, and goes through a file.
_MAX_INLINE_INPUT = 8 << 20

_log = logging.getLogger("microagent")


@sandboxenv(name="microagent")
class MicroagentSandboxEnvironment(SandboxEnvironment):
    """Each sample gets a new workspace for each service. Whatever ends the evaluation's process deletes them."""

    def __init__(self, workspace: Workspace) -> None:
        super().__init__()
        self.workspace = workspace

    @classmethod
    def config_files(cls) -> list[str]:
        return [*SPEC_FILES, "compose.yaml", "compose.yml", "docker-compose.yaml", "docker-compose.yml", "Dockerfile"]

    @classmethod
    def default_concurrency(cls) -> int:
        return 2 * (os.cpu_count() or 1)

    @classmethod
    async def sample_init(
        cls, task_name: str, config: SandboxEnvironmentConfigType | None, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        def discard(workspaces: dict[str, Workspace]) -> None:
            for workspace in workspaces.values():
                workspace._discard()

        def start() -> dict[str, Workspace]:
            workspaces: dict[str, Workspace] = {}
            try:
                for name, service in read_services(config, metadata).items():
                    workspaces[name] = launch(default_client(), service, task_name)
            except BaseException:
                discard(workspaces)
                raise
            return workspaces

        return {name: cls(workspace) for name, workspace in (await _call(start, discard)).items()}

    @classmethod
    async def sample_cleanup(
        cls,
        task_name: str,
        config: SandboxEnvironmentConfigType | None,
        environments: dict[str, SandboxEnvironment],
        interrupted: bool,
    ) -> None:
        # One failure does not stop the other deletions.
        deletions = ExitStack()
        for environment in environments.values():
            deletions.callback(environment.as_type(cls).workspace._delete_or_keep)
        await _call(deletions.close, interruptible=False)

    @classmethod
    async def task_cleanup(cls, task_name: str, config: SandboxEnvironmentConfigType | None, cleanup: bool) -> None:
        if not cleanup:
            _log.warning("the workspaces last only until this process ends: `microagent export` keeps one")

    @classmethod
    async def cli_cleanup(cls, id: str | None) -> None:
        def clean() -> None:
            with Client() as client:
                for found in client.request("GET", "/workspaces", filter=[f"label={LABEL}"])["workspaces"]:
                    if id in (None, found["name"]):
                        Workspace.open(found["name"], client=client).delete(force=True)

        await _call(clean)

    async def connection(self, *, user: str | None = None) -> SandboxConnection:
        flag = f" --user {shlex.quote(user)}" if user else ""
        return SandboxConnection(type="microagent", command=f"microagent connect{flag} {self.workspace.name}")

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> ExecResult[str]:
        settings: ExecSettings = {"cwd": cwd and posixpath.normpath(cwd), "env": env, "timeout": timeout}
        if user:
            settings["user"] = user
        data = input.encode() if isinstance(input, str) else input
        limit = SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE
        try:
            result, stdout, stderr = await _call(_translated(lambda: self._run(cmd, data, settings, limit)))
        except PermanentError as refusal:
            return ExecResult(success=False, returncode=126, stdout="", stderr=refusal.message)

        if result.status == "timed_out":
            message = f"Command timed out after {timeout} seconds"
            raise SandboxTimeoutError(message, truncated_output=stdout + stderr or None, reason="command")
        if result.error and result.exit_code == 126:
            raise PermissionError(errno.EACCES, result.error, cmd[0])
        return ExecResult(success=result.ok, returncode=result.exit_code, stdout=stdout, stderr=result.error or stderr)

    def _run(self, cmd: list[str], data: bytes | None, settings: ExecSettings, limit: int) -> tuple[Result, str, str]:
        """As in Inspect's Docker sandbox, the last `limit` bytes of each stream are kept."""
        outputs = {"stdout": bytearray(), "stderr": bytearray()}
        argv = self._with_input(cmd, data, settings)
        with self.workspace.stream(argv, **settings) as stream:
            for chunk in stream:
                outputs[chunk.stream] += chunk.data
                del outputs[chunk.stream][:-limit]
            result = stream.wait()
        return result, outputs["stdout"].decode(errors="replace"), outputs["stderr"].decode(errors="replace")

    def _with_input(self, cmd: list[str], data: bytes | None, settings: ExecSettings) -> list[str]:
        if data is None or len(data) <= _MAX_INLINE_INPUT:
            settings["stdin"] = data
            return cmd
        # The file is private to the command's user before it holds anything, and has no name once the command starts.
        path, user = f"/tmp/.input-{secrets.token_hex()}", settings.get("user", "")
        self.workspace.exec(["/bin/sh", "-c", 'umask 077; set -C; : > "$0"', path], **settings).check()
        self.workspace.write(path, data, user=user)
        return ["/bin/sh", "-c", 'exec < "$0"; /bin/rm "$0"; exec "$@"', path, *cmd]

    async def write_file(self, file: str, contents: str | bytes, *, user: str | None = None) -> None:
        await _call(_translated(lambda: self.workspace.write(file, contents, user=_file_user(user)), file))

    @overload
    async def read_file(self, file: str, text: Literal[True] = True, *, user: str | None = None) -> str: ...

    @overload
    async def read_file(self, file: str, text: Literal[False], *, user: str | None = None) -> bytes: ...

    async def read_file(self, file: str, text: bool = True, *, user: str | None = None) -> str | bytes:
        limit = SandboxEnvironmentLimits.MAX_READ_FILE_SIZE
        read = _translated(lambda: b"".join(self.workspace._get_file(file, limit + 1, _file_user(user)).pieces()), file)
        data: bytes = await _call(read)
        if len(data) > limit:
            raise OutputLimitExceededError(SandboxEnvironmentLimits.MAX_READ_FILE_SIZE_STR, None)
        return data.decode() if text else data


def _file_user(user: str | None) -> str:
    if user == "":
        raise SandboxUserUnsupportedError("the user is empty")
    return user or ""


def _translated(work: Callable[[], Any], file: str | None = None) -> Callable[[], Any]:
    """Has `work` raise the exceptions that Inspect's interface names."""

    def translate() -> Any:
        try:
            return work()
        except Error as error:
            if file is not None and (cause := error.as_os_error(file)):
                raise cause from error
            if "is not in the image's /etc/" in error.message:
                raise SandboxUserUnsupportedError(error.message) from error
            if isinstance(error, ConflictError | NotFoundError):
                raise SandboxUnavailableError(str(error)) from error
            raise

    return translate
