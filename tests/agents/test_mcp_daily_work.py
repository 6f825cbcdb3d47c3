"""What a model needs of `serve mcp`: few tools, answers in time, results that fit, and HTTP as well as stdio."""

import base64
import json
import struct
import subprocess
import zlib
from pathlib import Path

import httpx2
import pytest
from mcp.client.streamable_http import streamable_http_client
from sandbox import CLIENTS, IS_SOAK, NODE, PROGRAM, TINY, eventually
from servers import Mcp, refused


def png(side):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    head, rows = struct.pack(">IIBBBBB", side, side, 8, 0, 0, 0, 0), zlib.compress(bytes(side * (side + 1)), 0)
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", head) + chunk(b"IDAT", rows) + chunk(b"IEND", b"")


PNG = png(300)


def envelope(server, tool, /, **fields):
    return server.begin(tool, fields).result().structured_content


def test_the_default_list_is_small_and_any_tool_can_be_called(closing):
    server = closing(Mcp([]))
    tools = server.portal.call(server.client.list_tools).tools
    size = len(json.dumps([[tool.name, tool.description, tool.input_schema] for tool in tools]))
    print(f"{len(tools)} tools in {size} bytes")
    assert 10 <= len(tools) <= 14 and size <= 12_000
    assert "profiles_list" not in [tool.name for tool in tools] and server.call("profiles_list")["profiles"]
    fields = {tool.name: tool.input_schema["properties"].keys() for tool in tools}
    assert fields["workspace_run"] & fields["workspace_exec"] >= {"command", "cwd", "env", "stdin", "timeout"}


def test_a_long_command_is_started_followed_and_finished_with_the_default_tools(closing):
    """A soak takes three minutes, with the default flags and a client's usual limit."""
    count, flags = (180, []) if IS_SOAK else (6, ["--job-after", "2"])
    server = closing(Mcp(flags, timeout=60))
    listed = {tool.name for tool in server.portal.call(server.client.list_tools).tools}
    assert listed >= {"workspace_create", "workspace_exec", "job_logs", "call_wait", "workspace_delete"}

    def finish(tool, **fields):
        answer = envelope(server, tool, **fields)
        while "running" in answer:
            answer = envelope(server, "call_wait", id=answer["running"]["id"])
        return answer

    assert finish("workspace_create", name="w", start=True, **TINY)["result"]["state"] == "running"
    line = f"cat; for i in $(seq {count}); do echo $i; sleep 1; done; exit 3"
    first = finish("workspace_exec", name="w", command=line, stdin="in\n")
    result, printed = first["result"], first["result"]["stdout"]
    assert (result["status"], result["exit_code"]) == ("running", None)
    assert "job_logs" in first["notices"][0] and result["id"] in first["notices"][0]
    while result["exit_code"] is None:
        fields = {"id": result["id"], "offset": result.get("next_offset", 0), "until_end": True}
        result = finish("job_logs", name="w", **fields)["result"]
        printed += result["stdout"]
    assert result["exit_code"] == 3 and printed.split() == ["in", *map(str, range(1, count + 1))]
    assert finish("workspace_delete", name="w", force=True)["result"]["deleted"]


def test_any_other_long_call_goes_on_until_it_is_waited_for_or_cancelled(sandbox, mcp):
    server = mcp(job_after=1)
    short, long = (server.begin("workspace_run", TINY | {"command": f"echo begun; sleep {time}"}) for time in (7, 600))
    short, long = (call.result().structured_content["running"]["id"] for call in (short, long))
    eventually(
        "it has printed", lambda: envelope(server, "call_wait", id=long)["running"]["recent_output"] == "begun\n"
    )
    assert envelope(server, "call_wait", id=long, cancel=True)["notices"] == ["It was cancelled."]
    eventually("the other has ended", lambda: "running" not in envelope(server, "call_wait", id=short))
    assert server.call("call_wait", id=short)["result"]["stdout"] == "begun\n"
    with refused("not_found", "job_logs"):
        server.call("call_wait", id="0a1b2c3d")
    sandbox.await_nothing_left()


def test_results_keep_both_ends_pictures_are_images_and_one_thing_has_one_name(sandbox, mcp):
    call = (server := mcp()).call
    line = "seq 1 30000; pwd; echo FAILED; exit 1"
    call("workspace_create", name="w", start=True, cwd="/work", **TINY)
    job = call("workspace_exec", name="w", command=line, cwd="/tmp", detach=True)["id"]
    for result in [
        call("workspace_run", command=line, cwd="/tmp", timeout_ms=100_000, **TINY)["result"],
        call("workspace_exec", name="w", exec=line, workdir="/tmp"),
        call("job_logs", name="w", id=job, until_end=True),
    ]:
        assert result["stdout"].startswith("1\n2\n") and result["stdout"].endswith("30000\n/tmp\nFAILED\n")
        assert " bytes left out]" in result["stdout"] and len(json.dumps(result)) < 25_000
    with refused("permanent", "both command and exec"):
        call("workspace_run", command="true", exec="true", **TINY)

    call("workspace_write_file", name="w", path="plot", content=base64.b64encode(PNG).decode(), encoding="base64")
    text, image = server.begin("workspace_read_file", {"name": "w", "path": "/work/plot"}).result().content
    assert (image.type, image.mime_type, base64.b64decode(image.data)) == ("image", "image/png", PNG)
    assert len(text.text) < 500
    assert base64.b64decode(call("workspace_read_file", name="w", path="plot", encoding="base64")["content"])[:8] in PNG

    server.sh("w", "head -c 999 plot > cut; echo 'GIF89a is a format for pictures' > notes")
    assert all(call("workspace_read_file", name="w", path=path)["content"] for path in ("cut", "notes"))

    sandbox.microagent("create", "theirs", "--image", "local/busybox")
    with refused("not_found", "theirs is a workspace of this server's operator", "Choose another name"):
        call("workspace_exec", name="theirs", command="true")
    with refused("conflict", "theirs is a workspace of this server's operator", "Choose another name"):
        call("workspace_create", name="theirs", **TINY)


def test_it_is_served_over_http_with_that_servers_token_and_limits(sandbox, http, closing):
    server = http()
    hello = {"jsonrpc": "2.0", "id": 1, "method": "ping"}
    assert server.request("POST", "/mcp", hello, Authorization="Bearer wrong").status == 401
    assert server.request("POST", "/mcp", hello, Origin="http://elsewhere.test").status == 403
    assert server.request("POST", "/mcp", "[" + "0," * 200_000 + "0]").status == 400

    client = httpx2.AsyncClient(headers={"Authorization": f"Bearer {server.token}"}, timeout=300)
    client = closing(Mcp([], streamable_http_client(f"{server.url}/mcp", http_client=client)))
    assert len(client.portal.call(client.client.list_tools).tools) <= 14
    with refused("policy_denied", "--allow-path"):
        client.call("workspace_run", volume=[f"{sandbox.path}:/work"], **TINY)
    run = client.begin("workspace_run", TINY | {"command": "sleep 600"})
    eventually("it has a VM", sandbox.machines)
    run.cancel()
    sandbox.await_nothing_left()


@pytest.mark.parametrize("transport", ["stdio", "http"])
def test_the_official_javascript_client_runs_a_command(sandbox, http, transport):
    server = http() if transport == "http" else None
    where = [f"{server.url}/mcp", server.token] if server else [PROGRAM]
    command = [NODE, Path(__file__).with_name("mcp_client.cjs"), CLIENTS, *where]
    assert subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout == b"hi\n"
