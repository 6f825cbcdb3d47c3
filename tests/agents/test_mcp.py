"""`serve mcp`, under the official client and by hand."""

import json
import os
import subprocess
from pathlib import Path

import pytest
from sandbox import PROGRAM, TINY, eventually
from servers import refused

CONTRACT = {
    "workspace": """run dispatch create exec start wait inspect halt stop kill quarantine pause resume delete result
        logs events egress stats diff sync list read_file write_file list_files clone fork""",
    "snapshot": "create list delete",
    "artifacts": "list get",
    "images": "list pull delete",
    "profiles": "list",
    "doctor": "check",
    "kernel": "verify",
}


def test_the_tools_are_listed_with_schemas_and_hints(mcp):
    server = mcp()
    tools = {tool.name: tool for tool in server.portal.call(server.client.list_tools).tools}
    assert tools.keys() >= {f"{group}.{verb}" for group, verbs in CONTRACT.items() for verb in verbs.split()} | {"cp"}
    for tool in tools.values():
        fields, hints = tool.input_schema["properties"], tool.annotations
        assert 10 < len(tool.description) < 300 and "result" in tool.output_schema["properties"], tool.name
        assert all(field["description"] for field in fields.values()), tool.name
        assert ("idempotency_key" in fields) != hints.read_only_hint, tool.name
    assert tools["workspace.delete"].annotations.destructive_hint
    assert tools["workspace.diff"].annotations.read_only_hint
    assert not tools["workspace.fork"].annotations.destructive_hint
    assert "Host paths that you may name: none" in server.client.instructions


def test_a_client_creates_writes_runs_forks_reads_and_deletes(sandbox, mcp):
    call = (server := mcp()).call
    server.started("a", label={"job": "7"})
    call("workspace.write_file", name="a", path="/work/job.sh", content="#!/bin/sh\necho é$1 > /work/out\n", mode="755")
    assert (
        server.sh("a", "/work/job.sh 1; cat; echo $X $PWD", stdin="in ", env={"X": "x"}, cwd="/work") == "in x /work\n"
    )

    assert [child["state"] for child in call("workspace.fork", source="a", target="b")["workspaces"]] == ["running"]
    assert call("workspace.exec", name="b", argv=["/work/job.sh", "2"])["exit_code"] == 0
    assert [call("workspace.read_file", name=name, path="/work/out")["content"] for name in "ab"] == ["é1\n", "é2\n"]
    listed = call("workspace.list_files", name="b", path="/work")["entries"]
    assert [(entry["name"], entry["mode"]) for entry in listed] == [("job.sh", "0755"), ("out", "0644")]
    failed = call("workspace.exec", name="b", command="echo no >&2; exit 3")
    assert (failed["exit_code"], failed["stderr"]) == (3, "no\n")
    assert call("workspace.exec", name="b", argv=["sleep", "600"], timeout_ms=200)["status"] == "timed_out"

    # Each of these has its result checked against its schema.
    call("snapshot.create", name="a", tag="t")
    assert [snapshot["tag"] for snapshot in call("snapshot.list", name="a")["snapshots"]] == ["t"]
    assert call("snapshot.delete", name="a", tag="t")["deleted"]
    assert call("workspace.wait", name="a", timeout=0.1)["timed_out"]
    assert [call(f"workspace.{verb}", name="a")["state"] for verb in ("pause", "resume")] == ["paused", "running"]
    for tool in ["workspace.logs", "workspace.events", "workspace.egress", "workspace.stats", "artifacts.list"]:
        assert call(tool, name="a")
    for tool in ["images.list", "profiles.list", "kernel.verify"]:
        assert call(tool)
    assert call("workspace.halt", name="b")["state"] == "halted"
    assert call("workspace.clone", source="b", target="c")["state"] == "prepared"
    assert [one["name"] for one in call("workspace.list", filter=["label=job=7"], live=True)["workspaces"]] == ["a"]

    assert all(call("workspace.delete", name=name, force=True)["deleted"] for name in "abc")
    assert call("workspace.list")["workspaces"] == []
    sandbox.await_nothing_left()


def test_a_client_edits_an_allowed_project_with_an_allowed_secret(sandbox, mcp):
    main, key = sandbox.write("project/main.txt", "old\n"), sandbox.write("project/.env", "hunter2-hunter2")
    call = (server := mcp("--allow-path", "project", "--allow-secret", f"KEY=file:{key}")).call
    server.started("w", volume=[f"{Path(main).parent}:/work"], secret=["KEY"], secret_host=["KEY=api.example.test"])
    seen = server.sh("w", "ls -A /work; echo $KEY; echo new > /work/main.txt").split()
    assert seen[0] == "main.txt" and len(seen) == 2 and "hunter2" not in seen[1]

    diff = call("workspace.diff", name="w", patch=True)
    assert "-old\n+new\n" in diff["patch"] and Path(main).read_text() == "old\n"
    call("workspace.sync", name="w", expect=diff["digest"])
    assert Path(main).read_text() == "new\n"

    server.sh("w", "echo theirs > /work/main.txt")
    Path(main).write_text("mine\n")
    assert server.begin("workspace.sync", {"name": "w"}).result().structured_content["ok"] is False
    assert Path(main).read_text() == "mine\n"


def test_output_is_bounded_and_a_repeated_key_gives_the_first_result(mcp):
    call = (server := mcp()).call
    server.started("w")
    flood = call("workspace.exec", name="w", command="yes é | head -c 300000 | tee /big")
    assert (
        flood["stdout_truncated"] and not flood["stderr_truncated"] and 60_000 < len(flood["stdout"].encode()) < 70_000
    )
    assert call("workspace.exec", name="w", command="cat /big", output_limit_bytes_stdout=3)["stdout"] == "é\n"
    assert call("workspace.exec", name="w", command="cat /big >&2", output_limit_bytes_stderr=3)["stderr"] == "é\n"
    assert call("doctor.check")["verdict"] == ("ok" if os.environ["MICROAGENT_BACKEND"] == "kvm" else "degraded")
    with refused("permanent", "output_limit_bytes_stdout", "1048576"):
        call("workspace.exec", name="w", command="true", output_limit_bytes_stdout=1 << 30)
    pages = [call("workspace.read_file", name="w", path="/big")]
    while pages[-1]["truncated"]:
        pages.append(call("workspace.read_file", name="w", path="/big", offset=pages[-1]["next_offset"]))
    assert len(pages) == 5 and "".join(page["content"] for page in pages) == "é\n" * 100_000

    count = "echo >> /count; wc -l < /count"
    assert [server.sh("w", count, idempotency_key=key) for key in "aab"] == ["1\n", "1\n", "2\n"]
    with refused("conflict", "idempotency_key"):
        server.sh("w", "true", idempotency_key="a")


def test_a_long_call_reports_progress_and_cancelling_it_ends_its_guest(sandbox, mcp):
    server, reports = mcp(), []

    async def report(progress, _total, message):
        reports.append((progress, message))

    run = server.begin("workspace.dispatch", TINY | {"exec": "sleep 600"}, progress_callback=report)
    eventually("it has reported twice", lambda: len(reports) >= 2 and sandbox.machines())
    assert reports[0][0] < reports[1][0] and reports[0][1]
    run.cancel()
    sandbox.await_nothing_left()

    server.started("w")
    command = server.begin("workspace.exec", {"name": "w", "command": "sleep 600"})
    eventually("it runs", lambda: server.sh("w", "pidof sleep || true"))
    command.cancel()
    eventually("it has been killed", lambda: not server.sh("w", "pidof sleep || true"))


def test_bad_arguments_name_their_field(mcp):
    call = mcp().call
    with refused("permanent", "imge", "image"):
        call("workspace.run", imge="local/busybox")
    with refused("permanent", "argv should be a list"):
        call("workspace.run", image="local/busybox", argv="echo hi")
    with refused("permanent", "name is missing"):
        call("workspace.start")
    with refused("permanent", "memory"):
        call("workspace.create", name="w", memory="lots", **TINY)
    with refused("permanent", "16 MiB"):
        call("workspace.write_file", name="w", path="/a", content="x" * (17 << 20))
    with refused("not_found"):
        call("workspace.inspect", name="w")


@pytest.fixture
def by_hand(closing):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    server = closing(subprocess.Popen([PROGRAM, "serve", "mcp"], bufsize=0, **pipes))
    hello = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "test", "version": "1"}}
    server.send = lambda **message: server.stdin.write(json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\r\n")
    server.receive = lambda: json.loads(server.stdout.readline())
    server.stdin.write("\ufeff".encode())
    server.send(id=0, method="initialize", params=hello)
    assert server.receive()["result"]["serverInfo"]["name"] == "microagent"
    server.send(method="notifications/initialized")
    return server


def test_malformed_lines_are_answered_and_the_server_goes_on(by_hand):
    for line, code in [(b"{oops", -32700), (b"\xff", -32700), (b"[" * 100_000, -32700), (b"x" * (65 << 20), -32600)]:
        by_hand.stdin.writelines([b"\n", line, b"\n"])
        error = by_hand.receive()["error"]
        assert (error["code"], error["data"]["error"]["kind"]) == (code, "permanent")
    by_hand.send(id=1, method="tools/call", params={"name": "workspace.upload"})
    assert by_hand.receive()["error"]["data"]["error"]["kind"] == "not_found"
    by_hand.send(id=2, method="ping")
    assert by_hand.receive() == {"jsonrpc": "2.0", "id": 2, "result": {}}


def test_a_client_that_leaves_takes_its_run_along_and_saw_only_protocol(sandbox, by_hand):
    by_hand.send(id=1, method="tools/call", params={"name": "workspace.run", "arguments": TINY | {"exec": "echo hi"}})
    assert by_hand.receive()["result"]["structuredContent"]["result"]["result"]["stdout"] == "hi\n"
    sandbox.await_nothing_left()
    by_hand.send(id=2, method="tools/call", params={"name": "workspace.run", "arguments": TINY | {"exec": "sleep 600"}})
    eventually("it has a VM", sandbox.machines)
    by_hand.stdin.close()
    assert all(json.loads(line)["jsonrpc"] == "2.0" for line in by_hand.stdout) and by_hand.wait() == 0
    sandbox.await_nothing_left()
