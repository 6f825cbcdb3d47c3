"""Starts the workspace of one service."""

from __future__ import annotations

import re
import time

from .._client import Client
from .._errors import PermanentError
from .._results import Json
from .._workspace import Workspace, _new_name
from ._services import Service

LABEL = "microagent.inspect"

_SECONDS = {"h": 3600.0, "m": 60.0, "s": 1.0, "ms": 0.001}
_HEALTH_INTERVAL = 0.5


def launch(client: Client, service: Service, task_name: str) -> Workspace:
    """A build with nothing to do boots no guest, so each sample can ask for it."""
    settings: Json = service.settings | {"name": _new_name({}), "label": {LABEL: task_name[:1000]}}
    if service.build:
        settings["image"] = client.build(**service.build)["image_ref"]
    if service.command is None:
        workspace = Workspace(client=client, rm=True, **settings)
    else:
        client.request("POST", "/run/detached", argv=service.command, **client._claim(settings, False, rm=True))
        workspace = Workspace._handle(client, settings["name"], keep=False, rm=True)
    try:
        _await_health(workspace, service.health_check)
    except BaseException:
        workspace._discard()
        raise
    return workspace


def _await_health(workspace: Workspace, check: Json) -> None:
    """Gives it as long as Docker would, and asks more often."""
    test = check.get("test") or ["NONE"]
    kind, *words = ["CMD-SHELL", test] if isinstance(test, str) else test
    if kind == "NONE" or check.get("disable"):
        return
    interval, timeout = (_seconds(check.get(name, "30s")) for name in ("interval", "timeout"))
    deadline = time.monotonic() + _seconds(check.get("start_period", "")) + (check.get("retries", 3) + 1) * interval
    while not (result := workspace.exec(words[0] if kind == "CMD-SHELL" else words, timeout=timeout)).ok:
        if time.monotonic() > deadline:
            message = f"the service never passed its healthcheck: {(result.stdout + result.stderr)[-2000:]!r}"
            raise PermanentError(message, "Check its command, or raise start_period.")
        time.sleep(_HEALTH_INTERVAL)


def _seconds(duration: str) -> float:
    return sum(float(count) * _SECONDS[unit] for count, unit in re.findall(r"([\d.]+)(ms|[hms])", duration))
