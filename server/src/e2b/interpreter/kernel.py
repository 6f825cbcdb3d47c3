"""Runs cells in IPython, inside a guest. Each request and each message is one line of JSON, on stdin and stdout."""

from __future__ import annotations

import base64
import codecs
import json
import os
import select
import signal
import sys
import threading
import time
from contextlib import suppress
from typing import Any

from IPython.core.displayhook import DisplayHook
from IPython.core.displaypub import DisplayPublisher
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

FORMATS = {
    "text/plain": "text",
    "text/html": "html",
    "text/markdown": "markdown",
    "text/latex": "latex",
    "image/svg+xml": "svg",
    "image/png": "png",
    "image/jpeg": "jpeg",
    "application/pdf": "pdf",
    "application/json": "json",
    "application/javascript": "javascript",
}

# A table with more values than this is sent only as its text and HTML.
MAX_TABLE_SIZE = 100_000


class Channel:
    """Takes over the standard streams, so that what a cell or its child processes print becomes messages."""

    def __init__(self) -> None:
        self.requests, self._messages = open(os.dup(0), "rb"), open(os.dup(1), "wb")  # noqa: SIM115
        self.cell: str | None = None
        self._lock = threading.RLock()
        self._outputs: dict[int, tuple[str, codecs.IncrementalDecoder]] = {}
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        for descriptor, name in (1, "stdout"), (2, "stderr"):
            reader, writer = os.pipe()
            os.dup2(writer, descriptor)
            os.close(writer)
            os.set_blocking(reader, False)
            self._outputs[reader] = name, codecs.getincrementaldecoder("utf-8")("replace")
            getattr(sys, name).reconfigure(line_buffering=True, encoding="utf-8", errors="backslashreplace")
        threading.Thread(target=self._forward_always, daemon=True).start()

    def send(self, kind: str, **fields: object) -> None:
        """Sends a message, after all that has been printed so far."""
        for stream in sys.__stdout__, sys.__stderr__:
            with suppress(AttributeError, OSError, ValueError):
                stream.flush()  # type: ignore[union-attr]
        self._forward()
        self._write(kind, fields)

    def _write(self, kind: str, fields: dict[str, object]) -> None:
        # An interrupt can cut a line short, so each also starts with a line break.
        line = json.dumps({"type": kind, "cell": self.cell, **fields}, default=encode)
        # JSON has no NaN or infinity.
        line = json.dumps(json.loads(line, parse_constant=lambda _: None))
        with self._lock:
            self._messages.write(f"\n{line}\n".encode())
            self._messages.flush()

    def _forward(self) -> None:
        with self._lock:
            for reader, (name, decoder) in self._outputs.items():
                with suppress(BlockingIOError):
                    if text := decoder.decode(os.read(reader, 1 << 20)):
                        self._write(name, {"text": text, "timestamp": time.time_ns()})

    def _forward_always(self) -> None:
        while select.select(list(self._outputs), [], []):
            self._forward()


def encode(value: object) -> object:
    """For what JSON has no form of."""
    return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)


def send_result(data: dict[str, object], is_main: bool, value: Any = None) -> None:
    fields = {FORMATS[kind]: content for kind, content in data.items() if kind in FORMATS}
    if isinstance(value, str):
        fields["text"] = value
    pandas = sys.modules.get("pandas")
    if pandas and isinstance(value, pandas.DataFrame) and value.size <= MAX_TABLE_SIZE:
        fields["data"] = {str(name): column.tolist() for name, column in value.items()}
    extra = {kind: content for kind, content in data.items() if kind not in FORMATS}
    channel.send("result", is_main_result=is_main, extra=extra, **fields)


class LastValue(DisplayHook):  # type: ignore[misc]
    def __call__(self, result: object = None) -> None:
        self._value = result
        super().__call__(result)

    def write_output_prompt(self) -> None:
        pass

    def write_format_data(self, format_dict: dict[str, object], md_dict: object = None) -> None:
        send_result(format_dict, True, self._value)

    def finish_displayhook(self) -> None:
        self._value, self._is_active = None, False


class Displayed(DisplayPublisher):  # type: ignore[misc]
    def publish(self, data: dict[str, object], *_: object, **__: object) -> None:
        send_result(data, False)


class Shell(InteractiveShell):  # type: ignore[misc]
    def enable_gui(self, gui: object = None) -> None:
        """Plots need no event loop."""

    def _showtraceback(self, kind: type, error: BaseException, lines: list[str]) -> None:
        channel.send("error", name=kind.__name__, value=str(error), traceback="\n".join(lines))

    def show_usage_error(self, error: BaseException) -> None:
        self._showtraceback(type(error), error, [])


def run_cell(shell: Shell, code: str, variables: dict[str, str]) -> None:
    before = {name: os.environ.get(name) for name in variables}
    channel.send("number_of_executions", execution_count=shell.execution_count)
    try:
        os.environ.update(variables)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        shell.run_cell(code, store_history=True)
        signal.signal(signal.SIGINT, signal.SIG_IGN)
    except (KeyboardInterrupt, ValueError) as error:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        shell.show_usage_error(error)
    for name, value in before.items():
        os.environ.pop(name, None)
        if value is not None:
            os.environ[name] = value
    channel.send("end_of_execution")


def main() -> None:
    channel.send("ready")
    for line in channel.requests:
        # A request whose sender was cut off is only a part of a line.
        with suppress(json.JSONDecodeError):
            request = json.loads(line)
            channel.cell = request["cell"]
            run_cell(shell, request["code"], request["variables"])


signal.signal(signal.SIGINT, signal.SIG_IGN)
os.environ.setdefault("MPLBACKEND", "module://matplotlib_inline.backend_inline")
settings = Config({"HistoryManager": {"enabled": False}, "InteractiveShell": {"colors": "nocolor"}})
shell = Shell.instance(config=settings, displayhook_class=LastValue, display_pub_class=Displayed)
channel = Channel()
main()
