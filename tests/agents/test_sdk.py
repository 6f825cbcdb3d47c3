"""The Python package."""

import asyncio
import gc
import os
import pickle
import signal
import subprocess
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from sandbox import TINY, eventually

import microagent
from microagent import AsyncClient, AsyncWorkspace, Client, Workspace


def test_commands_and_streams(sandbox):
    with Workspace(**TINY, env={"A": "a"}, tmpfs=["/small:size=1m"], egress_deny=["denied.test"]) as workspace:
        result = workspace.exec("cat; echo $A$B $PWD >&2; exit 3", stdin=b"\xff", env={"B": "b"}, cwd="/tmp")
        assert (result.exit_code, result.stdout_bytes, result.stderr, result.ok) == (3, b"\xff", "ab /tmp\n", False)
        with pytest.raises(microagent.CommandError, match="ended with 3") as caught:
            result.check()
        assert pickle.loads(pickle.dumps(caught.value)).result == result
        assert workspace.exec(["echo", "$A; --x"]).check().stdout == "$A; --x\n"
        assert workspace.exec("sleep 600", timeout=0.2).status == "timed_out"
        full = workspace.exec("cat /dev/zero > /small/file")
        assert full.full_disk["mountpoint"] == "/small" and result.full_disk is None
        denied = workspace.exec("nslookup denied.test")
        assert "denied.test" in str(denied.denials) and result.denials == []
        assert workspace.exec(["nothing"]).exit_code == 127

        line = r"printf 'a\303'; until test -e /go; do sleep 0.1; done; printf '\251'; exit 5"
        with workspace.stream(line) as stream:
            assert next(stream).text == "a"
            workspace.write("/go", "")
            assert [(chunk.stream, chunk.data, chunk.text) for chunk in stream] == [("stdout", b"\xa9", "é")]
            assert stream.wait().exit_code == 5
        with workspace.stream("yes") as stream:
            next(stream)
        eventually("it has been killed", lambda: not workspace.exec("pidof yes").ok)
        with pytest.raises(microagent.PermanentError, match="closed"):
            stream.wait()
        with workspace.stream("sleep 600") as stream:
            threading.Timer(0.2, stream.close).start()
            assert list(stream) == []

        with ThreadPoolExecutor(8) as threads:
            assert list(threads.map(lambda n: int(workspace.exec(f"echo {n}").stdout), range(16))) == list(range(16))
        if (child := os.fork()) == 0:
            os._exit(workspace.exec("exit 7").exit_code)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7 and workspace.exec("true").ok
    sandbox.await_nothing_left()


def test_files_folders_snapshots_and_forks(sandbox, monkeypatch):
    sandbox.write("project/notes", "old\n")
    assert Client().workspaces() == []
    with pytest.raises(microagent.NotFoundError):
        Workspace.open("none")
    monkeypatch.chdir("project")
    with Workspace(**TINY, volume=[".:/work"]) as workspace:
        workspace.write("/work/notes", "new é\n")
        with pytest.raises(microagent.PermanentError, match="empty"):
            workspace.sync([])
        assert workspace.sync(expect=workspace.diff()["digest"])["ok"]
        assert (sandbox.path / "project/notes").read_text() == workspace.read_text("/work/notes") == "new é\n"

        (source := sandbox.path / "source").write_bytes(data := os.urandom(3 << 20))
        source.chmod(0o750)
        workspace.upload(source, "/a b/é&=#")
        workspace.download("/a b/é&=#", copy := sandbox.path / "copy")
        assert [(one.name, one.size, one.mode) for one in workspace.list_files("/a b")] == [("é&=#", len(data), 0o750)]
        with pytest.raises(microagent.NotFoundError):
            workspace.download("/none", copy)
        assert copy.read_bytes() == data and not list(sandbox.path.glob(".*"))
        with pytest.raises(microagent.PermanentError, match="over 10 bytes"):
            workspace.read_bytes("/a b/é&=#", limit=10)
        workspace.exec("mkdir /many; cd /many; touch $(seq 1000)").check()
        assert len({entry.name for entry in workspace.list_files("/many")}) == 1000

        workspace.write("/state", "saved")
        snapshot = workspace.snapshot("one")
        workspace.write("/state", "later")
        with workspace.fork(env={"B": "b"}) as child:
            assert child.exec("cat /state; echo $B").stdout == "laterb\n"
        assert workspace.client.run(None, "cat /state", from_snapshot=snapshot, rm=True).stdout == "saved"
        with pytest.raises(microagent.NotFoundError):
            workspace.restore("two")
        workspace.restore(snapshot)
        assert workspace.read_text("/state") == "saved" and workspace.snapshots() == [snapshot]
        workspace.delete_snapshot(snapshot)
        assert workspace.snapshots() == []
    sandbox.await_nothing_left()


def test_a_folder_goes_in_and_comes_back_by_relative_paths(sandbox, http, monkeypatch):
    def describe(top):
        def content(path):
            return os.readlink(path) if path.is_symlink() else path.is_file() and path.read_bytes()

        return {path.relative_to(top): (path.lstat().st_mode, content(path)) for path in top.rglob("*")}

    source, copy = sandbox.path / "source", sandbox.path / "deeper/copy"
    os.chmod(sandbox.write("source/a b/é.sh", "echo ran\n"), 0o750)
    (source / "empty").mkdir(0o700)
    (source / "link").symlink_to("a b")
    server = http()
    with Workspace(client=Client(server.url, token=server.token), workdir="/work", **TINY) as workspace:
        for _ in range(2):
            workspace.upload(source, "tree")
            workspace.download("tree", copy)
            assert describe(copy) == describe(source) and len(describe(copy)) == 4
        assert workspace.exec("/work/tree/link/é.sh").stdout == "ran\n"
        with pytest.raises(microagent.PermanentError, match="over 3 entries"):
            workspace.download("tree", copy, limit=3)

        # A link that one download left is not followed by the next.
        workspace.exec("rm tree/link; mkdir tree/link; touch tree/link/new").check()
        with pytest.raises(microagent.PermanentError, match="in the way"):
            workspace.download("tree", copy)
        assert describe(copy) == describe(source)

        # Each of these links is within the limit, and together they are not.
        workspace.exec("mkdir links; cd links; truncate -s 3M a; ln a b; ln a c").check()
        with pytest.raises(microagent.PermanentError, match="over 10 bytes"):
            workspace.download("links/a", sandbox.path / "one", max_bytes=10)
        small = workspace.status()
        small["resources"].update(sizeMiB=1, memoryMiB=1)
        monkeypatch.setattr(Workspace, "status", lambda _: small)
        with pytest.raises(microagent.PermanentError, match=f"over {8 << 20} bytes"):
            workspace.download("links", sandbox.path / "links")
        assert sorted(os.listdir(sandbox.path / "links")) == ["a", "b"]


def test_a_url_is_used_and_errors_have_a_class_for_their_kind(sandbox, http):
    server = http("--max-workspaces", "1")
    client = Client(f"{server.url}/", token_file=server.token_file)
    client.request("POST", "/workspaces", name="w", **TINY)
    with Workspace.open("w", client=client) as stopped:
        for kind, attempt in [
            (microagent.ConflictError, lambda: stopped.exec("true")),
            (microagent.ConflictError, lambda: stopped.stream("true")),
            (microagent.NotFoundError, lambda: Workspace._handle(client, "x", keep=True).write("/a", bytes(32 << 20))),
            (microagent.PermanentError, lambda: Workspace(client=client, memory="lots", **TINY)),
            (microagent.PermanentError, lambda: stopped.exec("cat", stdin="x" * (17 << 20))),
            (microagent.PolicyDeniedError, lambda: Workspace(client=client, volume=[".:/work"], **TINY)),
            (microagent.PolicyDeniedError, Client(server.url, token="wrong").workspaces),
            (microagent.ResourceExhaustedError, lambda: client.run("local/busybox", "true")),
            (microagent.PermanentError, lambda: Client(server.address, token="t")),
            (microagent.PermanentError, lambda: Client(server.url)),
            (microagent.NotFoundError, lambda: Client(program="nothing")),
            (microagent.PermanentError, lambda: Client(program="false")),
        ]:
            with pytest.raises(kind) as caught:
                attempt()
            copy = pickle.loads(pickle.dumps(caught.value))
            assert copy.remediation and (type(copy), str(copy)) == (kind, str(caught.value))
    assert sandbox.names() == ["w"] and not sandbox.processes("--trust-callers")

    server.close()
    with pytest.raises(microagent.TransientError, match="cannot reach"):
        client.workspaces()
    http("--port", server.address.split(":")[1])
    assert [workspace["name"] for workspace in client.workspaces()] == ["w"]


def test_the_typed_settings_are_the_servers_fields(http):
    routes = {route.get("operationId"): route for _, _, route in http().routes}
    for operation, settings, given_otherwise in [
        ("create", microagent.Settings, {"image", "dry_run", "start"}),
        ("run", microagent.RunSettings, {"image", "argv", "stdin_base64"}),
        ("exec", microagent.ExecSettings, {"command", "argv", "stdin_base64", "encoding", "timeout_ms"}),
        ("fork", microagent.ForkSettings, {"target", "targets"}),
    ]:
        fields = routes[f"workspace_{operation}"]["requestBody"]["content"]["application/json"]["schema"]["properties"]
        assert set(fields) - given_otherwise == settings.__optional_keys__, operation


def test_a_program_that_is_killed_leaves_only_what_it_kept(sandbox):
    script = """
        import os, time, microagent
        workspace = microagent.Workspace("local/busybox", profile="tiny")
        workspace.fork("kept", keep=True)
        workspace.client.run(None, "true", from_snapshot=workspace.snapshot(), name="ran", keep=True)
        if os.fork():
            print(flush=True)
        time.sleep(600)
    """
    command = [sys.executable, "-c", textwrap.dedent(script)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True) as program:
        assert program.stdout.readline() and len(sandbox.names()) == 3
        program.kill()
    eventually(
        "its server has gone", lambda: not sandbox.processes(" serve ") and not list(sandbox.path.glob("microagent-*"))
    )
    os.killpg(program.pid, signal.SIGKILL)
    assert sandbox.names() == ["kept", "ran"] and Workspace.open("kept").exec("true").ok


def test_a_workspace_outlasts_its_handle_and_a_change_of_environment(sandbox, monkeypatch):
    name = Workspace(idempotency_key="once", **TINY).name
    assert Workspace(idempotency_key="once", **TINY).name == name
    monkeypatch.setenv("CHANGED", "1")
    workspace = Workspace.open(name)
    gc.collect()
    stream = workspace.stream("sleep 600")
    workspace.kill()
    for attempt in [lambda: next(stream), stream.wait]:
        with pytest.raises(microagent.Error):
            attempt()
    workspace.client.close()
    with pytest.raises(microagent.PermanentError, match="closed"):
        workspace.status()


def test_a_quarantined_workspace_outlasts_its_block_and_its_server(sandbox):
    with Client() as client, Workspace(client=client, name="w", rm=True, **TINY):
        sandbox.microagent("quarantine", "w")
    assert sandbox.microagent("status", "w")["state"] == "quarantined"


def test_async_calls_overlap_and_cancelling_one_ends_it(sandbox):
    async def cancel_once(condition, work):
        task = asyncio.ensure_future(work)
        while not await condition():
            await asyncio.sleep(0.05)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    async def main():
        async with AsyncClient() as client:
            async with AsyncWorkspace(client=client, **TINY) as workspace:
                await workspace.exec("mkfifo /pipe")
                read, _ = await asyncio.gather(workspace.exec("cat /pipe"), workspace.exec("echo met > /pipe"))
                assert read.stdout == "met\n"
                async with workspace.stream("echo one; exit 2") as stream:
                    assert [chunk.text async for chunk in stream] == ["one\n"] and (await stream.wait()).exit_code == 2

                async def sleeps():
                    return (await workspace.exec("pidof sleep")).ok

                for work in [lambda: workspace.exec("sleep 600"), lambda: workspace.stream("sleep 600").wait()]:
                    await cancel_once(sleeps, work())
                    while await sleeps():
                        await asyncio.sleep(0.05)
            await asyncio.to_thread(sandbox.await_nothing_left)

            for work in [
                lambda: client.run("local/busybox", "sleep 600", profile="tiny"),
                lambda: AsyncWorkspace(client=client, setup=["sleep 600"], **TINY),
                lambda: AsyncWorkspace(client=client, **TINY),
            ]:
                await cancel_once(lambda: asyncio.to_thread(sandbox.machines), work())
                await asyncio.to_thread(sandbox.await_nothing_left)

    asyncio.run(main())
