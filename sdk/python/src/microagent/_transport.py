"""HTTP to one server, over connections that are kept between calls."""

from __future__ import annotations

import json
import os
import select
import socket
import time
import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from urllib.parse import urlencode, urlsplit

from . import _interrupt
from ._errors import ConnectionLostError, Error, PermanentError, TransientError, parse_error
from ._results import Json
from ._settings import encode

PIECE_LEN = 256 << 10
_CONNECT_SECONDS = 30
_IDLE_SECONDS = 5
"""Half as long as the server keeps an idle connection, so that no request is sent as it closes one."""


class _UnixConnection(HTTPConnection):
    def __init__(self, path: str) -> None:
        super().__init__("localhost")
        self._path = path

    def connect(self) -> None:
        self.sock = socket.socket(socket.AF_UNIX)
        self.sock.connect(self._path)


class Transport:
    """It can be shared by threads, and goes on working in a forked process."""

    def __init__(self, url: str, token: str) -> None:
        self.url, self._address = url, urlsplit(url)
        if self._address.scheme != "unix" and not (
            self._address.scheme in ("http", "https") and self._address.hostname
        ):
            raise PermanentError(f"{url!r} is not a server's URL", "Give http://HOST:PORT, https://… or unix:PATH.")
        self._prefix = "" if self._address.scheme == "unix" else self._address.path.rstrip("/").removesuffix("/v1")
        self._authorization = f"Bearer {token}"
        self._idle: deque[tuple[HTTPConnection, int, float]] = deque()
        self.close = weakref.finalize(self, _close_all, self._idle)

    def send(
        self,
        method: str,
        path: str,
        fields: Mapping[str, object],
        *,
        upload: bytes | Iterable[bytes] | None = None,
        accept: str = "application/json",
    ) -> Reply:
        """Returns once the server has accepted the call, and raises its refusal otherwise."""
        target, body = f"{self._prefix}/v1{path}", upload
        if method == "POST":
            body = encode(fields)
        elif given := {name: value for name, value in json.loads(encode(fields)).items() if value is not None}:
            target += "?" + urlencode(given, doseq=True)
        content_type = "application/json" if upload is None else "application/octet-stream"
        headers = {"Authorization": self._authorization, "Accept": accept, "Content-Type": content_type}
        reply = Reply(self, self._connection())
        reply.begin(method, target, body, headers)
        return reply

    def keep(self, connection: HTTPConnection) -> None:
        self._idle.append((connection, os.getpid(), time.monotonic()))

    def _connection(self) -> HTTPConnection:
        if not self.close.alive:
            raise PermanentError("this client has been closed", "Make another.")
        with suppress(IndexError):
            while True:
                connection, process, since = self._idle.pop()
                closing = select.poll()
                closing.register(connection.sock, select.POLLIN)
                if process == os.getpid() and time.monotonic() - since < _IDLE_SECONDS and not closing.poll(0):
                    return connection
                connection.close()
        if self._address.scheme == "unix":
            connection = _UnixConnection(self.url.partition(":")[2])
        else:
            kind = HTTPSConnection if self._address.scheme == "https" else HTTPConnection
            connection = kind(self._address.netloc, timeout=_CONNECT_SECONDS)
        try:
            connection.connect()
        except OSError as error:
            connection.close()
            remedy = "Check that `microagent serve http` is running there."
            raise TransientError(f"cannot reach {self.url}: {error}", remedy) from error
        connection.sock.settimeout(None)
        return connection


def _close_all(idle: deque[tuple[HTTPConnection, int, float]]) -> None:
    while idle:
        idle.pop()[0].close()


class Reply:
    """One call. Closing it before its end cancels it."""

    _response: HTTPResponse | None = None
    was_closed = False

    def __init__(self, transport: Transport, connection: HTTPConnection) -> None:
        self._transport = transport
        self._connection: HTTPConnection | None = connection
        self._socket: socket.socket = connection.sock

    def begin(self, method: str, target: str, body: bytes | Iterable[bytes] | None, headers: dict[str, str]) -> None:
        with self._blocking() as connection:
            # A server that refuses a large body does not wait for the rest of it.
            with suppress(BrokenPipeError, ConnectionResetError):
                connection.request(method, target, body, headers)
            self._response = connection.getresponse()
        if (status := self._response.status) != 200:
            with self._blocking():
                text = self._response.read(PIECE_LEN)
            self.abandon()
            stranger = TransientError if status >= 500 else PermanentError
            raise parse_error(text) or stranger(
                f"{self._transport.url} answered {status}: {text[:200]!r}", "Check the URL."
            )

    def json(self) -> Json:
        answer: Json = json.loads(b"".join(self.pieces()))
        return answer

    def pieces(self, *, by_line: bool = False) -> Iterator[bytes]:
        response = self._response
        assert response
        try:
            while self._connection and not response.isclosed():
                with self._blocking():
                    piece = response.readline() if by_line else response.read(PIECE_LEN)
                    if not piece and response.length:
                        raise ConnectionResetError("the answer is cut short")
                yield piece
            if self._connection and self._connection.sock:
                self._transport.keep(self._connection)
                self._connection = None
        finally:
            self.abandon()

    def close(self) -> None:
        """Cancels the call, even while another thread reads or a forked process holds the socket too."""
        self.was_closed = True
        if self._connection:
            with suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)
        self.abandon()

    def abandon(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            connection.close()

    def lost(self, cause: object) -> Error:
        remedy = "Check the server. What was asked may have been done in part."
        return ConnectionLostError(f"the connection to {self._transport.url} broke: {cause}", remedy)

    @contextmanager
    def _blocking(self) -> Iterator[HTTPConnection]:
        interrupt = _interrupt.CURRENT.get()
        try:
            if not self._connection:
                raise ConnectionAbortedError("the call was closed")
            with interrupt.watching(self._socket) if interrupt else nullcontext():
                yield self._connection
        except BaseException as error:
            self.abandon()
            # When another thread closes it, http.client can fail in any way.
            if isinstance(error, Exception if self.was_closed else OSError | HTTPException):
                raise self.lost(error) from error
            raise
