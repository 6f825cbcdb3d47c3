"""`serve mcp`, under the official client and by hand."""

import json
import os
import re
import socket
import subprocess
from pathlib import Path

import pytest
from sandbox import PROGRAM, TINY, eventually
from servers import peak_memory, refused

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
    assert tools.keys() >= {f"{group}_{verb}" for group, verbs in CONTRACT.items() for verb in verbs.split()} | {"cp"}
    del tools["call_wait"]
    for tool in tools.values():
        fields, hints = tool.input_schema["properties"], tool.annotations
        assert 10 < len(tool.description) < 300 and "result" in tool.output_schema["properties"], tool.name
        assert all(field["description"] for field in fields.values()), tool.name
        assert ("idempotency_key" in fields) != hints.read_only_hint, tool.name
    assert tools["workspace_delete"].annotations.destructive_hint
    assert tools["workspace_diff"].annotations.read_only_hint
    assert not tools["workspace_fork"].annotations.destructive_hint
    assert "Host paths that you may name: none" in server.client.instructions


@pytest.mark.parametrize("listed", ["default", "all"])
def test_names_and_schemas_suit_the_strictest_clients(mcp, listed):
    server = mcp(tools=listed)
    tools = server.portal.call(server.client.list_tools).tools
    for tool in tools:
        # Clients put the server's name before the tool's, and the whole must match.
        assert re.fullmatch("[A-Za-z0-9_-]{1,64}", f"mcp__microagent__{tool.name}")
        schema = tool.input_schema
        assert schema["type"] == "object" and schema.keys() == {
            "type",
            "properties",
            "required",
            "additionalProperties",
        }
        for name, field in schema["properties"].items():
            assert re.fullmatch("[a-z0-9_]{1,64}", name) and isinstance(field["type"], str), (tool.name, name)
            assert ("items" in field) == (field["type"] == "array"), (tool.name, name)

    prose = " ".join([server.client.instructions, *(tool.description for tool in tools)])
    mentioned = set(re.findall(r"\b(?:workspace|snapshot|images|artifacts|job)[._][a-z_]+", prose))
    assert "workspace_exec" in mentioned and mentioned <= {tool.name for tool in tools}
    with pytest.raises(Exception, match="no tool named"):
        server.call("workspace.list")
    # Gemini CLI adds this field to its calls.
    assert server.call("workspace_list", wait_for_previous=True) == {"workspaces": []}


def test_errors_say_that_a_client_passes_on_few_variables(sandbox, mcp):
    with socket.create_server(("127.0.0.1", 0)) as spare:
        closed = f"127.0.0.1:{spare.getsockname()[1]}"
    call = mcp("--allow-secret", "UNSET_KEY", "--secret-host", "UNSET_KEY=a.test", "--egress-allow", closed).call
    with refused("not_found", "UNSET_KEY is not set", "`env` in the client's settings"):
        call("workspace_run", exec="true", secret=["UNSET_KEY"], **TINY)
    with refused("not_found", "MICROAGENT_STATE_DIR", str(sandbox.state)):
        call("workspace_create", name="w", image="local/elsewhere")
    with refused("transient", "no HTTPS_PROXY"):
        call("images_pull", image=f"{closed}/app")


def test_a_client_creates_writes_runs_forks_reads_and_deletes(sandbox, mcp):
    call = (server := mcp()).call
    server.started("a", label={"job": "7"}, workdir="/work")
    call("workspace_write_file", name="a", path="job.sh", content="#!/bin/sh\necho é$1 > /work/out\n", mode="755")
    assert (
        server.sh("a", "/work/job.sh 1; cat; echo $X $PWD", stdin="in ", env={"X": "x"}, cwd="/work") == "in x /work\n"
    )

    assert [child["state"] for child in call("workspace_fork", source="a", target="b")["workspaces"]] == ["running"]
    assert call("workspace_exec", name="b", argv=["/work/job.sh", "2"])["exit_code"] == 0
    assert [call("workspace_read_file", name=name, path="./out")["content"] for name in "ab"] == ["é1\n", "é2\n"]
    listed = call("workspace_list_files", name="b", path=".")["entries"]
    assert [(entry["name"], entry["mode"]) for entry in listed] == [("job.sh", "0755"), ("out", "0644")]
    assert server.sh("b", "mkdir sub") == "" and server.sh("b", "pwd", cwd="sub") == "/work/sub\n"
    failed = call("workspace_exec", name="b", command="echo no >&2; exit 3")
    assert (failed["exit_code"], failed["stderr"]) == (3, "no\n")
    assert call("workspace_exec", name="b", argv=["sleep", "600"], timeout_ms=200)["status"] == "timed_out"

    # Each of these has its result checked against its schema.
    call("snapshot_create", name="a", tag="t")
    assert [snapshot["tag"] for snapshot in call("snapshot_list", name="a")["snapshots"]] == ["t"]
    assert call("snapshot_delete", name="a", tag="t")["deleted"]
    assert call("workspace_wait", name="a", timeout=0.1)["timed_out"]
    assert [call(f"workspace_{verb}", name="a")["state"] for verb in ("pause", "resume")] == ["paused", "running"]
    for tool in ["workspace_logs", "workspace_events", "workspace_egress", "workspace_stats", "artifacts_list"]:
        assert call(tool, name="a")
    for tool in ["images_list", "profiles_list", "kernel_verify"]:
        assert call(tool)
    assert call("workspace_halt", name="b")["state"] == "halted"
    assert call("workspace_clone", source="b", target="c")["state"] == "prepared"
    assert [one["name"] for one in call("workspace_list", filter=["label=job=7"], live=True)["workspaces"]] == ["a"]

    assert all(call("workspace_delete", name=name, force=True)["deleted"] for name in "abc")
    assert call("workspace_list")["workspaces"] == []
    sandbox.await_nothing_left()


def test_a_client_edits_an_allowed_project_with_an_allowed_secret(sandbox, mcp):
    main, key = sandbox.write("project/main.txt", "old\n"), sandbox.write("project/key.txt", "hunter2-hunter2")
    secret = ["--allow-secret", f"KEY=file:{key}", "--secret-host", "KEY=api.example.test"]
    # The file of a secret that the workspace does not use is left out too.
    unused = sandbox.write("project/unused.txt", "hunter3")
    secret += ["--allow-secret", f"UNUSED=file:{unused}", "--secret-deliver", "UNUSED"]
    call = (server := mcp("--allow-path", "project", *secret)).call
    server.started("w", volume=[f"{Path(main).parent}:/work"], secret=["KEY"], include=["*.txt"])
    seen = server.sh("w", "ls -A /work; echo $KEY; echo new > /work/main.txt").split()
    assert seen[0] == "main.txt" and len(seen) == 2 and "hunter2" not in seen[1]

    diff = call("workspace_diff", name="w", patch=True)
    assert "-old\n+new\n" in diff["patch"] and Path(main).read_text() == "old\n"
    call("workspace_sync", name="w", expect=diff["digest"])
    assert Path(main).read_text() == "new\n"

    server.sh("w", "echo theirs > /work/main.txt")
    Path(main).write_text("mine\n")
    assert server.begin("workspace_sync", {"name": "w"}).result().structured_content["ok"] is False
    assert Path(main).read_text() == "mine\n"


def test_output_is_bounded_and_a_repeated_key_gives_the_first_result(mcp):
    call = (server := mcp()).call
    server.started("w")
    flood = call("workspace_exec", name="w", command="yes é | head -c 300000 | tee /big")
    assert flood["stdout_truncated"] and not flood["stderr_truncated"] and "\ufffd" not in flood["stdout"]
    assert 16_000 < len(flood["stdout"].encode()) <= 16_384
    assert call("workspace_exec", name="w", command="cat /big", output_limit_bytes_stdout=3)["stdout"] == "é\n"
    assert call("workspace_exec", name="w", command="cat /big >&2", output_limit_bytes_stderr=3)["stderr"] == "é\n"
    assert call("doctor_check")["verdict"] == ("ok" if os.environ["MICROAGENT_BACKEND"] == "kvm" else "degraded")
    with refused("permanent", "output_limit_bytes_stdout", "1048576"):
        call("workspace_exec", name="w", command="true", output_limit_bytes_stdout=1 << 30)
    pages = [call("workspace_read_file", name="w", path="/big")]
    while pages[-1]["truncated"]:
        pages.append(call("workspace_read_file", name="w", path="/big", offset=pages[-1]["next_offset"]))
    assert len(pages) == 10 and "".join(page["content"] for page in pages) == "é\n" * 100_000

    count = "echo >> /count; wc -l < /count"
    assert [server.sh("w", count, idempotency_key=key) for key in "aab"] == ["1\n", "1\n", "2\n"]
    with refused("conflict", "idempotency_key"):
        server.sh("w", "true", idempotency_key="a")


def test_a_long_call_reports_progress_and_cancelling_it_ends_its_guest(sandbox, mcp):
    server, reports = mcp(), []

    async def report(progress, _total, message):
        reports.append((progress, message))

    run = server.begin("workspace_dispatch", TINY | {"exec": "sleep 600"}, progress_callback=report)
    eventually("it has reported twice", lambda: len(reports) >= 2 and sandbox.machines())
    assert reports[0][0] < reports[1][0] and reports[0][1]
    run.cancel()
    sandbox.await_nothing_left()

    server.started("w")
    command = server.begin("workspace_exec", {"name": "w", "command": "sleep 600"})
    eventually("it runs", lambda: server.sh("w", "pidof sleep || true"))
    command.cancel()
    eventually("it has been killed", lambda: not server.sh("w", "pidof sleep || true"))


def test_bad_arguments_name_their_field(mcp):
    call = mcp().call
    with refused("permanent", "imge", "image"):
        call("workspace_run", imge="local/busybox")
    with refused("permanent", "argv should be a list"):
        call("workspace_run", image="local/busybox", argv="echo hi")
    with refused("permanent", "name is missing"):
        call("workspace_start")
    with refused("permanent", "memory"):
        call("workspace_create", name="w", memory="lots", **TINY)
    with refused("permanent", "16 MiB"):
        call("workspace_write_file", name="w", path="/a", content="x" * (17 << 20))
    with refused("not_found"):
        call("workspace_inspect", name="w")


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
    by_hand.send(id=1, method="tools/call", params={"name": "workspace_upload"})
    assert by_hand.receive()["error"]["data"]["error"]["kind"] == "not_found"
    by_hand.send(id=2, method="ping")
    assert by_hand.receive() == {"jsonrpc": "2.0", "id": 2, "result": {}}


def test_a_request_of_millions_of_items_is_refused_before_it_is_parsed(by_hand):
    start = b'{"jsonrpc":"2.0","method":"tools/call","params":{"name":"workspace_run","arguments":{"argv":['
    by_hand.stdin.writelines([start, b"0," * 7_000_000, b'0]}},"id":7}\n'])
    answer = by_hand.receive()
    assert peak_memory(by_hand) < 100 << 20
    assert answer["id"] == 7 and "items" in answer["error"]["message"]


def test_a_client_that_leaves_takes_its_run_along_and_saw_only_protocol(sandbox, by_hand):
    by_hand.send(id=1, method="tools/call", params={"name": "workspace_run", "arguments": TINY | {"exec": "echo hi"}})
    assert by_hand.receive()["result"]["structuredContent"]["result"]["result"]["stdout"] == "hi\n"
    sandbox.await_nothing_left()
    by_hand.send(id=2, method="tools/call", params={"name": "workspace_run", "arguments": TINY | {"exec": "sleep 600"}})
    eventually("it has a VM", sandbox.machines)
    by_hand.stdin.close()
    assert all(json.loads(line)["jsonrpc"] == "2.0" for line in by_hand.stdout) and by_hand.wait() == 0
    sandbox.await_nothing_left()
