"""Turns a task's Dockerfile or compose file into the settings of workspaces. What has no equal here is refused."""

from __future__ import annotations

import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from inspect_ai.util import ComposeConfig, SandboxEnvironmentConfigType, is_dockerfile

from .._errors import PermanentError, UnsupportedError
from .._results import Json
from ._compose_file import interpolate, load, read_variables, variables_for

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

_SHELLS = ("sh", "bash")
_UNPACKED_OR_ATTACHED = (".tar", ".tar.gz", ".tgz", ".tar.zst", ".ext4", ".img")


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
        return _from_compose(load(path), path.parent, metadata)
    return {"default": Service(offline | {"image": config})}


def _from_compose(document: Any, folder: Path, metadata: Mapping[str, object]) -> dict[str, Service]:
    if not (isinstance(document, dict) and document.get("services")):
        raise PermanentError("the compose file has no services", "Add one named default.")
    variables = variables_for(folder, metadata)
    document = interpolate(document, variables)
    _refuse(document.keys() - {"services", "networks", "version", "name"}, "a compose file")

    given = document["services"]
    names = sorted(given, key=lambda name: (not given[name].get("x-default"), name != "default"))
    if len(names) > 1 and not (names[0] == "default" or given[names[0]].get("x-default")):
        raise PermanentError("the compose file has no default service", "Name one default, or give it x-default: true.")
    networks = {"default": None} | (document.get("networks") or {})
    services = {name: _service(dict(given[name]), folder, networks, variables) for name in names}
    if sum(given[name].get("network_mode") != "none" for name in names) > 1:
        remedy = "Give all but one `network_mode: none`, or run them together in one service."
        raise UnsupportedError("a compose file's services cannot share a network, since each is a VM", remedy)
    return services


def _service(given: Json, folder: Path, networks: Json, variables: Mapping[str, str]) -> Service:
    settings = _DEFAULTS | {ours: given.pop(theirs) for theirs, ours in _RENAMED.items() if theirs in given}
    service = Service(settings, health_check=given.pop("healthcheck", None) or {})

    deploy = given.pop("deploy", None) or {}
    resources = deploy.pop("resources", None) or {}
    limits, reservations = (resources.get(name) or {} for name in ("limits", "reservations"))
    _refuse([*deploy, *(limits | reservations).keys() - {"cpus", "memory"}], "a service's deploy")
    settings |= limits
    if service.health_check and not (service.health_check.get("test") or service.health_check.get("disable")):
        raise UnsupportedError("an image's own HEALTHCHECK is not run", "Give the healthcheck a test.")
    if given.get("x-local"):
        settings["pull"] = "never"
    if "cpus" in settings:
        settings["cpus"] = float(settings["cpus"])
    if "memory" in settings:
        settings["memory"] = _mebibytes(settings["memory"])
    if "user" in settings:
        settings["user"] = str(settings["user"])

    mode, joined = given.pop("network_mode", None), given.pop("networks", None) or ["default"]
    _refuse([f"network_mode: {mode}"] * (mode not in (None, "none", "bridge")), "a service")
    joined = dict.fromkeys(joined) if isinstance(joined, list) else joined
    are_internal = [_is_internal(name, options, networks) for name, options in joined.items()]
    if mode == "none" or all(are_internal):
        settings["no_network"] = True

    settings["env"] = {}
    for path in _listed(given.pop("env_file", [])):
        _refuse([] if isinstance(path, str) else path, "env_file")
        settings["env"] |= read_variables(folder / path)
    settings["env"] |= _pairs(given.pop("environment", None) or {}, variables)
    settings["tmpfs"] = _listed(given.pop("tmpfs", []))
    hosts = given.pop("extra_hosts", [])
    settings["add_host"] = (
        [f"{name}:{address}" for name, address in hosts.items()] if isinstance(hosts, dict) else hosts
    )
    settings["include"] = ["*"] * bool(given.get("volumes"))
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
            "build_arg": _pairs(arguments, variables),
            **{name: build.pop(name) for name in ("target", "no_cache", "pull") if name in build},
        }
        _refuse(build, "a service's build")

    # With a terminal, the image's own command or a bare shell only keeps the container up.
    only_idles = given.pop("tty", False) | given.pop("stdin_open", False)
    entrypoint, command = (_words(given.pop(name, None)) for name in ("entrypoint", "command"))
    if entrypoint is not None:
        settings["entrypoint"], command = "", entrypoint + (command or [])
    if only_idles and command and len(command) == 1 and Path(command[0]).name in _SHELLS:
        command = None
    service.command = command or (None if only_idles or entrypoint is not None else [])
    _refuse(given.keys() - _ALREADY_MET, "a service")
    return service


def _is_internal(name: str, options: object, networks: Json) -> bool:
    if name not in networks:
        raise PermanentError(f"the network {name!r} is not in the compose file", "Add it under networks.")
    network = networks[name] or {}
    _refuse([key for key in network if key not in ("internal", "name") and network[key] != "bridge"], "a network")
    _refuse(options or [], "a service's networks")
    return network.get("internal") in (True, "true", "yes", "on")


def _pairs(given: Json | list[str], variables: Mapping[str, str]) -> dict[str, str]:
    """A name with no value takes it from `variables`, or is left out."""
    if isinstance(given, list):
        given = {name: value if equals else None for name, equals, value in (text.partition("=") for text in given)}
    values = {name: variables.get(name) if value is None else _text(value) for name, value in given.items()}
    return {name: value for name, value in values.items() if value is not None}


def _refuse(keys: Any, place: str) -> None:
    if found := sorted(str(key) for key in keys if not str(key).startswith("x-")):
        raise UnsupportedError(f"microagent does not support `{found[0]}` in {place}", "Leave it out.")


def _volume(volume: str | Json, folder: Path) -> str:
    """A folder is copied in, so only one that is read-only behaves as it would in a container."""
    if isinstance(volume, dict):
        volume = f"{volume.get('source')}:{volume.get('target')}:{'ro' if volume.get('read_only') else 'rw'}"
    source, _, rest = volume.partition(":")
    _refuse([volume] * (not (source.startswith((".", "/")) and rest.endswith(":ro"))), "volumes, unless it ends in :ro")
    _refuse([volume] * source.lower().endswith(_UNPACKED_OR_ATTACHED), "volumes, as an archive or a disk")
    return f"{(folder / source).resolve()}:{rest}"


def _mebibytes(size: int | str) -> int:
    found = re.fullmatch(r"([\d.]+)\s*([kmg]?)i?b?", str(size).strip().lower())
    if not found:
        raise PermanentError(f"{size!r} is not a size of memory", "Give one such as 512m or 2g.")
    return round(float(found[1]) * (1 << 10 * " kmg".index(found[2] or " "))) >> 20


def _listed(value: str | list[str]) -> list[str]:
    return [value] if isinstance(value, str) else value


def _words(command: str | list[object] | None) -> list[str] | None:
    if command is None:
        return None
    return shlex.split(command) if isinstance(command, str) else [_text(word) for word in command]


def _text(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)
