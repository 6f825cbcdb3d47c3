"""`serve http`."""

import hashlib
import json
import os
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPResponse

import pytest
from sandbox import IS_SOAK, PROGRAM, TINY, eventually
from servers import Refused, events, peak_memory, refused

from microagent import Client

STREAMED = {"Accept": "text/event-stream"}


def refusal(response):
    return response.status, Refused(json.loads(response.body)).kind


def answer_on(connection):
    response = HTTPResponse(connection)
    response.begin()
    response.body = response.read()
    return response


def test_each_protected_route_refuses_a_missing_or_wrong_token(http):
    server = http()
    assert server.token_file.stat().st_mode & 0o777 == 0o600 and len(server.routes) > 35
    wrong = [None, "Bearer ", f"Bearer {server.token[:-1]}", f"Bearer {server.token}0", f"Basic {server.token}"]
    for method, path, _ in server.routes:
        for header in wrong:
            response = server.request(method, re.sub("{.*?}", "w", path), Authorization=header)
            if path in ("/v1/health", "/v1/openapi.json"):
                assert response.status == 200
            else:
                assert refusal(response) == (401, "policy_denied") and response.getheader("WWW-Authenticate"), path
    assert server.request("GET", "/v1/workspaces", Authorization=f"bearer {server.token}").status == 200


def test_a_web_page_is_refused_even_with_the_token(http):
    server = http()
    for header in [
        {"Host": "evil.test"},
        {"Host": "localhost.evil.test"},
        {"Origin": "http://evil.test"},
        {"Origin": "null"},
    ]:
        for path in ["/v1/health", "/v1/workspaces"]:
            assert refusal(server.request("GET", path, **header)) == (403, "policy_denied"), header
    for header in [{"Host": "LOCALHOST:1"}, {"Host": "[::1]"}, {"Origin": server.url}]:
        assert server.request("GET", "/v1/workspaces", **header).status == 200


def test_it_listens_only_on_loopback_or_a_private_socket_with_a_sound_token(sandbox, http):
    short = sandbox.write("short", "secret\n")
    for flags, words in [(["--host", "0.0.0.0"], "not a loopback"), (["--token-file", short], "16 to 1024")]:
        ended = subprocess.run([PROGRAM, "serve", "http", *flags], capture_output=True, text=True)
        assert ended.returncode == 1 and words in ended.stderr

    saved = sandbox.write("token", "\ufeff\r\n0123456789abcdef\r\n")
    server = http("--socket", "s", "--token-file", saved)
    assert (sandbox.path / "s").stat().st_mode & 0o777 == 0o600
    assert (
        Client(server.url, token="0123456789abcdef").workspaces()
        == Client(server.url, token_file=saved).workspaces()
        == []
    )
    server.close()
    assert server.process.returncode == 0 and not (sandbox.path / "s").exists()


@pytest.mark.parametrize(
    ("method", "path", "body", "status", "words"),
    [
        ("POST", "/v1/run", "{oops", 400, "line 1"),
        ("POST", "/v1/run", "[]", 400, "not a JSON object"),
        ("POST", "/v1/run", b"\xff", 400, "UTF-8"),
        ("POST", "/v1/run", '{"argv":' + "[" * 100_000, 400, "recursion"),
        ("POST", "/v1/run", {"imge": "x"}, 400, "imge"),
        ("POST", "/v1/run", {"image": "x", "cpus": "two"}, 400, "cpus: it is not a number"),
        ("POST", "/v1/run", {"image": "x", "argv": ["a"] * 10_001}, 400, "10000"),
        ("POST", "/v1/run?image=x", None, 400, "no query"),
        ("POST", "/v1/workspaces/w/exec", {"name": "other", "command": "true"}, 400, "given twice"),
        ("POST", "/v1/workspaces/w/exec", '\ufeff{"command": "true"}\r\n'.encode(), 404, "no workspace named w"),
        ("GET", "/v1/workspaces/..%2Fimages", None, 400, "../images"),
        ("GET", "/v1/workspaces/w/logs?follow=true", None, 400, "follow"),
        ("GET", "/v1/nothing", None, 404, "openapi.json"),
        ("PATCH", "/v1/run", None, 405, "method"),
    ],
    ids=lambda value: repr(value)[:24],
)
def test_a_bad_request_gets_an_error_that_names_its_cause(http, method, path, body, status, words):
    response = http().request(method, path, body)
    assert response.status == status and words in Refused(json.loads(response.body)).text


def test_large_and_slow_requests_are_refused_and_leave_a_file_whole(http):
    server = http()
    server.started("w")
    server.sh("w", "echo old > /file")
    slow_head = server.raw("POST /v1/run HTTP/1.1\r\n")
    slow_body = server.raw("POST /v1/run HTTP/1.1\r\n{head}\r\nContent-Length: 9\r\n\r\n ")
    upload = "PUT /v1/workspaces/w/files?path=/file HTTP/1.1\r\n{head}\r\nContent-Length: 9\r\n\r\nnew"
    slow_file = server.raw(upload)
    server.raw(upload).close()

    large = server.raw("POST /v1/run HTTP/1.1\r\n{head}\r\nContent-Length: 99999999999\r\n\r\n")
    assert refusal(answer_on(large)) == (413, "permanent")
    endless = server.raw("POST /v1/run HTTP/1.1\r\n{head}\r\nTransfer-Encoding: chunked\r\n\r\nfffffff\r\n")
    endless.sendall(b" " * ((16 << 20) + 1))
    assert refusal(answer_on(endless)) == (413, "permanent")

    assert refusal(answer_on(slow_body)) == refusal(answer_on(slow_file)) == (408, "transient")
    assert slow_head.recv(1) == b""
    assert server.sh("w", "cat /file") == "old\n"


def test_a_request_of_millions_of_items_is_refused_before_it_is_parsed(http):
    server = http()
    for items in ["0," * 7_000_000, ("[" * 100 + "]" * 100 + ",") * 70_000]:
        response = server.request("POST", "/v1/run", f'{{"image": "x", "argv": [{items}0]}}')
        assert peak_memory(server.process) < 100 << 20
        assert response.status == 400 and "items" in Refused(json.loads(response.body)).text
    # Punctuation in a string is not counted.
    with refused("not_found"):
        server.call("workspace_exec", name="w", command="cat", stdin='\\",]}' * 200_000)


def test_a_command_with_an_idempotency_key_runs_once_though_its_connection_drops(http):
    server = http()
    server.started("w")
    path, line = "/v1/workspaces/w/exec", "echo >> /$NAME; until test -e /go; do sleep 0.1; done; wc -l < /$NAME"
    keyed = [{"command": line, "env": {"NAME": key}, "idempotency_key": key} for key in ("json", "events")]
    connections = [
        server.send("POST", path, keyed[0]),
        server.send("POST", path, keyed[1], **STREAMED),
        server.send("POST", path, {"argv": ["tail", "-f", "/dev/null"]}),
    ]
    eventually("all have begun", lambda: server.sh("w", "cat /json /events && pidof tail || true").strip())
    for connection in connections:
        connection.close()
    # The call with no key is ended, which shows that the server has seen its callers leave.
    eventually("that one has been killed", lambda: not server.sh("w", "pidof tail || true"))
    repeats = [server.send("POST", path, body) for body in keyed]
    server.sh("w", "touch /go")
    answers = [json.loads(repeat.getresponse().read()) for repeat in repeats]
    assert [(answer["exit_code"], answer["stdout"]) for answer in answers] == [(0, "MQo="), (0, "")]
    assert server.sh("w", "cat /json /events") == "\n\n"


def test_output_and_files_are_streamed(http):
    server = http()
    server.started("w")
    line = "echo one; until test -e /go; do sleep 0.1; done; printf '\\377' >&2; exit 4"
    stream = events(server.send("POST", "/v1/workspaces/w/exec", {"command": line}, **STREAMED).getresponse())
    assert next(stream) == ("stdout", b"one\n")
    assert server.request("PUT", "/v1/workspaces/w/files?path=/go").status == 200
    error, (name, result) = stream
    assert (error, name, result["exit_code"]) == (("stderr", b"\xff"), "result", 4)
    assert refusal(server.request("POST", "/v1/workspaces/x/exec", {"command": "true"}, **STREAMED)) == (
        404,
        "not_found",
    )

    # More than any JSON body may hold.
    data = os.urandom(20 << 20)
    assert server.request("PUT", "/v1/workspaces/w/files?path=/a%20b/data", iter([data])).status == 200
    assert server.sh("w", "md5sum < '/a b/data'").split()[0] == hashlib.md5(data).hexdigest()
    assert server.request("GET", "/v1/workspaces/w/files?path=/a+b/data").body == data
    assert server.request("GET", "/v1/workspaces/w/files?path=/a+b/data&offset=5&limit=3").body == data[5:8]
    assert refusal(server.request("GET", "/v1/workspaces/w/files?path=/none")) == (404, "not_found")
    assert refusal(server.request("GET", "/v1/workspaces/w/files?path=/dev/zero")) == (400, "permanent")


@pytest.mark.parametrize("headers", [{}, STREAMED], ids=["json", "events"])
def test_overload_is_refused_and_a_client_that_leaves_ends_its_run(sandbox, http, headers):
    server = http("--max-requests", "1")
    connection = server.send("POST", "/v1/run", TINY | {"exec": "sleep 600"}, **headers)
    eventually("it has a VM", sandbox.machines)
    busy = server.request("GET", "/v1/workspaces")
    assert refusal(busy) == (429, "resource_exhausted") and busy.getheader("Retry-After") == "1"
    assert server.request("GET", "/v1/health").status == 200
    connection.close()
    sandbox.await_nothing_left()
    eventually("there is room", lambda: server.request("GET", "/v1/workspaces").status == 200)


def test_a_restart_lets_calls_finish_and_leaves_workspaces_running(http):
    server = http()
    server.started("w")
    server.sh("w", "sleep 600", detach=True)
    line = "echo begun; sleep 1; echo ended"
    stream = events(server.send("POST", "/v1/workspaces/w/exec", {"command": line}, **STREAMED).getresponse())
    assert next(stream) == ("stdout", b"begun\n")
    server.process.terminate()
    assert [name for name, _ in stream] == ["stdout", "result"] and server.process.wait() == 0

    second = http("--port", server.address.split(":")[1])
    assert second.token == server.token and second.sh("w", "pidof sleep")
    second.process.kill()
    assert http().sh("w", "pidof sleep")


def test_32_clients_at_once_get_their_own_answers(http):
    server, rounds = http(), 100 if IS_SOAK else 2
    server.started("w")

    def client(number):
        return [server.sh("w", f"echo {number}") for _ in range(rounds)] == [f"{number}\n"] * rounds

    with ThreadPoolExecutor(32) as threads:
        assert all(threads.map(client, range(32)))
