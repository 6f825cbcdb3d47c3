"""Jobs, ports, pushes, suspension and exports: on both servers, within their limits, and from Python."""

import asyncio
import os
import queue
import urllib.request

import pytest
from sandbox import TINY, eventually
from servers import refused

import microagent
from microagent import AsyncWorkspace, Workspace

SAVES_MEMORY = os.environ.get("MICROAGENT_BACKEND", "emulated") != "emulated"
SERVE = "echo page > /tmp/index.html; httpd -p 127.0.0.1:80 -h /tmp"


def page(port):
    with urllib.request.urlopen(f"http://127.0.0.1:{port}") as reply:
        return reply.read()


def test_a_job_is_driven_through_a_server(serve):
    server = serve()
    call = server.call
    server.started("w")
    line = "read word; stty size; printf 'é%s' $word; exit 3"
    job = {
        "name": "w",
        "id": call("workspace_exec", name="w", command=line, detach=True, interactive=True, tty=True)["id"],
    }
    assert call("job_wait", timeout=0.1, **job)["exit_code"] is None
    call("job_resize", rows=10, columns=20, **job)
    call("job_write", stdin="x\n", **job)
    assert call("job_wait", **job)["exit_code"] == 3

    # The limit falls inside the é, which is left whole for the next read.
    first = call("job_logs", limit=11, encoding="utf-8", **job)
    rest = call("job_logs", offset=first["next_offset"], encoding="utf-8", **job)
    assert (first["stdout"], rest["stdout"]) == ("x\r\n10 20\r\n", "éx")
    other = call("workspace_exec", name="w", command="sleep 600", detach=True)["id"]
    assert call("job_kill", name="w", id=other)["status"] == "signaled"
    assert [one["id"] for one in call("job_list", name="w")["jobs"]] == [job["id"], other]
    with refused("not_found"):
        call("job_logs", name="w", id="nothing")

    name = call("workspace_run_detached", argv=["echo", "hi"], **TINY)["name"]
    assert call("workspace_wait", name=name)["result"]["stdout"] == "hi\n"


def test_the_new_ways_in_and_out_keep_to_the_operators_limits(sandbox, serve):
    top, key = sandbox.path, sandbox.write("key", "value")
    sandbox.write("open/p/file", "old\n")
    closed = serve()
    closed.started("plain")
    for tool, fields, flag in [
        ("port_add", {"name": "plain", "port": "0:80"}, "--allow-publish"),
        ("workspace_export", {"name": "plain", "output": f"{top}/open/out"}, "--allow-path"),
        ("workspace_import", {"file": key}, "--allow-path"),
        ("ssh_config", {}, "operator"),
    ]:
        with refused("policy_denied", flag):
            closed.call(tool, **fields)

    secret = ["--allow-secret", f"KEY=file:{key}", "--secret-host", "KEY=a.example"]
    server = serve("--allow-path", "open", "--allow-publish", "127.0.0.1", *secret)
    call = server.call
    server.started("w", volume=[f"{top}/open/p:/p"], secret=["KEY"], size_mib=16)
    server.sh("w", SERVE)
    port = call("port_add", name="w", port="0:80")["hostPort"]
    assert page(port) == b"page\n" and call("port_list", name="w")["listening"][0]["port"] == 80
    with refused("policy_denied", "--allow-publish"):
        call("port_add", name="w", port="0.0.0.0:0:80")
    call("port_add", name="plain", port="0:80")
    with refused("policy_denied", "wider limits"):
        closed.call("workspace_inspect", name="plain")
    assert call("port_remove", name="w", port=str(port))["removed"][0]["hostPort"] == port
    assert call("secret_refresh", name="w")["refreshed"] == ["KEY"]

    sandbox.write("open/p/file", "new\n")
    assert call("workspace_push", name="w")["folders"][0]["changes"][0]["path"] == "file"
    call("workspace_export", name="w", output=f"{top}/open/out")
    assert call("workspace_import", file=f"{top}/open/out", name="copy")["dropped"] == []

    # A file that the operator made under no limits is held to them too.
    sandbox.microagent("create", "wide", "--image", "local/busybox", "--size-mib", "16", "-p", "0.0.0.0:0:80")
    sandbox.microagent("export", "wide", "-o", "open/wide")
    with refused("policy_denied"):
        call("workspace_import", file=f"{top}/open/wide", name="narrow", trust=True)
    assert "--allow-publish" in call("workspace_import", file=f"{top}/open/wide", name="narrow")["dropped"][0]


def test_a_day_from_python(sandbox):
    file, pushes = sandbox.write("p/file", "1\n2\n3\n"), queue.Queue()
    with Workspace(**TINY, volume=["p:/p"], workdir="/p", size_mib=16) as workspace:
        job = workspace.spawn("read word; echo $word; echo end >&2", interactive=True)
        job.write("hi\n", close=True)
        assert "".join(output.stdout for output in job.follow()) == "hi\n"
        assert (job.wait(), job.read(3).stderr, job.status()["status"]) == (0, "end\n", "exited")
        assert workspace.job(workspace.exec("sleep 600", detach=True).id).wait(0.1) is None
        with pytest.raises(microagent.CommandError):
            workspace.spawn(["absent"])

        workspace.exec(SERVE).check()
        port = workspace.add_port(80)
        if SAVES_MEMORY:
            workspace.suspend()
        else:
            with pytest.raises(microagent.UnsupportedError):
                workspace.suspend()
        assert page(port) == b"page\n"
        workspace.remove_port(port)
        assert workspace.ports()["published"] == []

        with workspace.watch(on_push=pushes.put):
            assert pushes.get()["folders"] == []
            sandbox.write("p/file", "host\n2\n3\n")
            eventually("it has arrived", lambda: workspace.read_text("file") == "host\n2\n3\n")
        workspace.write("file", "guest\n2\nguest\n")
        sandbox.write("p/file", "again\n2\n3\n")
        assert not workspace.push()["ok"] and workspace.sync(ours=True)["ok"]
        with open(file) as merged:
            assert merged.read() == "again\n2\nguest\n"
        workspace.push()

        assert f"Host {workspace.name}.microagent" in workspace.client.ssh_config(workspace.name)
        assert workspace.export("out")["memory"] == SAVES_MEMORY
        with Workspace.import_file("out", name="copy") as copy:
            assert copy.read_text("file") == "again\n2\nguest\n"
    assert sandbox.names() == []


def test_jobs_and_watches_with_asyncio(sandbox):
    async def main():
        sandbox.write("p/file", "old\n")
        async with AsyncWorkspace(**TINY, volume=["p:/p"], size_mib=16) as workspace, workspace.watch():
            job = await workspace.spawn("until grep new /p/file; do sleep 0.1; done")
            sandbox.write("p/file", "new\n")
            assert "".join([output.stdout async for output in job.follow()]) == "new\n"
            assert await workspace.job(job.id).wait() == 0

    asyncio.run(main())
