"""`serve e2b` by hand: its keys and tokens, its limits, and what happens when it ends."""

import os
import re
import subprocess
import sys
from pathlib import Path

import httpx
import pytest
from e2b import RateLimitException, Sandbox, SandboxState
from sandbox import PROGRAM, ROOT, eventually
from servers import E2b

SMALL = ("--template", "base=local/busybox")

CONTROL_ROUTES = """GET /sandboxes, POST /sandboxes, GET /v2/sandboxes, POST /v2/sandboxes, GET /sandboxes/ID,
    DELETE /sandboxes/ID, POST /sandboxes/ID/connect, POST /sandboxes/ID/resume, POST /sandboxes/ID/pause,
    POST /sandboxes/ID/timeout, POST /sandboxes/ID/fork, POST /sandboxes/ID/snapshots, PUT /sandboxes/ID/network,
    PUT /sandboxes/ID/paused-retention, GET /sandboxes/ID/metrics, GET /snapshots, GET /v2/templates,
    POST /v3/templates, DELETE /templates/base, POST /templates/tags, GET /templates/base/files/00, PUT /uploads/00,
    PUT /uploads/../sandboxes/ID/network, POST /v2/templates/base/builds/0, GET /templates/base/builds/0/status,
    GET /volumes, GET /health, GET /unknown"""

SANDBOX_ROUTES = """GET /health, GET /files?path=/etc/passwd, POST /files?path=/a, POST /process.Process/Start,
    POST /process.Process/List, POST /filesystem.Filesystem/Stat, POST /filesystem.Filesystem/WatchDir, POST /execute,
    GET /contexts, GET /unknown"""


def statuses(url, routes, headers, id=""):
    routes = [route.replace("ID", id).split() for route in routes.split(",")]
    with httpx.Client(headers={name: value for name, value in headers.items() if value}) as client:
        return {client.request(method, url + path, json={}).status_code for method, path in routes}


def test_a_wrong_key_or_token_is_refused_on_every_route(closing):
    server = closing(E2b(*SMALL))
    mine, other = (Sandbox.create(network={"allow_public_traffic": False}) for _ in range(2))
    for key in None, "e2b_" + "0" * 64, server.key[:-1], mine._envd_access_token:
        assert statuses(server.url, CONTROL_ROUTES, {"X-API-Key": key}, mine.sandbox_id) == {401}

    for port in 49983, 49999, 8000:
        by_header = {"E2b-Sandbox-Id": mine.sandbox_id, "E2b-Sandbox-Port": str(port)}
        for target in by_header, {"Host": mine.get_host(port)}:
            for tokens in [
                {},
                {"X-API-Key": server.key},
                {"X-Access-Token": other._envd_access_token},
                {"E2B-Traffic-Access-Token": other.traffic_access_token},
                {"X-Access-Token": mine.traffic_access_token},
            ]:
                assert statuses(server.url, SANDBOX_ROUTES, target | tokens) == {401}, (port, target, tokens)
    traffic_only = {"E2b-Sandbox-Id": mine.sandbox_id, "E2B-Traffic-Access-Token": mine.traffic_access_token}
    assert statuses(server.url, SANDBOX_ROUTES, traffic_only) == {401}
    assert statuses(server.url, "POST /execute", traffic_only | {"E2b-Sandbox-Port": "49999"}) == {401}
    assert statuses(server.url, "GET /", traffic_only | {"E2b-Sandbox-Port": "8000"}) == {502}

    for from_a_page in {"Host": "elsewhere.test"}, {"Origin": f"http://{mine.get_host(8000)}"}:
        assert statuses(server.url, "GET /sandboxes", from_a_page | {"X-API-Key": server.key}) == {403}
    assert mine.is_running() and mine.kill() and other.kill()


def test_the_next_server_takes_over_sandboxes_snapshots_and_timeouts(sandbox, closing):
    with E2b(*SMALL, "--max-workspaces", "3") as first:
        kept, short = Sandbox.create(idempotency_key="once"), Sandbox.create()
        assert Sandbox.create(idempotency_key="once").sandbox_id == kept.sandbox_id
        kept.files.write("file", "kept")
        kept.commands.run("sleep 600", background=True, timeout=0)
        snapshot = kept.create_snapshot("saved")
        with pytest.raises(RateLimitException, match="--max-workspaces"):
            Sandbox.create(retries=0)
        second = subprocess.run([PROGRAM, "serve", "e2b", "--port", "0", *SMALL], capture_output=True, text=True)
        assert second.returncode and "another `serve e2b`" in second.stderr
        short.set_timeout(3)
        first.process.terminate()
        assert first.process.wait() == 0
    eventually("no VM is left", lambda: not sandbox.machines())

    assert closing(E2b(*SMALL)).key == first.key
    eventually("its timeout has been enforced", lambda: len(Sandbox.list().next_items()) == 1)
    assert short.sandbox_id not in sandbox.names()
    (listed,) = Sandbox.list().next_items()
    assert (listed.sandbox_id, listed.state) == (kept.sandbox_id, SandboxState.RUNNING)
    kept = Sandbox.connect(kept.sandbox_id)
    assert kept.files.read("file") == "kept" and len(kept.commands.list()) == (
        os.environ["MICROAGENT_BACKEND"] == "kvm"
    )
    assert [found.snapshot_id for found in Sandbox.list_snapshots().next_items()] == [snapshot.snapshot_id]
    assert kept.kill() and Sandbox.delete_snapshot("saved")
    sandbox.await_nothing_left()


def test_its_text_is_for_a_shell_and_its_key_file_may_be_as_users_save_it(sandbox):
    def serve(key):
        command = [PROGRAM, "--output", "text", "serve", "e2b", "--port", "0", "--until-stdin-closes", *SMALL]
        return subprocess.run(
            [*command, "--token-file", sandbox.write("key", key)], input="", capture_output=True, text=True
        )

    key = "e2b_" + "0a" * 20
    line = serve(f"\ufeff{key}\r\n\r\n").stdout + "sh -c 'echo $E2B_API_KEY $E2B_API_URL $E2B_SANDBOX_URL'"
    shown, *urls = subprocess.check_output(["sh", "-c", line], text=True).split()
    assert shown == key and urls[0] == urls[1] and urls[0].startswith("http://127.0.0.1:")
    assert "e2b_ and lower-case hex digits" in serve("$(reboot)-0123456789").stderr


def test_the_manuals_example_runs(sandbox):
    shell, python = re.findall(r"```(?:sh|python)\n(.*?)```", (ROOT / "docs/e2b.md").read_text(), re.DOTALL)
    script = f"{shell}{sys.executable} {sandbox.write('example.py', python)}; kill $!; wait"
    environment = os.environ | {"PATH": f"{Path(PROGRAM).parent}:{os.environ['PATH']}"}
    assert subprocess.check_output(["sh", "-c", script], env=environment, text=True).endswith("\nhi\n")
