"""A command's output, as it comes."""

from __future__ import annotations

import codecs
import copy
import json
from base64 import b64decode
from collections.abc import Iterator
from typing import Literal

from ._errors import ConnectionLostError, Error, PermanentError, parse_error
from ._results import Chunk, Json, Result, parse_result
from ._transport import Reply


class Stream(Iterator[Chunk]):
    """Iterate over it for the output, which has no limit and is not kept. Closing it early kills the command,
    unless that has an `idempotency_key`."""

    def __init__(self, reply: Reply, owner: object) -> None:
        self._reply, self._result = reply, list[Json]()
        self._chunks = _chunks(reply, self._result)
        self._failure: Error | None = None
        # A private server lasts only as long as something holds its client.
        self._owner = owner

    def __next__(self) -> Chunk:
        if self._failure:
            raise self._failure
        try:
            return next(self._chunks)
        except StopIteration:
            raise
        except BaseException as error:
            if isinstance(error, ConnectionLostError) and self._reply.was_closed:
                raise StopIteration from None
            self._failure = error if isinstance(error, Error) else self._reply.lost("a read was interrupted")
            raise

    def wait(self) -> Result:
        """Discards any output that is left, and returns how the command ended."""
        for _ in self:
            pass
        if not self._result:
            raise PermanentError("the stream was closed before its command ended", "Call wait() before closing it.")
        return parse_result(copy.deepcopy(self._result[0]))

    def close(self) -> None:
        self._reply.close()

    def __enter__(self) -> Stream:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __del__(self) -> None:
        self._reply.abandon()


def _chunks(reply: Reply, result: list[Json]) -> Iterator[Chunk]:
    """Each of the server's events has its name on one line, and all its data on the next."""
    decoder = codecs.getincrementaldecoder("utf-8")
    decoders = {"stdout": decoder("replace"), "stderr": decoder("replace")}
    event = b""
    for line in reply.pieces(by_line=True):
        name, _, value = line.partition(b": ")
        if name == b"event":
            event = value.strip()
        elif name != b"data" or not line.endswith(b"\n"):
            continue
        elif event in (b"stdout", b"stderr"):
            stream: Literal["stdout", "stderr"] = "stdout" if event == b"stdout" else "stderr"
            data = b64decode(value)
            yield Chunk(stream=stream, data=data, text=decoders[stream].decode(data))
        elif event == b"result":
            result.append(json.loads(value))
        elif event == b"error":
            reply.abandon()
            raise parse_error(value) or reply.lost(value)
    if not result and not reply.was_closed:
        raise reply.lost("the command's end did not arrive")
