"""An exception for each kind of error."""

from __future__ import annotations

import json
import re
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ._results import Result


class Error(Exception):
    """A failure of microagent's own. A command that fails in a guest gives a `Result` instead."""

    kind = "permanent"
    retryable = False

    def __init__(self, message: str, remediation: str = "", correlation_id: str | None = None) -> None:
        super().__init__(message, remediation, correlation_id)
        self.message = message
        self.remediation = remediation
        self.correlation_id = correlation_id

    def __str__(self) -> str:
        return f"{self.message}\n{self.remediation}".rstrip()

    def as_os_error(self, filename: str | None = None) -> OSError | None:
        """The built-in exception, such as `FileNotFoundError`, if this is the failure of a guest's system call."""
        found = re.fullmatch(r"in the guest: .*: (.*) \(os error (\d+)\)", self.message, re.DOTALL)
        return OSError(int(found[2]), found[1], filename) if found else None


class PermanentError(Error):
    """The request, or something that it needs, is wrong."""


class TransientError(Error):
    """The same request may succeed later."""

    kind = "transient"
    retryable = True


class ConnectionLostError(TransientError):
    """The server's answer did not arrive, so the call may have been done, in whole or in part."""


class ConflictError(Error):
    """The name is taken, or the workspace is in the wrong state."""

    kind = "conflict"


class NotFoundError(Error):
    """Something that was named does not exist."""

    kind = "not_found"


class ResourceExhaustedError(Error):
    """The host or the server has no room now."""

    kind = "resource_exhausted"
    retryable = True


class UnsupportedError(Error):
    """This host or release cannot do it."""

    kind = "unsupported"


class PolicyDeniedError(Error):
    """The token is wrong, or the server's operator does not allow it."""

    kind = "policy_denied"


class CommandError(Exception):
    """From `Result.check`, when a command has failed."""

    def __init__(self, result: Result) -> None:
        super().__init__(result)
        self.result = result

    def __str__(self) -> str:
        # Quoted, since a guest wrote it and a terminal will show it.
        detail = self.result.error or self.result.stderr[-2000:]
        return f"the command ended with {self.result.exit_code} ({self.result.status}): {detail!r}"


_BY_KIND = {error.kind: error for error in Error.__subclasses__()}


def parse_error(text: bytes) -> Error | None:
    """The error that this JSON reports, if it is one of microagent's."""
    try:
        fault = json.loads(text)["error"]
        error = _BY_KIND.get(fault["kind"], Error)(fault["message"], fault["remediation"], fault["correlation_id"])
        error.kind, error.retryable = fault["kind"], fault["retryable"]
    except (ValueError, KeyError, TypeError):
        return None
    return error
