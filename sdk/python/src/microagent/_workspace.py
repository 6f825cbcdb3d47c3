"""One workspace, and its verbs."""

from __future__ import annotations

import contextvars
import hashlib
import logging
import os
import pathlib
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING
from urllib.parse import quote

from . import _copy
from ._client import Client, default_client
from ._errors import ConflictError, Error, NotFoundError, PermanentError, UnsupportedError
from ._job import Job
from ._results import FileEntry, Json, Result, Snapshot, parse_entry, parse_result, parse_snapshot
from ._settings import (
    Command,
    ExecSettings,
    ForkSettings,
    ImportSettings,
    JobSettings,
    Path,
    PushSettings,
    Settings,
    with_command,
)
from ._stream import Stream
from ._transport import Reply
from ._watch import Watch

if TYPE_CHECKING:
    from typing_extensions import Unpack

_USUAL_FILE_LIMIT = 64 << 20

_log = logging.getLogger("microagent")


def _new_name(settings: Mapping[str, object], place: int = 0) -> str:
    """A call that is repeated with one `idempotency_key` must ask for the same names."""
    seed = f"{settings.get('idempotency_key') or secrets.token_hex()} {place}"
    return f"py-{hashlib.sha256(seed.encode()).hexdigest()[:12]}"


def _chosen(paths: Sequence[Path] | None) -> Sequence[Path] | None:
    """The server takes no paths to mean all of them, which a filter that matched nothing did not intend."""
    if paths is not None and not paths:
        raise PermanentError("paths is empty", "Leave it out to mean every change.")
    return paths


class Workspace:
    """A Linux microVM with a disk of its own, which is created and started at once.

    Unless `keep` is true, it is deleted at the end of its `with` block, or else when its private server ends. One that
    has unsynced changes or unfetched commits is halted and kept instead, with a warning, unless `rm` is true. One that
    has been quarantined is evidence, and stays.
    """

    def __init__(
        self,
        image: str | None = None,
        *,
        client: Client | None = None,
        keep: bool = False,
        rm: bool = False,
        **settings: Unpack[Settings],
    ) -> None:
        client, key = client or default_client(), settings.get("idempotency_key")
        fields = {"image": image, **client._claim(settings, keep, rm=rm)}
        if not (fields.get("name") or fields.get("file")):
            fields["name"] = _new_name(settings)
        self._adopt(client, client.request("POST", "/workspaces", **fields)["name"], keep, rm)
        try:
            self._post("start", idempotency_key=key and f"{key} start")
        except BaseException:
            self._discard()
            raise

    @classmethod
    def open(cls, name: str, *, client: Client | None = None) -> Workspace:
        """One that exists already, in whatever state it is. A `with` block does not delete it."""
        workspace = cls._handle(client or default_client(), name, keep=True)
        workspace.status()
        return workspace

    @classmethod
    def import_file(
        cls,
        file: Path,
        *,
        client: Client | None = None,
        keep: bool = False,
        rm: bool = False,
        **settings: Unpack[ImportSettings],
    ) -> Workspace:
        """One from a file that `export` wrote, on the server's host. It is not started: one that has memory is
        suspended, and wakes when it is used. A setting that it loses is a warning."""
        client = client or default_client()
        answer = client.request("POST", "/import", file=file, **client._claim(settings, keep, rm=rm, inherits=True))
        return cls._handle(client, answer["name"], keep=keep, rm=rm)

    def __enter__(self) -> Workspace:
        return self

    def __exit__(self, *_: object) -> None:
        if not self._keep:
            self._delete_or_keep()

    def __repr__(self) -> str:
        return f"<Workspace {self.name}>"

    # Commands

    def exec(self, command: Command, **settings: Unpack[ExecSettings]) -> Result:
        """Runs a shell line, or a list of a program and its arguments. One that fails is still a result."""
        return parse_result(self._post("exec", **with_command(command, "command", settings)))

    def stream(self, command: Command, **settings: Unpack[ExecSettings]) -> Stream:
        """The same as `exec`, with its output as it comes."""
        return self.client._stream(self._route("exec"), with_command(command, "command", settings))

    def spawn(self, command: Command, **settings: Unpack[JobSettings]) -> Job:
        """Starts a command in the background. It raises `CommandError` if that cannot start."""
        result = parse_result(self._post("exec", detach=True, **with_command(command, "command", settings))).check()
        if result.id is None:
            raise UnsupportedError("its init is from a release that has no jobs", "Halt it, and start it again.")
        return self.job(result.id)

    def job(self, id: str) -> Job:
        return Job(self.client, self._route(), id)

    def jobs(self) -> list[Json]:
        """The `id`, `command` and `status` of each job, oldest first."""
        return list(self._get("jobs")["jobs"])

    # Ports and secrets

    def add_port(self, port: int | str) -> int:
        """Publishes `[HOST:]HOSTPORT:GUESTPORT`, or a guest's port on any free one. Returns the host's port."""
        return int(self._post("ports", port=f"0:{port}" if isinstance(port, int) else port)["hostPort"])

    def remove_port(self, host_port: int | str) -> None:
        self.client.request("DELETE", self._route("ports"), port=str(host_port))

    def ports(self) -> Json:
        """What is `published`, and what is `listening` in the guest."""
        return self._get("ports")

    def refresh_secrets(self, *names: str) -> None:
        """Has the server read these secrets, or all, from their sources again."""
        self.client.request("POST", self._route("secrets", "refresh"), secrets=names)

    # Files. These work whether or not it is running. A relative path starts from its working directory.

    def write(self, path: Path, data: str | bytes, *, mode: int | None = None, user: str | None = None) -> None:
        """Makes or replaces a file, whole or not at all, and any missing folders. With `user`, or "" for its own, a
        running workspace's file is written in place, with that user's permissions."""
        self._put(path, data.encode() if isinstance(data, str) else data, mode, user=user)

    def read_bytes(self, path: Path, *, limit: int = _USUAL_FILE_LIMIT, user: str | None = None) -> bytes:
        """A file's contents. The guest chooses how long that is, so it is an error if it is over `limit` bytes.
        `user` is as for `write`."""
        data = b"".join(self._get_file(path, limit + 1, user).pieces())
        if len(data) > limit:
            raise PermanentError(f"{str(path)!r} is over {limit} bytes", "Raise limit, or use download().")
        return data

    def read_text(
        self, path: Path, *, encoding: str = "utf-8", errors: str = "strict", limit: int = _USUAL_FILE_LIMIT
    ) -> str:
        return self.read_bytes(path, limit=limit).decode(encoding, errors)

    def upload(self, source: Path, path: Path) -> None:
        """Streams a file or a folder of this machine in, with its permissions. Folders are merged."""
        _copy.upload(self, pathlib.Path(source), os.fspath(path))

    def download(self, path: Path, target: Path, *, limit: int = 100_000, max_bytes: int | None = None) -> None:
        """Streams a file, or a folder of up to `limit` entries, out to this machine. Folders are merged, and a file
        is replaced only once it has all arrived. It is an error if the files come to over `max_bytes`, which for a
        folder defaults to four times the workspace's disk and memory."""
        _copy.Download(self, limit, max_bytes).run(os.fspath(path), pathlib.Path(target))

    def list_files(self, path: Path, *, limit: int = 100_000) -> list[FileEntry]:
        """What is in a folder, by name. It is an error if that is over `limit` entries."""
        entries: list[FileEntry] = []
        while True:
            page = self._get("listing", path=path, offset=len(entries), limit=limit)
            entries += map(parse_entry, page["entries"])
            if max(page["total"], len(entries)) > limit:
                raise PermanentError(f"{str(path)!r} has over {limit} entries", "Raise limit.")
            if not (page["truncated"] and page["entries"]):
                return entries

    def diff(self, paths: Sequence[Path] | None = None, *, patch: bool = False) -> Json:
        """What it has changed in the folders that `volume` copied in."""
        return self._get("diff", paths=_chosen(paths), patch=patch)

    def sync(
        self,
        paths: Sequence[Path] | None = None,
        *,
        expect: str | None = None,
        dry_run: bool = False,
        commits: bool = False,
        **settings: Unpack[PushSettings],
    ) -> Json:
        """Makes those changes on the host, and with `commits` brings its commits as a branch. A conflict is left
        alone, and `ok` is then false."""
        return self._post("sync", paths=_chosen(paths), expect=expect, dry_run=dry_run, commits=commits, **settings)

    def push(
        self, paths: Sequence[Path] | None = None, *, dry_run: bool = False, **settings: Unpack[PushSettings]
    ) -> Json:
        """Brings the host's edits and commits in. A conflict is left alone, and `ok` is then false."""
        return self._post("push", paths=_chosen(paths), dry_run=dry_run, **settings)

    def watch(
        self,
        paths: Sequence[Path] | None = None,
        *,
        on_push: Callable[[Json], object] | None = None,
        **settings: Unpack[PushSettings],
    ) -> Watch:
        """Pushes now, and then whenever a file is saved. `on_push` is given each result, on another thread."""
        fields = {"paths": _chosen(paths), "watch": True, **settings}
        return Watch(self.client._stream(self._route("push"), fields), on_push)

    def bundle(self, target: Path, folder: Path | None = None) -> int:
        """Writes the commits that were made in a copied folder as a git bundle, and returns how many there are."""
        return int(self._post("bundle", bundle=target, folder=folder)["commits"])

    # Copies

    def fork(
        self, name: str | None = None, *, keep: bool = False, rm: bool = False, **settings: Unpack[ForkSettings]
    ) -> Workspace:
        """A running copy of it as it is now, which owes nothing to it afterwards."""
        return self._fork([name or _new_name(settings)], keep, rm, settings)[0]

    def forks(
        self, count: int, *, keep: bool = False, rm: bool = False, **settings: Unpack[ForkSettings]
    ) -> list[Workspace]:
        """Up to 256 copies, all of one moment."""
        return self._fork([_new_name(settings, place) for place in range(count)], keep, rm, settings)

    def snapshot(self, tag: str | None = None, *, include_secrets: bool = False) -> Snapshot:
        return parse_snapshot(self._post("snapshots", tag=tag, include_secrets=include_secrets))

    def snapshots(self) -> list[Snapshot]:
        return [parse_snapshot(snapshot) for snapshot in self._get("snapshots")["snapshots"]]

    def delete_snapshot(self, snapshot: Snapshot | str) -> None:
        self.client.request("DELETE", self._route("snapshots", self._tag(snapshot)))

    def restore(self, snapshot: Snapshot | str, *, force: bool = False) -> None:
        """Goes back to one of its snapshots, and loses all that has changed since. Unsynced changes or unfetched
        commits raise `ConflictError`, unless `force` is true."""
        tag = self._tag(snapshot)
        if all(known.tag != tag for known in self.snapshots()):
            raise NotFoundError(f"{self.name} has no snapshot tagged {tag!r}", "See snapshots().")
        if force:
            self.kill()
        else:
            # Asking first leaves it running if it is refused. After a halt, `start` sees any edit made meanwhile.
            self.client.request("DELETE", self._route(), dry_run=True)
            self.halt()
        self._post("start", from_snapshot=tag, force=force)

    def export(self, file: Path, snapshot: Snapshot | str | None = None) -> Json:
        """Writes it, or one of its snapshots, to one file on the server's host."""
        name = self.name if snapshot is None else f"{self.name}:{self._tag(snapshot)}"
        return self.client.request("POST", f"/workspaces/{quote(name, safe='')}/export", output=file)

    # State

    def status(self) -> Json:
        return self.client.request("GET", self._route())

    def logs(self) -> str:
        """The last 10 MiB of its console, and of the output of its own command."""
        return str(self._get("logs")["logs"])

    def start(self, *, no_command: bool = False) -> None:
        """With `no_command`, its own command or service is not run, so that it can be repaired."""
        self._post("start", no_command=no_command)

    def halt(self) -> None:
        """Shuts it down. Its disk is kept."""
        self._post("halt")

    def kill(self) -> None:
        """Cuts its power. Writes that it had not synced are lost."""
        self._post("kill")

    def pause(self) -> None:
        self._post("pause")

    def resume(self) -> None:
        self._post("resume")

    def suspend(self, *, include_secrets: bool = False) -> None:
        """Saves its memory and ends its VM. Its next use wakes it, with its programs running."""
        self._post("suspend", include_secrets=include_secrets)

    def delete(self, *, force: bool = False) -> None:
        """Removes it, with its disk and its snapshots. Unsynced changes or unfetched commits raise `ConflictError`,
        unless `force` is true."""
        self.client.request("DELETE", self._route(), force=force)
        self.client._release(self.name)

    @classmethod
    def _handle(cls, client: Client, name: str, *, keep: bool, rm: bool = False) -> Workspace:
        workspace = cls.__new__(cls)
        workspace._adopt(client, name, keep, rm)
        return workspace

    def _adopt(self, client: Client, name: str, keep: bool, rm: bool) -> None:
        self.client, self.name, self._keep, self._rm = client, name, keep, rm
        if not keep:
            client._hold(name)

    def _delete_or_keep(self) -> None:
        """Deletes it, unless that would lose work that its caller did not give up, or evidence."""
        with suppress(NotFoundError):
            if self.status()["state"] == "quarantined":
                return
            try:
                self.delete(force=self._rm)
            except ConflictError as refusal:
                _log.warning("kept the workspace %s: %s. %s", self.name, refusal.message, refusal.remediation)
                self.halt()

    def _discard(self) -> None:
        """For one that its caller will never get. In a context of its own, a cancelled call can still do this."""
        with suppress(Error):
            contextvars.Context().run(self._delete_or_keep)

    def _route(self, *parts: str) -> str:
        return "/workspaces/" + "/".join(quote(part, safe="") for part in (self.name, *parts))

    def _post(self, verb: str, /, **fields: object) -> Json:
        return self.client.request("POST", self._route(verb), **fields)

    def _get(self, verb: str, /, **fields: object) -> Json:
        return self.client.request("GET", self._route(verb), **fields)

    def _put(self, path: Path, data: bytes | Iterator[bytes], mode: int | None, **more: object) -> None:
        fields = {"path": path, "mode": None if mode is None else f"{mode:o}", **more}
        self.client._transport.send("PUT", self._route("files"), fields, upload=data).json()

    def _get_file(self, path: Path, limit: int | None, user: str | None = None) -> Reply:
        fields = {"path": path, "limit": limit, "user": user}
        return self.client._transport.send("GET", self._route("files"), fields, accept="*/*")

    def _fork(self, names: list[str], keep: bool, rm: bool, settings: Mapping[str, object]) -> list[Workspace]:
        self._post("fork", targets=names, **self.client._claim(settings, keep, rm=rm, inherits=True))
        return [self._handle(self.client, name, keep=keep, rm=rm) for name in names]

    def _tag(self, snapshot: Snapshot | str) -> str:
        if isinstance(snapshot, Snapshot) and snapshot.workspace != self.name:
            raise PermanentError(
                f"{snapshot} is not a snapshot of {self.name}", "Give it to a new one, as from_snapshot."
            )
        return snapshot if isinstance(snapshot, str) else snapshot.tag
