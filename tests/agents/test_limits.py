"""The operator's limits, each on both servers. Every address here is one that the test itself listens on."""

import base64
import json
import os
import socket
import subprocess
from pathlib import Path

import pytest
from sandbox import PROGRAM, TINY
from servers import refused


def rehearse(server, **fields):
    return server.call("workspace.create", name="w", dry_run=True, **(TINY | fields))


def test_no_host_path_can_be_named_by_default(sandbox, serve):
    server, file, folder = serve(), sandbox.write("private/file", "A=1\n"), str(sandbox.path / "private")
    spec_fields = [
        *({"image": f"{form}:{folder}"} for form in ("oci", "oci-archive", "docker-archive")),
        *({field: file} for field in ("file", "kernel", "trace_devices")),
        *({field: [file]} for field in ("env_file", "ca_cert")),
        {"volume": [f"{folder}:/work:ro"]},
        {"volume": [f"{folder}/missing:/work"]},
        {"disk": [f"d={file}:/d"]},
        {"bundle": [f"b={file}:/b"]},
        {"vsock": [f"5000=unix:{folder}/socket"]},
        {"security": "permissive"},
    ]
    for fields in spec_fields:
        for tool, more in [("workspace.create", {"name": "w"}), ("workspace.run", {"exec": "true"})]:
            with refused("policy_denied"):
                server.call(tool, **(TINY | fields | more))

    server.call("workspace.create", name="w", artifact={"out": "/etc/passwd"}, **TINY)
    for tool, fields in [
        ("workspace.create", {"name": "x", "rootfs": file}),
        ("workspace.run", TINY | {"artifacts_dir": folder}),
        ("workspace.exec", {"name": "w", "command": "true", "env_file": [file]}),
        ("workspace.fork", {"source": "w", "target": "x", "env_file": [file]}),
        ("workspace.bundle", {"name": "w", "bundle": file}),
        ("cp", {"source": file, "target": "w:/file"}),
        ("cp", {"source": "w:/etc/passwd", "target": file}),
        ("artifacts.get", {"name": "w", "output": "out", "target": file}),
        ("images.pull", {"image": f"oci:{folder}"}),
    ]:
        with refused("policy_denied", "--allow-path"):
            server.call(tool, **fields)
    assert os.listdir(folder) == ["file"] and Path(file).read_text() == "A=1\n" and sandbox.names() == ["w"]


def test_an_allowed_path_opens_only_itself(sandbox, serve):
    for name in ["open/file", "frozen/file", "closed/file"]:
        sandbox.write(name, name)
    (sandbox.path / "open/link").symlink_to("../closed")
    server, top = serve("--allow-path", "open", "--allow-path", "frozen:ro", "--allow-path", "state"), sandbox.path
    server.started("w", volume=[f"{top}/frozen:/work"])
    server.call("cp", source=f"{top}/open/file", target="w:/copy")
    server.sh("w", f"echo changed > /work/file; mkdir /trap; ln -s {top}/closed /trap/out; ln -s file /trap/in")
    server.call("cp", source="w:/copy", target=f"{top}/open/back")
    assert (top / "open/back").read_text() == "open/file"

    for path in ["closed/file", "open/link/file", "open/../closed/file", "state/kernels/default.json"]:
        with refused("policy_denied"):
            server.call("cp", source=f"{top}/{path}", target="w:/stolen")
    with refused("policy_denied", ":ro"):
        server.call("workspace.sync", name="w")
    with refused("policy_denied", ":ro"):
        server.call("cp", source="w:/copy", target=f"{top}/frozen/file")
    server.call("snapshot.create", name="w", tag="t")
    with refused("policy_denied", ":ro"):
        server.call("workspace.run", from_snapshot="w:t", exec="true", sync=True)
    assert (top / "frozen/file").read_text() == "frozen/file"
    server.call("cp", source="w:/trap", target=f"{top}/open/trap")
    assert server.call("cp", source="w:/trap/in", target=f"{top}/open/trap/in")["skipped"] == 1
    synced = server.call("workspace.run", volume=[f"{top}/open/trap:/t"], exec="ln -s a /t/b", sync=True, **TINY)
    assert synced["kept"] and os.listdir(top / "open/trap") == []


def test_long_lists_are_refused_before_they_are_expanded(serve):
    server = serve("--trust-callers")
    for fields, words in [
        ({"secret": ["A=env:A"] * 5000, "secret_host": ["A=" + "a," * 100_000]}, "5000 secrets"),
        ({"egress_deny": ["a.test," * 20_000]}, "over 10000 items"),
        ({"env_file": ["/dev/null"] * 17}, "17 files"),
        ({"ca_cert": ["/dev/null"] * 17}, "17 --ca-cert"),
        ({"volume": [".:/work"] * 5000, "exclude": ["*a*b"] * 5000}, "5000 volumes"),
    ]:
        with refused("permanent", words):
            rehearse(server, **fields)


def test_only_allowed_secrets_and_no_helper_or_variable_can_be_named(sandbox, serve, monkeypatch):
    monkeypatch.setenv("OPEN", "open-value")
    monkeypatch.setenv("PINNED", "pinned-value")
    monkeypatch.setenv("PRIVATE", "private-value")
    key = sandbox.write("project/key", "file-value")
    flags = ["--allow-secret", "OPEN", "--allow-secret", "PINNED", "--secret-host", "PINNED=api.example.test"]
    server = serve(*flags, "--allow-path", "project")
    for source in ["K=env:PRIVATE", f"K=file:{key}", f"K=helper:touch {sandbox.path}/ran"]:
        with refused("policy_denied", "--allow-secret"):
            server.call("workspace.run", secret=[source], secret_deliver=["K"], exec="true", **TINY)
    for fields in [{"secret_deliver": ["PINNED"]}, {"secret_host": ["PINNED=other.example.test"]}]:
        with refused("policy_denied", "--secret-host"):
            rehearse(server, secret=["PINNED"], **fields)
    for fields in [{"env": ["PRIVATE"]}, {"env_file": [sandbox.write("project/env", "PRIVATE\n")]}]:
        with refused("policy_denied", "from the host"):
            rehearse(server, **fields)
    spec = sandbox.write("project/spec.yaml", "secrets: [{name: K, from: 'env:PRIVATE', deliver: true}]\n")
    with refused("policy_denied", "--allow-secret"):
        rehearse(server, file=spec)
    assert not (sandbox.path / "ran").exists()

    fields = {"secret": ["OPEN", "PINNED"], "secret_deliver": ["OPEN"], "exec": "cat /run/secrets/*; env"}
    seen = server.call("workspace.run", **TINY, **fields)["result"]["stdout"]
    assert "open-value" in seen and "PINNED=" in seen and "pinned-value" not in seen and "private-value" not in seen


def test_only_allowed_private_addresses_can_be_reached_or_published(serve, recorder):
    allowed, other = recorder(), recorder()
    with socket.create_server(("127.0.0.1", 0)) as spare:
        free = f"127.0.0.1:{spare.getsockname()[1]}"
    server = serve("--egress-allow", allowed.address, "--allow-publish", free)
    for fields in [
        {"egress_allow": [other.address]},
        {"egress_allow": [f"localhost:{other.server_port}"]},
        {"dns": [other.address]},
        {"vsock": [f"5000={other.address}"]},
        {"mediation": f"5000={other.address}"},
        {"publish": [f"{other.address}:80"]},
    ]:
        with refused("policy_denied"):
            rehearse(server, **fields)

    server.started("w", egress_allow=[allowed.address], publish=[f"{free}:80"])
    with refused("policy_denied", "--egress-allow"):
        server.call("workspace.fork", source="w", target="x", egress_allow=[other.address])
    for port in [allowed.server_port, other.server_port]:
        server.sh("w", f"wget -q -O - http://host.microagent.internal:{port}/ || true")
    assert (len(allowed.seen), len(other.seen)) == (1, 0)


def test_pulls_reach_only_allowed_addresses_even_by_a_redirect(serve, recorder):
    private = recorder(404)
    redirecting = recorder(307, {"Location": f"http://{private.address}/v2/"})
    challenging = recorder(401, {"WWW-Authenticate": f'Bearer realm="http://{private.address}/token"'})
    server = serve("--egress-allow", f"{redirecting.address},{challenging.address}")
    for registry in [private.address, f"localhost:{private.server_port}", redirecting.address, challenging.address]:
        with refused("policy_denied"):
            server.call("images.pull", image=f"{registry}/app")
        with refused("policy_denied"):
            server.call("workspace.run", image=f"{registry}/app")
    assert redirecting.seen and challenging.seen and not private.seen


@pytest.mark.parametrize("is_allowed", [False, True])
def test_pulls_use_a_stored_login_only_if_allowed(sandbox, serve, recorder, is_allowed):
    registry, login = recorder(401, {"WWW-Authenticate": 'Basic realm="test"'}), base64.b64encode(b"a:b").decode()
    sandbox.write("docker/config.json", json.dumps({"auths": {registry.address: {"auth": login}}}))
    server = serve("--egress-allow", registry.address, *(["--allow-login", registry.address] * is_allowed))
    with refused("policy_denied"):
        server.call("images.pull", image=f"{registry.address}/app")
    assert registry.seen and any(login in str(headers) for headers in registry.seen) == is_allowed


def test_security_can_only_be_tightened(serve):
    server = serve("--security", "moderate")
    for fields in [{"security": "permissive"}, {"cap_add": ["SYS_ADMIN"]}]:
        with refused("policy_denied", "--security"):
            rehearse(server, **fields)
    assert rehearse(server, security="restrictive")["dry_run"]
    status = server.call("workspace.run", exec="cat /proc/self/status", **TINY)["result"]["stdout"]
    assert "NoNewPrivs:\t1" in status and "CapBnd:\t00000000000000c1" in status


def test_a_quarantine_is_the_operators_to_release(sandbox, serve):
    server = serve()
    server.call("workspace.create", name="w", **TINY)
    assert server.call("workspace.quarantine", name="w")["state"] == "quarantined"
    with refused("policy_denied", "operator"):
        server.call("workspace.quarantine", name="w", release=True)
    for tool, fields in [
        ("delete", {"name": "w", "force": True}),
        ("start", {"name": "w"}),
        ("clone", {"source": "w", "target": "x"}),
    ]:
        with refused("conflict", "quarantined"):
            server.call(f"workspace.{tool}", **fields)
    sandbox.microagent("quarantine", "--release", "w")
    assert server.call("workspace.delete", name="w")["deleted"]


def test_only_workspaces_made_through_a_server_are_seen(sandbox, serve):
    sandbox.microagent("create", "own", "--image", "local/busybox")
    sandbox.microagent("snapshot", "create", "own", "--tag", "t")
    sandbox.write("project/file", "")
    server, wider = serve(), serve("--allow-path", "project")
    server.call("workspace.create", name="theirs", **TINY)
    assert [workspace["name"] for workspace in server.call("workspace.list")["workspaces"]] == ["theirs"]
    for verb in [
        "inspect",
        "start",
        "halt",
        "kill",
        "pause",
        "quarantine",
        "logs",
        "events",
        "result",
        "egress",
        "stats",
        "diff",
        "sync",
        "wait",
    ]:
        with refused("not_found"):
            server.call(f"workspace.{verb}", name="own")
    for tool, fields in [
        ("workspace.exec", {"name": "own", "command": "true"}),
        ("workspace.list_files", {"name": "own", "path": "/"}),
        ("workspace.fork", {"source": "own", "target": "x"}),
        ("workspace.clone", {"source": "own", "target": "x"}),
        ("workspace.create", {"name": "x", "from_snapshot": "own:t"}),
        ("workspace.run", {"from_snapshot": "own:t", "exec": "true"}),
        ("snapshot.list", {"name": "own"}),
    ]:
        with refused("not_found"):
            server.call(tool, **fields)
    assert not server.call("workspace.delete", name="own", force=True)["deleted"]
    assert sandbox.microagent("status", "own")["state"] == "prepared"

    wider.call("workspace.create", name="wide", volume=[f"{sandbox.path}/project:/work"], **TINY)
    with refused("policy_denied", "wider limits"):
        server.call("workspace.start", name="wide")


def test_workspaces_can_be_counted(serve):
    server = serve("--max-workspaces", "1")
    server.call("workspace.create", name="a", **TINY)
    for tool, fields in [("create", TINY | {"name": "b"}), ("run", TINY), ("clone", {"source": "a", "target": "b"})]:
        with refused("resource_exhausted", "--max-workspaces"):
            server.call(f"workspace.{tool}", **fields)
    server.call("workspace.delete", name="a")
    assert server.call("workspace.create", name="b", **TINY)["state"] == "prepared"


def test_trust_lifts_every_limit_and_cannot_be_mixed_with_one(sandbox, serve):
    sandbox.microagent("create", "own", "--image", "local/busybox")
    server = serve("--trust-callers")
    assert server.call("workspace.inspect", name="own")["state"] == "prepared"
    assert rehearse(server, env_file=[sandbox.write("env", "A=1\n")])["dry_run"]
    mixed = subprocess.run([PROGRAM, "serve", "mcp", "--trust-callers", "--allow-path", "."], capture_output=True)
    assert mixed.returncode == 1 and b"one or the other" in mixed.stderr
