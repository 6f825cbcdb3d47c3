"""Pushing the host's edits as they are saved."""

from __future__ import annotations

import json
import logging
import threading
from collections.abc import Callable

from ._errors import Error
from ._results import Json
from ._stream import Stream

_log = logging.getLogger("microagent")


class Watch:
    """It pushes until it is closed or its workspace ends. A conflict is left alone, with a warning."""

    def __init__(self, stream: Stream, on_push: Callable[[Json], object] | None) -> None:
        self._stream, self._on_push = stream, on_push
        self._reader = threading.Thread(target=self._read, name="microagent watch", daemon=True)
        self._reader.start()

    def close(self) -> None:
        self._stream.close()
        if self._reader is not threading.current_thread():
            self._reader.join()

    def __enter__(self) -> Watch:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _read(self) -> None:
        unfinished = ""
        try:
            for chunk in self._stream:
                *lines, unfinished = (unfinished + chunk.text).split("\n")
                for line in lines:
                    self._report(json.loads(line))
        except Error as error:
            _log.warning("the watch has ended: %s", error)
        finally:
            self._stream.close()

    def _report(self, pushed: Json) -> None:
        changes = [change for folder in pushed["folders"] for change in folder["changes"]]
        if conflicts := [change["path"] for change in changes if change["conflict"]]:
            _log.warning("changed in the workspace too, and not pushed: %r", conflicts)
        if self._on_push:
            self._on_push(pushed)
