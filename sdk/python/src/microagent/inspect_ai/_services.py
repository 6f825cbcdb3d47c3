"""Turns a task's Dockerfile or compose file into the settings of workspaces. What has no equal here is refused."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml
from inspect_ai.util import ComposeConfig, SandboxEnvironmentConfigType, is_dockerfile

from .._errors import PermanentError, UnsupportedError
from .._results import Json

DEFAULT_IMAGE = "python:3.12-bookworm"
"""The image of Inspect's own Docker sandbox."""

SPEC_FILES = ["microagent.yaml", "microagent.yml"]

# A container has no limit on its memory, so the default size would be too small for many tasks.
_DEFAULTS: Json = {"profile": "medium"}

_RENAMED = {
    "image": "image",
    "working_dir": "workdir",
    "user": "user",
    "hostname": "hostname",
    "read_only": "read_only",
    "shm_size": "shm_size",
    "cap_add": "cap_add",
    "cap_drop": "cap_drop",
    "mem_limit": "memory",
    "cpus": "cpus",
}

# A guest has an init and a kernel of its own, is removed at once, and is no more isolated by a runtime.
_ALREADY_MET = {"init", "privileged", "stop_grace_period", "runtime", "expose", "mem_reservation", "memswap_limit"}

_VARIABLE = re.compile(r"\$(?:(\$)|(\w+)|\{(\w+)(?:(:?[-?+])([^{}]*))?\})", re.ASCII)


@dataclass
class Service:
    settings: Json
    build: Json | None = None
    """The arguments of `Client.build`."""
    command: list[str] | None = None
    """What runs for as long as the sample does. If it is empty, that is the image's own command."""
    health_check: Json = field(default_factory=dict)


def read_services(config: SandboxEnvironmentConfigType | None, metadata: Mapping[str, object]) -> dict[str, Service]:
    """The default service comes first. As in Inspect's Docker sandbox, only a compose file gives one a network."""
    offline = _DEFAULTS | {"no_network": True}
    if isinstance(config, ComposeConfig):
        return _from_compose(config.model_dump(by_alias=True, exclude_none=True), Path.cwd(), metadata)
    if not isinstance(config, str):
        return {"default": Service(offline | {"image": DEFAULT_IMAGE})}

    path = Path(config).resolve()
    if is_dockerfile(config):
        build = {"context": path.parent, "file": path}
        return {"default": Service(offline, build, ["tail", "-f", "/dev/null"])}
    if path.name.lower().endswith(tuple(SPEC_FILES)):
        return {"default": Service({"file": path})}
    if path.suffix.lower() in (".yaml", ".yml"):
        return _from_compose(yaml.safe_load(path.read_bytes()), path.parent, metadata)
    return {"default": Service(offline | {"image": config})}


def _from_compose(document: Any, folder: Path, metadata: Mapping[str, object]) -> dict[str, Service]:
    if not (isinstance(document, dict) and document.get("services")):
        raise PermanentError("the compose file has no services", "Add one named default.")
    if (folder / ".env").is_file() and "$" in repr(document):
        raise UnsupportedError("a compose file's variables are not read from .env", "Set them in the environment.")
    variables = {f"SAMPLE_METADATA_{key.replace(' ', '_').upper()}": str(value) for key, value in metadata.items()}
    document = _interpolate(document, {**os.environ, **variables})
    _refuse(document.keys() - {"services", "networks", "version", "name"}, "a compose file")

    given = document["services"]
    names = sorted(given, key=lambda name: (name != "default", not given[name].get("x-default")))
    services = {name: _service(dict(given[name]), folder, document.get("networks") or {}) for name in names}
    if sum(given[name].get("network_mode") != "none" for name in names) > 1:
        remedy = "Give all but one `network_mode: none`, or run them together in one service."
        raise UnsupportedError("a compose file's services cannot share a network, since each is a VM", remedy)
    return services


def _service(given: Json, folder: Path, networks: Json) -> Service:
    settings = _DEFAULTS | {ours: given.pop(theirs) for theirs, ours in _RENAMED.items() if theirs in given}
    service = Service(settings, health_check=given.pop("healthcheck", None) or {})

    deploy = given.pop("deploy", None) or {}
    resources = deploy.pop("resources", None) or {}
    settings |= {name: value for name, value in resources.pop("limits", {}).items() if name in ("cpus", "memory")}
    _refuse([*deploy, *(resources.get("reservations") or {}).keys() - {"cpus", "memory"}], "a service's deploy")
    if "cpus" in settings:
        settings["cpus"] = float(settings["cpus"])
    if "memory" in settings:
        settings["memory"] = _mebibytes(settings["memory"])
    if "user" in settings:
        settings["user"] = str(settings["user"])

    mode, joined = given.pop("network_mode", None), given.pop("networks", None) or ["default"]
    _refuse([f"network_mode: {mode}"] * (mode not in (None, "none", "bridge")), "a service")
    if mode == "none" or all((networks.get(name) or {}).get("internal") for name in joined):
        settings["no_network"] = True

    environment = given.pop("environment", None) or {}
    if isinstance(environment, list):
        environment = dict(entry.split("=", 1) if "=" in entry else (entry, None) for entry in environment)
    values = {name: os.environ.get(name) if value is None else _text(value) for name, value in environment.items()}
    settings["env"] = {name: value for name, value in values.items() if value is not None}
    settings["env_file"] = [folder / path for path in _listed(given.pop("env_file", []))]
    settings["tmpfs"] = _listed(given.pop("tmpfs", []))
    hosts = given.pop("extra_hosts", [])
    settings["add_host"] = [f"{name}:{address}" for name, address in hosts.items()] if isinstance(hosts, dict) else hosts
    settings["volume"] = [_volume(volume, folder) for volume in given.pop("volumes", [])]
    for option in given.pop("security_opt", []):
        _refuse([option] * (option not in ("no-new-privileges", "no-new-privileges:true")), "security_opt")
        settings["no_new_privileges"] = True

    if build := given.pop("build", None):
        build = {"context": build} if isinstance(build, str) else dict(build)
        context = folder / build.pop("context", ".")
        arguments = build.pop("args", {})
        service.build = {
            "context": context,
            "file": context / build.pop("dockerfile", "Dockerfile"),
            "build_arg": {name: _text(value) for name, value in arguments.items()}
            if isinstance(arguments, dict)
            else arguments,
            **{name: build.pop(name) for name in ("target", "no_cache", "pull") if name in build},
        }
        _refuse(build, "a service's build")

    # With a terminal, the image's own command is a shell that only keeps the container up.
    only_idles = given.pop("tty", False) | given.pop("stdin_open", False)
    entrypoint, command = (_words(given.pop(name, None)) for name in ("entrypoint", "command"))
    if entrypoint is not None:
        settings["entrypoint"], command = "", entrypoint + (command or [])
    service.command = command or (None if only_idles or entrypoint is not None else [])
    _refuse(given.keys() - _ALREADY_MET, "a service")
    return service


def _refuse(keys: Any, place: str) -> None:
    if found := sorted(str(key) for key in keys if not str(key).startswith("x-")):
        raise UnsupportedError(f"microagent does not support `{found[0]}` in {place}", "Leave it out.")


def _volume(volume: str | Json, folder: Path) -> str:
    """A folder is copied in, so only one that is read-only behaves as it would in a container."""
    if isinstance(volume, dict):
        volume = f"{volume.get('source')}:{volume.get('target')}:{'ro' if volume.get('read_only') else 'rw'}"
    source, _, rest = volume.partition(":")
    _refuse([volume] * (not (source.startswith((".", "/")) and rest.endswith(":ro"))), "volumes, unless it ends in :ro")
    return f"{(folder / source).resolve()}:{rest}"


def _mebibytes(size: int | str) -> int:
    found = re.fullmatch(r"([\d.]+)\s*([kmg]?)i?b?", str(size).strip().lower())
    if not found:
        raise PermanentError(f"{size!r} is not a size of memory", "Give one such as 512m or 2g.")
    return round(float(found[1]) * 1024 ** " kmg".index(found[2] or " ")) >> 20


def _listed(value: str | list[str]) -> list[str]:
    return [value] if isinstance(value, str) else value


def _words(command: str | list[object] | None) -> list[str] | None:
    if command is None:
        return None
    return shlex.split(command) if isinstance(command, str) else [_text(word) for word in command]


def _text(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def _interpolate(value: Any, variables: Mapping[str, str]) -> Any:
    def replace(found: re.Match[str]) -> str:
        dollar, plain, braced, operator, word = found.groups()
        if dollar:
            return "$"
        text = variables.get(plain or braced)
        is_set = bool(text) if (operator or "").startswith(":") else text is not None
        match (operator or "").lstrip(":"), is_set:
            case "?", False:
                raise PermanentError(f"the compose file needs the variable {braced}: {word}", "Set it.")
            case ("-", False) | ("+", True):
                return str(word)
        return text or ""

    if isinstance(value, dict):
        return {key: _interpolate(item, variables) for key, item in value.items()}
    if isinstance(value, list):
        return [_interpolate(item, variables) for item in value]
    if isinstance(value, str) and "${" in _VARIABLE.sub("", value):
        raise UnsupportedError(f"cannot expand the variables in {value!r}", "Write them with none inside another.")
    return _VARIABLE.sub(replace, value) if isinstance(value, str) else value
