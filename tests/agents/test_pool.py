"""The pool, on a Ray cluster of two nodes and a head that runs no task."""

import os
import sys
import threading
import time
from collections import Counter

import pytest
import ray
from ray.cluster_utils import Cluster
from sandbox import IS_SOAK, eventually

import microagent
from microagent.pool import Pool

pytestmark = pytest.mark.ray

SMALL = {"object_store_memory": 100 << 20}
ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])


@pytest.fixture
def cluster(sandbox):
    cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 0, "include_dashboard": False, **SMALL})
    try:
        # One has the processors for one task at a time, and the other the memory.
        cluster.workers = [
            cluster.add_node(num_cpus=1, memory=4 << 30, **SMALL),
            cluster.add_node(num_cpus=2, memory=300 << 20, **SMALL),
        ]
        ray.init(cluster.address)
        yield cluster
    finally:
        ray.shutdown()
        cluster.shutdown()


def node():
    return ray.get_runtime_context().get_node_id()


def test_every_task_has_one_result_though_a_node_is_killed(sandbox, cluster, capsys):
    count, log, doomed = 100 if IS_SOAK else 8, sandbox.path / "log", cluster.workers[0]
    doomed_id = doomed.node_id
    log.touch()

    def note(*words):
        with log.open("a") as file:
            print(node(), *words, file=file)

    def notes(word):
        return [line.split()[0] for line in log.read_text().splitlines() if word in line.split()]

    def prepare(workspace):
        workspace.write("/base", "1000")
        note("prepared")

    def task(workspace, number):
        note("begun")
        # Otherwise the first node can be killed before the other has its template, which then prepares its own.
        while len(set(notes("begun"))) < 2:
            time.sleep(0.1)
        if node() == doomed_id and len(notes("ended")) >= count // 3:
            note("stuck")
            workspace.exec("sleep 600")
        answer = workspace.exec(f"test ! -e /used && touch /used && echo $(($(cat /base) + {number}))").check().stdout
        note("ended")
        return int(answer)

    def kill():
        while not notes("stuck"):
            time.sleep(0.1)
        cluster.remove_node(doomed, allow_graceful=False)

    threading.Thread(target=kill, daemon=True).start()
    with Pool("local/busybox", prepare=prepare, memory=256) as pool:
        assert pool.map(task, range(count), retries=1, progress=True) == [1000 + number for number in range(count)]
    assert f"{count}/{count}" in capsys.readouterr().err
    assert len(notes("ended")) == count and len(notes("begun")) == count + 1
    assert len(notes("prepared")) == 1 and len(set(notes("begun"))) == 2
    running = Counter()
    for place, word in map(str.split, log.read_text().splitlines()):
        running[place] += {"begun": 1, "ended": -1}.get(word, 0)
        assert running[place] <= 1
    sandbox.await_nothing_left()


@pytest.mark.soak
def test_a_failure_is_not_retried_unless_allowed_and_leaves_nothing(sandbox, cluster):
    def task(workspace, what):
        if what == "die":
            os._exit(1)
        return workspace.exec(what).check().exit_code

    with Pool("local/busybox", memory=256) as pool:
        fine, failed, lost = pool.map(task, ["true", "exit 3", "die"], return_exceptions=True)
        assert fine == 0 and failed.result.exit_code == 3
        assert isinstance(lost, microagent.TransientError) and "retries" in str(lost)
        with pytest.raises(microagent.CommandError):
            pool.map(task, ["sleep 600", "exit 3", "sleep 600"])
        eventually("the other tasks have been cancelled", lambda: not sandbox.machines())
    with Pool("local/none", memory=256) as pool, pytest.raises(microagent.NotFoundError, match="local/none"):
        pool.map(task, ["true"], return_exceptions=True)
    sandbox.await_nothing_left()


def test_a_task_that_leaves_unsynced_work_keeps_its_workspace_unless_the_pool_has_rm(sandbox, cluster):
    def task(workspace, line):
        workspace.exec(line).check()
        return workspace.name

    sandbox.write("project/notes", "old\n")
    settings, edit = {"memory": 256, "volume": [f"{sandbox.path}/project:/work"]}, "echo new > /work/notes"
    with Pool("local/busybox", **settings) as pool:
        edited, _ = pool.map(task, [edit, "true"])
    with Pool("local/busybox", rm=True, **settings) as pool:
        pool.map(task, [edit])
    eventually("only that one is left", lambda: sandbox.names() == [edited])
    assert sandbox.microagent("status", edited)["state"] == "halted"
