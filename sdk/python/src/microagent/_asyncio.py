"""The same classes for asyncio. Each call is made on a thread of its own, and cancelling it ends its command."""

from __future__ import annotations

import asyncio
import functools
import threading
from collections.abc import AsyncIterator, Callable, Coroutine, Generator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Concatenate, Generic, ParamSpec, TypeVar

from . import _interrupt
from ._client import Client
from ._errors import PermanentError
from ._job import Job, JobOutput
from ._results import Chunk, Json, Result
from ._settings import (
    Command,
    ExecSettings,
    ForkSettings,
    ImportSettings,
    JobSettings,
    Path,
    PushSettings,
    RunSettings,
    Settings,
)
from ._stream import Stream
from ._watch import Watch
from ._workspace import Workspace

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack

P = ParamSpec("P")
S = TypeVar("S")
T = TypeVar("T")


def _begin(work: Callable[[], T], interrupt: _interrupt.Interrupt | None) -> Future[T]:
    outcome: Future[T] = Future()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        _interrupt.CURRENT.set(interrupt)
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="microagent call", daemon=True).start()
    return outcome


async def _call(
    work: Callable[[], T], undo: Callable[[T], object] = lambda _: None, *, interruptible: bool = True
) -> T:
    """If this is cancelled, it waits for `work` to stop, and has `undo` clear up whatever that still made.
    A second cancellation ends only the wait."""
    interrupt = _interrupt.Interrupt()
    outcome = _begin(work, interrupt if interruptible else None)
    try:
        return await asyncio.wrap_future(outcome)
    except asyncio.CancelledError:
        interrupt.fire()
        with suppress(Exception):
            await asyncio.wrap_future(_begin(lambda: undo(outcome.result()), None))
        raise


class _Twin(Generic[S]):
    """Stands for a blocking object, which is made when this is awaited, entered or first used."""

    def __init__(self, make: Callable[[], S], undo: Callable[[S], object]) -> None:
        self._make, self._undo, self._making = make, undo, asyncio.Lock()
        self._made: S | None = None

    async def _blocking(self) -> S:
        async with self._making:
            if self._made is None:
                self._made = await _call(self._make, self._undo)
            return self._made

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Self:
        await self._blocking()
        return self


def _threaded(method: Callable[Concatenate[S, P], T]) -> Callable[Concatenate[_Twin[S], P], Coroutine[Any, Any, T]]:
    async def call(twin: _Twin[S], /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await _call(functools.partial(method, await twin._blocking(), *args, **kwargs))

    functools.update_wrapper(call, method)
    return call


class AsyncStream(_Twin[Stream], AsyncIterator[Chunk]):
    """A `Stream`, for `async with` and `async for`."""

    async def __anext__(self) -> Chunk:
        stream = await self._blocking()
        if (chunk := await _call(lambda: next(stream, None))) is None:
            raise StopAsyncIteration
        return chunk

    async def wait(self) -> Result:
        """Discards any output that is left, and returns how the command ended."""
        return await _call((await self._blocking()).wait)

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        if self._made:
            self._made.close()


class AsyncJob(_Twin[Job]):
    """A `Job`, whose methods are awaited."""

    def __init__(self, job: Job) -> None:
        super().__init__(lambda: job, lambda _: None)
        self._made, self.id = job, job.id

    status = _threaded(Job.status)
    read = _threaded(Job.read)
    wait = _threaded(Job.wait)
    kill = _threaded(Job.kill)
    write = _threaded(Job.write)
    resize = _threaded(Job.resize)

    async def follow(self, offset: int = 0) -> AsyncIterator[JobOutput]:
        """Its output as it comes, until it ends."""
        outputs = (await self._blocking()).follow(offset)
        while (output := await _call(lambda: next(outputs, None))) is not None:
            yield output


class AsyncWatch(_Twin[Watch]):
    """A `Watch`, for `async with`."""

    close = _threaded(Watch.close)

    async def __aexit__(self, *_: object) -> None:
        await self.close()


class AsyncClient(_Twin[Client]):
    """A `Client`, for `async with`. A private server is started at once, which takes a few milliseconds."""

    def __init__(
        self,
        url: str | None = None,
        *,
        token: str | None = None,
        token_file: Path | None = None,
        program: Path | None = None,
        state_dir: Path | None = None,
    ) -> None:
        super().__init__(lambda: client, Client.close)
        self._made = self._client = client = Client(
            url, token=token, token_file=token_file, program=program, state_dir=state_dir
        )

    run = _threaded(Client.run)
    workspaces = _threaded(Client.workspaces)
    images = _threaded(Client.images)
    pull = _threaded(Client.pull)
    build = _threaded(Client.build)
    ssh_config = _threaded(Client.ssh_config)
    request = _threaded(Client.request)
    close = _threaded(Client.close)

    def stream(self, image: str | None, command: Command | None = None, **settings: Unpack[RunSettings]) -> AsyncStream:
        """The same as `run`, with its output as it comes."""
        return AsyncStream(functools.partial(self._client.stream, image, command, **settings), Stream.close)

    async def __aexit__(self, *_: object) -> None:
        await self.close()


class AsyncWorkspace(_Twin[Workspace]):
    """A `Workspace`, which is created and started by `async with` or `await`."""

    def __init__(
        self,
        image: str | None = None,
        *,
        client: AsyncClient | None = None,
        keep: bool = False,
        rm: bool = False,
        **settings: Unpack[Settings],
    ) -> None:
        blocking = client._client if client else None
        super().__init__(lambda: Workspace(image, client=blocking, keep=keep, rm=rm, **settings), Workspace._discard)

    @classmethod
    async def open(cls, name: str, *, client: AsyncClient | None = None) -> AsyncWorkspace:
        """One that exists already, in whatever state it is. An `async with` block does not delete it."""
        return cls._of(await _call(lambda: Workspace.open(name, client=client._client if client else None)))

    @classmethod
    async def import_file(
        cls,
        file: Path,
        *,
        client: AsyncClient | None = None,
        keep: bool = False,
        rm: bool = False,
        **settings: Unpack[ImportSettings],
    ) -> AsyncWorkspace:
        """One from a file that `export` wrote, on the server's host."""
        blocking = client._client if client else None
        work = functools.partial(Workspace.import_file, file, client=blocking, keep=keep, rm=rm, **settings)
        return cls._of(await _call(work, Workspace._discard, interruptible=False))

    @property
    def name(self) -> str:
        return self._created().name

    exec = _threaded(Workspace.exec)
    write = _threaded(Workspace.write)
    read_bytes = _threaded(Workspace.read_bytes)
    read_text = _threaded(Workspace.read_text)
    upload = _threaded(Workspace.upload)
    download = _threaded(Workspace.download)
    list_files = _threaded(Workspace.list_files)
    diff = _threaded(Workspace.diff)
    sync = _threaded(Workspace.sync)
    push = _threaded(Workspace.push)
    jobs = _threaded(Workspace.jobs)
    add_port = _threaded(Workspace.add_port)
    remove_port = _threaded(Workspace.remove_port)
    ports = _threaded(Workspace.ports)
    refresh_secrets = _threaded(Workspace.refresh_secrets)
    export = _threaded(Workspace.export)
    suspend = _threaded(Workspace.suspend)
    bundle = _threaded(Workspace.bundle)
    snapshot = _threaded(Workspace.snapshot)
    snapshots = _threaded(Workspace.snapshots)
    delete_snapshot = _threaded(Workspace.delete_snapshot)
    restore = _threaded(Workspace.restore)
    status = _threaded(Workspace.status)
    logs = _threaded(Workspace.logs)
    start = _threaded(Workspace.start)
    halt = _threaded(Workspace.halt)
    kill = _threaded(Workspace.kill)
    pause = _threaded(Workspace.pause)
    resume = _threaded(Workspace.resume)
    delete = _threaded(Workspace.delete)

    def stream(self, command: Command, **settings: Unpack[ExecSettings]) -> AsyncStream:
        """The same as `exec`, with its output as it comes."""
        return AsyncStream(functools.partial(self._created().stream, command, **settings), Stream.close)

    async def spawn(self, command: Command, **settings: Unpack[JobSettings]) -> AsyncJob:
        """Starts a command in the background."""
        workspace = await self._blocking()
        return AsyncJob(await _call(lambda: workspace.spawn(command, **settings), Job.kill, interruptible=False))

    def job(self, id: str) -> AsyncJob:
        return AsyncJob(self._created().job(id))

    def watch(
        self,
        paths: Sequence[Path] | None = None,
        *,
        on_push: Callable[[Json], object] | None = None,
        **settings: Unpack[PushSettings],
    ) -> AsyncWatch:
        """Pushes now, and then whenever a file is saved. `on_push` is given each result, on another thread."""
        return AsyncWatch(functools.partial(self._created().watch, paths, on_push=on_push, **settings), Watch.close)

    async def fork(
        self, name: str | None = None, *, keep: bool = False, rm: bool = False, **settings: Unpack[ForkSettings]
    ) -> AsyncWorkspace:
        """A running copy of it as it is now, which owes nothing to it afterwards."""
        parent = await self._blocking()
        return (await self._forked(lambda: [parent.fork(name, keep=keep, rm=rm, **settings)]))[0]

    async def forks(
        self, count: int, *, keep: bool = False, rm: bool = False, **settings: Unpack[ForkSettings]
    ) -> list[AsyncWorkspace]:
        """Up to 256 copies, all of one moment."""
        parent = await self._blocking()
        return await self._forked(lambda: parent.forks(count, keep=keep, rm=rm, **settings))

    async def __aexit__(self, *_: object) -> None:
        await _call(self._created().__exit__, interruptible=False)

    @classmethod
    def _of(cls, workspace: Workspace) -> AsyncWorkspace:
        twin = cls()
        twin._made = workspace
        return twin

    def _created(self) -> Workspace:
        if not self._made:
            raise PermanentError("this workspace has not been created yet", "Await it, or use `async with`.")
        return self._made

    async def _forked(self, fork: Callable[[], list[Workspace]]) -> list[AsyncWorkspace]:
        def discard(children: list[Workspace]) -> None:
            for child in children:
                child._discard()

        # The server finishes a fork that it has begun, so only its answer says what to clear up.
        children = await _call(fork, discard, interruptible=False)
        return [self._of(child) for child in children]
