"""Workspaces on a Ray cluster. It needs `microagent[ray]`, and the `microagent` program on every node.

    with Pool("local/debian", setup=["apt-get install -y jq"]) as pool:
        codes = pool.map(lambda workspace, line: workspace.exec(line).exit_code, lines, retries=2)

Ray places each task by its processors and memory. The first task has a template made on its node, which is
exported to each other node. Every task gets a new workspace from its node's copy.
Each process has a private server, so whatever dies takes its VMs along.
"""

from __future__ import annotations

import os
import secrets
import tempfile
from collections.abc import Callable, Iterable
from concurrent.futures import as_completed
from typing import TYPE_CHECKING, Any, BinaryIO, Literal, NamedTuple, TypeVar, overload

try:
    import ray
    from ray import exceptions
    from ray.exceptions import RayActorError, RayError, RayTaskError
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
    from tqdm.auto import tqdm
except ImportError as error:
    raise ImportError("microagent.pool needs Ray: install microagent[ray]") from error

from ._errors import PermanentError, TransientError
from ._results import Snapshot
from ._settings import Settings
from ._workspace import Workspace, _new_name

if TYPE_CHECKING:
    from typing_extensions import Unpack

__all__ = ["Pool"]

T = TypeVar("T")
R = TypeVar("R")

_PIECE_LEN = 16 << 20
_MAX_CANCELLATIONS = 120

_LOSSES = (
    RayActorError,
    exceptions.LocalRayletDiedError,
    exceptions.NodeDiedError,
    exceptions.ObjectLostError,
    exceptions.OutOfMemoryError,
    exceptions.WorkerCrashedError,
)


class _Unprepared(NamedTuple):
    """Why a node has no template."""

    cause: Exception
    batch: str


class _Keeper:
    """An actor on one node, which holds that node's template."""

    def __init__(
        self,
        image: str | None,
        settings: Settings,
        prepare: Callable[[Workspace], object] | None,
        include_secrets: bool,
        rm: bool,
    ) -> None:
        self._image, self._settings, self._prepare, self._include_secrets = image, settings, prepare, include_secrets
        self._rm = rm
        self._export: BinaryIO | None = None
        self._template: Workspace | None = None
        self._outcome: Snapshot | _Unprepared | None = None

    def snapshot(self, batch: str, source: Any = None) -> Snapshot | _Unprepared:
        """It tries once for each call of `map`. `source` is the keeper that it gets the template from."""
        if self._outcome is None or (isinstance(self._outcome, _Unprepared) and self._outcome.batch != batch):
            try:
                self._outcome = self._fetch(batch, source) or self._make()
            except Exception as error:
                self._outcome = _Unprepared(error, batch)
                self.clear()
        return self._outcome

    def export(self, batch: str) -> bool | _Unprepared:
        """Whether there is a file with all of the template. Memory that holds secrets is never exported."""
        snapshot = self.snapshot(batch)
        if isinstance(snapshot, _Unprepared):
            return snapshot
        if self._template and not self._export:
            with tempfile.TemporaryDirectory(prefix="microagent-") as folder:
                if self._template.export(f"{folder}/template", snapshot)["memory"] == snapshot.memory:
                    self._export = open(f"{folder}/template", "rb")  # noqa: SIM115
        return self._export is not None

    def piece(self, offset: int) -> bytes:
        return os.pread(self._export.fileno(), _PIECE_LEN, offset) if self._export else b""

    def clear(self) -> None:
        if self._template:
            self._template._delete_or_keep()

    def _make(self) -> Snapshot:
        self._template = Workspace(self._image, rm=self._rm, **self._settings)
        if self._prepare:
            self._prepare(self._template)
        snapshot = self._template.snapshot(include_secrets=self._include_secrets)
        self._template.kill()
        return snapshot

    def _fetch(self, batch: str, source: Any) -> Snapshot | _Unprepared | None:
        """None if this node must make its own: it is the first, the first is lost, or its template cannot run here."""
        if source is None:
            return None
        with tempfile.NamedTemporaryFile(prefix="microagent-") as file:
            try:
                is_exported = ray.get(source.export.remote(batch))
                if is_exported is not True:
                    return is_exported or None
                while piece := ray.get(source.piece.remote(file.tell())):
                    file.write(piece)
            except RayError:
                return None
            file.flush()
            self._template = Workspace.import_file(file.name, name=_new_name({}), rm=self._rm, trust=True)

        snapshot = self._template.snapshots()[0]
        if snapshot.memory and self._template.status()["state"] != "suspended":
            self._template.delete(force=True)
            return None
        self._template.kill()
        return snapshot


class _Keepers:
    """An actor beside the driver, which owns the keepers. Ray ends them all when it or the driver ends."""

    def __init__(self, *template: object) -> None:
        self._template, self._by_node = template, dict[str, Any]()

    def on(self, node: str) -> tuple[Any, Any]:
        """The node's keeper, and the first one if that is another."""
        if node not in self._by_node:
            self._by_node[node] = _actor_on(node, _Keeper, *self._template, max_restarts=-1, max_task_retries=1)
        first = next(iter(self._by_node))
        return self._by_node[node], None if first == node else self._by_node[first]

    def clear(self) -> None:
        """A keeper that is still preparing is not waited for: its server clears up once it is killed."""
        cleared = [keeper.clear.remote() for keeper in self._by_node.values()]
        ray.wait(cleared, num_returns=len(cleared), timeout=10)


def _actor_on(node: str, kind: type, *args: object, **options: int) -> Any:
    actor: Any = ray.remote(kind)
    placement = NodeAffinitySchedulingStrategy(node, soft=False)
    return actor.options(num_cpus=0, scheduling_strategy=placement, **options).remote(*args)


def _run_task(keepers: Any, batch: str, rm: bool, function: Callable[[Workspace, T], R], item: T) -> R | _Unprepared:
    # In `ray.get`, a task would give up its processors to one more.
    keeper, source = keepers.on.remote(ray.get_runtime_context().get_node_id()).future().result()
    snapshot = keeper.snapshot.remote(batch, source).future().result()
    if isinstance(snapshot, _Unprepared):
        return snapshot
    with Workspace(from_snapshot=snapshot, rm=rm) as workspace:
        return function(workspace, item)


class Pool:
    """Runs tasks in workspaces that are all alike. `prepare` is called once, after any `setup` lines.

    It joins the cluster that Ray is connected to, or the one that it finds, or else starts one on this machine.
    Each task takes `cpus` of a node's processors, 1 by default, and `memory` MiB, 512 by default.
    `include_secrets` lets snapshots hold delivered secrets, and each node then prepares its own. A workspace that has
    changed a copied folder and not synced it is halted and kept on its node, with a warning, unless `rm` is true.
    """

    def __init__(
        self,
        image: str | None = None,
        *,
        prepare: Callable[[Workspace], object] | None = None,
        include_secrets: bool = False,
        rm: bool = False,
        **settings: Unpack[Settings],
    ) -> None:
        if given := settings.keys() & {"profile", "name", "publish", "from_snapshot", "idempotency_key"}:
            raise PermanentError(f"a pool takes no {min(given)}", "Give it an image, and its size as cpus and memory.")
        cpus, memory = settings.setdefault("cpus", 1), settings.setdefault("memory", 512)
        if not isinstance(memory, int):
            raise PermanentError(f"a pool's memory cannot be {memory!r}", "Give it as a number of MiB.")
        self._rm = rm
        self._needs = {"num_cpus": cpus, "memory": memory << 20}
        if _connect_alone():
            node = ray.cluster_resources()
            if cpus > node["CPU"] or memory << 20 > node["memory"]:
                sizes = f"{node['CPU']:.0f} processors and {node['memory'] / (1 << 20):.0f} MiB"
                raise PermanentError(f"no task would fit in this machine's {sizes}", "Lower cpus or memory.")
        self._keepers = _actor_on(
            ray.get_runtime_context().get_node_id(), _Keepers, image, settings, prepare, include_secrets, rm
        )

    @overload
    def map(
        self,
        function: Callable[[Workspace, T], R],
        items: Iterable[T],
        *,
        retries: int = 0,
        progress: bool | None = None,
        return_exceptions: Literal[False] = False,
    ) -> list[R]: ...

    @overload
    def map(
        self,
        function: Callable[[Workspace, T], R],
        items: Iterable[T],
        *,
        retries: int = 0,
        progress: bool | None = None,
        return_exceptions: bool,
    ) -> list[R | Exception]: ...

    def map(
        self,
        function: Callable[[Workspace, T], R],
        items: Iterable[T],
        *,
        retries: int = 0,
        progress: bool | None = None,
        return_exceptions: bool = False,
    ) -> list[Any]:
        """Calls `function(workspace, item)` for each item, each in a new workspace, and returns the results in order.

        A task whose node or worker is lost runs again up to `retries` times, so allow that only if it is safe to
        repeat. The first failure is raised and cancels the rest, unless `return_exceptions` puts it in the list.
        A node that cannot be prepared always ends the call, since it would fail every task that it was given.
        `progress` shows a bar, by default only on a terminal.
        """
        if self._keepers is None:
            raise PermanentError("this pool has been closed", "Make another.")
        task: Any = ray.remote(_run_task)
        task = task.options(max_retries=retries, retry_exceptions=[RayActorError], **self._needs)
        shared, references, results = ray.put(function), list[Any](), dict[int, object]()
        try:
            batch = secrets.token_hex(8)
            references.extend(task.remote(self._keepers, batch, self._rm, shared, item) for item in items)
            places = {reference.future(): place for place, reference in enumerate(references)}
            with tqdm(total=len(places), unit="task", disable=None if progress is None else not progress) as bar:
                for future in as_completed(places):
                    try:
                        results[places[future]] = outcome = future.result()
                        if isinstance(outcome, _Unprepared):
                            raise outcome.cause
                    except RayError as error:
                        if not return_exceptions:
                            raise _failure(error, places[future]) from error
                        results[places[future]] = _failure(error, places[future])
                    bar.update()
        finally:
            _cancel([reference for place, reference in enumerate(references) if place not in results])
        return [results[place] for place in range(len(references))]

    def close(self) -> None:
        """Deletes the template on each node."""
        keepers, self._keepers = self._keepers, None
        if keepers is not None and ray.is_initialized():
            ray.wait([keepers.clear.remote()])
            ray.kill(keepers)

    def __enter__(self) -> Pool:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _cancel(tasks: list[Any]) -> None:
    """Ray drops a cancellation that reaches a worker before its task has begun, so it is repeated."""
    for _ in range(_MAX_CANCELLATIONS):
        if not tasks:
            return
        for task in tasks:
            ray.cancel(task, force=True)
        tasks = ray.wait(tasks, num_returns=len(tasks), timeout=0.5, fetch_local=False)[1]


_own_clusters = set[str]()


def _connect_alone() -> bool:
    """Connects to Ray. True if a pool had to start the cluster, so that none but this machine will ever be in it."""
    if not ray.is_initialized():
        try:
            ray.init(os.environ.get("RAY_ADDRESS") or "auto")
        except ConnectionError:
            if os.environ.get("RAY_ADDRESS"):
                raise
            ray.init("local", include_dashboard=False)
            _own_clusters.add(ray.get_runtime_context().get_node_id())
    return ray.get_runtime_context().get_node_id() in _own_clusters


def _failure(error: RayError, place: int) -> BaseException:
    """What the task itself raised, or else why it never finished."""
    cause: BaseException = error
    while isinstance(cause, RayTaskError):
        cause = cause.cause
    if isinstance(cause, _LOSSES):
        return TransientError(
            f"task {place} was lost with its node or worker", "Give retries, if it is safe to repeat."
        )
    return cause
