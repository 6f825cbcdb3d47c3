"""Keyword arguments. Each is the flag of the same name, which `microagent VERB --help` describes."""

from __future__ import annotations

import json
import os
from base64 import b64encode
from collections.abc import Mapping, Sequence
from typing import Literal, TypedDict

from ._results import Json, Snapshot

Path = str | os.PathLike[str]
Command = str | Sequence[Path]
"""A line for the workspace's shell, or a program and its arguments."""
Texts = list[str] | tuple[str, ...]
Paths = list[str] | list[Path] | tuple[Path, ...]
Quantity = float | str
"""Seconds or MiB, or text with a unit such as `500ms` or `2g`."""


class _Shared(TypedDict, total=False):
    env: Mapping[str, str] | None
    env_file: Paths
    id: str
    role: str
    purpose: str
    correlation_id: str
    reason: str
    idempotency_key: str


class _Streams(TypedDict, total=False):
    stdin: str | bytes | None
    tty: bool
    timeout: Quantity | None
    output_limit_bytes_stdout: int
    output_limit_bytes_stderr: int


class _Inherited(_Shared, total=False):
    label: Mapping[str, str]
    egress_allow: Texts
    egress_deny: Texts
    egress_lock_allowlist: bool
    egress_only: Texts
    secret: Texts
    secret_host: Texts
    secret_deliver: Texts
    secret_prefix: Texts


class ExecSettings(_Shared, _Streams, total=False):
    """For a command in a workspace."""

    cwd: Path | None
    user: str
    detach: bool
    interactive: bool


class JobSettings(_Shared, total=False):
    """For a command in the background."""

    cwd: Path | None
    user: str
    tty: bool
    timeout: Quantity | None
    interactive: bool


class PushSettings(TypedDict, total=False):
    """For bringing the host's changes in. `ours` settles each conflict with the host's version."""

    ours: bool
    theirs: bool
    allow_branch_change: bool


class ImportSettings(TypedDict, total=False):
    """For a workspace from an exported file. It loses whatever of the host these do not allow."""

    name: str
    label: Mapping[str, str]
    trust: bool
    allow_path: Paths
    allow_secret: Texts
    secret_host: Texts
    secret_deliver: Texts
    egress_allow: Texts
    allow_publish: Texts


class ForkSettings(_Inherited, total=False):
    """What the children of a fork do not inherit."""

    include_secrets: bool


class Settings(_Inherited, total=False):
    """For a new workspace."""

    name: str
    from_snapshot: Snapshot | str
    file: Path
    pull: Literal["missing", "always", "never"]
    cold: bool
    build: Path | Mapping[str, object]
    rootfs: Path
    copy: Texts
    setup: Texts
    setup_file: Paths
    exec: str
    service: str
    image_command: bool
    docker: bool
    entrypoint: str
    shell: str
    user: str
    workdir: Path
    hostname: str
    restart: Literal["never", "on-failure", "always"]
    health: str | Mapping[str, object]
    ttl: Quantity
    idle_suspend: Quantity
    volume: Texts
    exclude: Texts
    include: Texts
    disk: Texts
    bundle: Texts
    tmpfs: Texts
    shm_size: int | str
    add_host: Texts
    artifact: Mapping[str, str]
    network: str
    no_network: bool
    publish: Texts
    dns: Texts
    ca_cert: Paths
    vsock: Texts
    mediation: str
    mediation_optional: bool
    security: Literal["restrictive", "moderate", "permissive"]
    read_only: bool
    cap_drop: Texts
    cap_add: Texts
    no_new_privileges: bool
    profile: Literal["tiny", "small", "medium", "large"]
    memory: int | str
    cpus: float
    size_mib: int | str
    stop_signal: str
    kernel: Path
    device: Texts
    trace_devices: Path


class RunSettings(Settings, _Streams, total=False):
    """For one command in a new guest."""

    keep: bool
    rm: bool
    sync: bool
    artifacts_dir: Path


class BuildSettings(TypedDict, total=False):
    """For an image that is built from a Dockerfile."""

    file: Path
    build_arg: Mapping[str, str]
    target: str
    secret: Texts
    no_cache: bool
    pull: bool
    network: str
    egress_allow: Texts
    egress_deny: Texts
    egress_lock_allowlist: bool
    egress_only: Texts
    dns: Texts
    ca_cert: Paths
    memory: int | str
    cpus: float
    idempotency_key: str


def with_command(command: Command | None, line_field: str, settings: Mapping[str, object]) -> Json:
    fields: Json = {**settings}
    if command is not None:
        fields[line_field if isinstance(command, str) else "argv"] = command
    if isinstance(fields.get("stdin"), bytes | bytearray):
        fields["stdin_base64"] = b64encode(fields.pop("stdin")).decode()
    return fields


def encode(fields: Mapping[str, object]) -> bytes:
    return json.dumps(fields, default=_plain, ensure_ascii=False).encode()


def _plain(value: object) -> object:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Snapshot):
        return str(value)
    raise TypeError(f"a setting cannot be of type {type(value).__name__}")
