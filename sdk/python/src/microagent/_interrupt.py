"""Lets a cancelled task wake the thread that is making its call. The server then ends that call's command."""

from __future__ import annotations

import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar


class Interrupt:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._has_fired = False
        self._socket: socket.socket | None = None

    def fire(self) -> None:
        with self._lock, suppress(OSError):
            self._has_fired = True
            if self._socket:
                self._socket.shutdown(socket.SHUT_RDWR)

    @contextmanager
    def watching(self, connection: socket.socket) -> Iterator[None]:
        with self._lock:
            if self._has_fired:
                raise ConnectionAbortedError("the call was cancelled")
            self._socket = connection
        try:
            yield
        finally:
            with self._lock:
                self._socket = None


CURRENT: ContextVar[Interrupt | None] = ContextVar("interrupt", default=None)
