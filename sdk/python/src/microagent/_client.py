"""A server, and what can be asked of it without a workspace."""

from __future__ import annotations

import functools
import os
import pathlib
import threading
from collections.abc import Mapping
from typing import TYPE_CHECKING

from ._errors import PermanentError
from ._results import Json, Result, parse_result
from ._server import OWNER_LABEL, PrivateServer
from ._settings import BuildSettings, Command, Path, RunSettings, with_command
from ._stream import Stream
from ._transport import Transport

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Client:
    """A connection to `microagent serve http`, which threads can share.

    With a `url`, it needs a `token`, a `token_file` or `MICROAGENT_TOKEN`. With none, it starts a private server from
    `program`, `MICROAGENT_PROGRAM` or the PATH. That has your own rights, folder and environment, as they are now.
    """

    def __init__(
        self,
        url: str | None = None,
        *,
        token: str | None = None,
        token_file: Path | None = None,
        program: Path | None = None,
        state_dir: Path | None = None,
    ) -> None:
        self._server: PrivateServer | None = None
        if url is None:
            if token or token_file:
                raise PermanentError("a token was given with no url", "Give the server's url too.")
            self._server = PrivateServer(program, state_dir)
            self._transport = Transport(self._server.url, self._server.token)
        elif program or state_dir:
            raise PermanentError("program and state_dir are for a private server", "Give them, or a url.")
        else:
            self._transport = Transport(url.strip(), _token(token, token_file))

    def run(self, image: str | None, command: Command | None = None, **settings: Unpack[RunSettings]) -> Result:
        """Runs one command, or the image's own, in a new guest. `image` is None with `from_snapshot`."""
        fields = self._claim(with_command(command, "exec", settings), keep=True)
        return parse_result(self.request("POST", "/run", image=image, **fields))

    def stream(self, image: str | None, command: Command | None = None, **settings: Unpack[RunSettings]) -> Stream:
        """The same as `run`, with its output as it comes."""
        return self._stream("/run", {"image": image, **self._claim(with_command(command, "exec", settings), keep=True)})

    def workspaces(self, label: Mapping[str, str] | None = None) -> list[Json]:
        """The name, state and labels of each workspace, or of those that have these labels."""
        filters = [f"label={key}={value}" for key, value in (label or {}).items()]
        return list(self.request("GET", "/workspaces", filter=filters)["workspaces"])

    def images(self) -> list[Json]:
        return list(self.request("GET", "/images")["images"])

    def pull(self, image: str) -> Json:
        """Fetches an image, or brings its tag up to date. A missing one is fetched when it is first used."""
        return dict(self.request("POST", "/images", image=image)["images"][0])

    def build(self, context: Path, tag: str | None = None, **settings: Unpack[BuildSettings]) -> Json:
        """Builds an image from the Dockerfile in a folder of the server's host. Its `image_ref` names it."""
        return dict(self.request("POST", "/builds", context=context, tag=[tag] if tag else [], **settings)["images"][0])

    def ssh_config(self, name: str | None = None, *, forward_agent: bool = False, remote_forward: bool = False) -> str:
        """A stanza with which ssh, scp and editors on the server's host reach `NAME.microagent`."""
        fields = {"name": name, "forward_agent": forward_agent, "remote_forward": remote_forward}
        return str(self.request("GET", "/ssh-config", **fields)["config"])

    def request(self, method: str, path: str, /, **fields: object) -> Json:
        """Calls any route that answers with JSON. `path` is what follows `/v1`."""
        return self._transport.send(method.upper(), path, fields).json()

    def close(self) -> None:
        """Ends a private server, and deletes the workspaces that were made through it without `keep`.
        One that has unsynced work is halted and kept, unless it was given `rm`."""
        self._transport.close()
        if self._server:
            self._server.close()
            for _, name in list(_owners):
                self._release(name)

    def __enter__(self) -> Client:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _stream(self, path: str, fields: Json) -> Stream:
        return Stream(self._transport.send("POST", path, fields, accept="text/event-stream"), self)

    def _claim(self, settings: Mapping[str, object], keep: bool, *, rm: bool = False, inherits: bool = False) -> Json:
        """Labels what these settings will make. One that is not ours must not inherit a parent's owner."""
        if keep and rm:
            raise PermanentError("both keep and rm were given", "Give one or the other.")
        fields: Json = {**settings}
        owner = self._server.owner(rm=rm) if self._server and not keep else None
        if owner or inherits or fields.get("from_snapshot"):
            fields["label"] = {**(fields.get("label") or {}), OWNER_LABEL: owner or "none"}
        return fields

    def _hold(self, name: str) -> None:
        if self._server:
            _owners[self._server.id, name] = self

    def _release(self, name: str) -> None:
        if self._server:
            _owners.pop((self._server.id, name), None)


_owners: dict[tuple[str, str], Client] = {}
"""Keeps each private server for as long as its end would delete a workspace, which may be known only by name."""


def _token(token: str | None, file: Path | None) -> str:
    if token is None:
        token = pathlib.Path(file).expanduser().read_text("utf-8-sig") if file else os.environ.get("MICROAGENT_TOKEN")
    token = (token or "").strip()
    if not (token and token.isascii() and token.isprintable()):
        remedy = "Give token, token_file or MICROAGENT_TOKEN, with the one line of the server's --token-file."
        raise PermanentError("the server's token is missing or malformed", remedy)
    return token


_starting = threading.Lock()
os.register_at_fork(before=_starting.acquire, after_in_parent=_starting.release, after_in_child=_starting.release)


def default_client() -> Client:
    """The private server that workspaces share. Paths and secrets are read by it, so there is a new one whenever
    this program's folder or environment has changed. An old one ends with its last workspace."""
    with _starting:
        return _client_for(os.getpid(), os.getcwd(), frozenset(os.environ.items()))


@functools.lru_cache(maxsize=1)
def _client_for(*_circumstances: object) -> Client:
    return Client()
