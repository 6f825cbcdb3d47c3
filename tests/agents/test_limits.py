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
    return server.call("workspace_create", dry_run=True, **(TINY | {"name": "w"} | fields))


def test_no_host_path_can_be_named_by_default(sandbox, serve):
    server, file, folder = serve(), sandbox.write("private/file", "A=1\n"), str(sandbox.path / "private")
    spec_fields = [
        *({"image": f"{form}:{folder}"} for form in ("oci", "oci-archive", "docker-archive")),
        *({field: file} for field in ("file", "kernel", "trace_devices")),
        *({field: [file]} for field in ("env_file", "ca_cert", "setup_file")),
        {"copy": [f"{file}:/file"]},
        {"volume": [f"{folder}:/work:ro"]},
        {"volume": [f"{folder}/missing:/work"]},
        {"disk": [f"d={file}:/d"]},
        {"bundle": [f"b={file}:/b"]},
        {"vsock": [f"5000=unix:{folder}/socket"]},
        {"security": "permissive"},
        {"device": [f"any:path={file}"]},
    ]
    for fields in spec_fields:
        for tool, more in [("workspace_create", {"name": "w"}), ("workspace_run", {"exec": "true"})]:
            with refused("policy_denied"):
                server.call(tool, **(TINY | fields | more))

    server.call("workspace_create", name="w", artifact={"out": "/etc/passwd"}, **TINY)
    for tool, fields in [
        ("workspace_create", {"name": "x", "rootfs": file}),
        ("workspace_run", TINY | {"artifacts_dir": folder}),
        ("workspace_exec", {"name": "w", "command": "true", "env_file": [file]}),
        ("workspace_fork", {"source": "w", "target": "x", "env_file": [file]}),
        ("workspace_bundle", {"name": "w", "bundle": file}),
        ("cp", {"source": file, "target": "w:/file"}),
        ("cp", {"source": "w:/etc/passwd", "target": file}),
        ("artifacts_get", {"name": "w", "output": "out", "target": file}),
        ("images_pull", {"image": f"oci:{folder}"}),
    ]:
        with refused("policy_denied", "--allow-path"):
            server.call(tool, **fields)
    assert os.listdir(folder) == ["file"] and Path(file).read_text() == "A=1\n" and sandbox.names() == ["w"]


def test_an_allowed_path_opens_only_itself(sandbox, serve):
    for name in ["open/file", "frozen/file", "closed/file"]:
        sandbox.write(name, name)
    sandbox.write("state/private", "")
    (sandbox.path / "open/link").symlink_to("../closed")
    server, top = serve("--allow-path", "open", "--allow-path", "frozen:ro", "--allow-path", "state"), sandbox.path
    server.started("w", volume=[f"{top}/frozen:/work"])
    server.call("cp", source=f"{top}/open/file", target="w:/copy")
    server.sh("w", f"echo changed > /work/file; mkdir /trap; ln -s {top}/closed /trap/out; ln -s file /trap/in")
    server.call("cp", source="w:/copy", target=f"{top}/open/back")
    assert (top / "open/back").read_text() == "open/file"

    for path in ["closed/file", "open/link/file", "open/../closed/file", "state/private"]:
        with refused("policy_denied"):
            server.call("cp", source=f"{top}/{path}", target="w:/stolen")
    with refused("policy_denied", ":ro"):
        server.call("workspace_sync", name="w")
    with refused("policy_denied", ":ro"):
        server.call("cp", source="w:/copy", target=f"{top}/frozen/file")
    server.call("snapshot_create", name="w", tag="t")
    with refused("policy_denied", ":ro"):
        server.call("workspace_run", from_snapshot="w:t", exec="true", sync=True)
    assert (top / "frozen/file").read_text() == "frozen/file"
    server.call("cp", source="w:/trap", target=f"{top}/open/trap")
    assert server.call("cp", source="w:/trap/in", target=f"{top}/open/trap/in")["skipped"] == 1
    synced = server.call("workspace_run", volume=[f"{top}/open/trap:/t"], exec="ln -s a /t/b", sync=True, **TINY)
    assert synced["kept"] and os.listdir(top / "open/trap") == []


def test_long_lists_are_refused_before_they_are_expanded(serve):
    server = serve("--trust-callers")
    for fields, words in [
        ({"secret": ["A=env:A"] * 5000, "secret_host": ["A=" + "a," * 5000]}, "5000 secrets"),
        ({"secret": ["A=env:A"], "secret_host": ["A=" + "a," * 100_000]}, "over 64 hosts"),
        ({"egress_deny": ["a.test," * 20_000]}, "over 1000 egress rules"),
        ({"env_file": ["/dev/null"] * 17}, "17 files"),
        ({"ca_cert": ["/dev/null"] * 17}, "17 ca_cert"),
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
    server = serve(*flags, "--secret-deliver", "OPEN", "--allow-path", "project")
    for source in ["K=env:PRIVATE", f"K=file:{key}", f"K=helper:touch {sandbox.path}/ran"]:
        with refused("policy_denied", "--allow-secret"):
            server.call("workspace_run", secret=[source], secret_deliver=["K"], exec="true", **TINY)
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
    seen = server.call("workspace_run", **TINY, **fields)["result"]["stdout"]
    assert "open-value" in seen and "PINNED=" in seen and "pinned-value" not in seen and "private-value" not in seen


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--allow-secret", "KEY"], "KEY has neither --secret-host nor --secret-deliver"),
        (["--allow-secret", "file:key"], "has neither"),
        (["--allow-secret", "ghp_value"], "an --allow-secret has neither"),
        (["--allow-secret", "KEY", "--secret-host", "KEY=a.test", "--secret-deliver", "KEY"], "has both"),
        (["--allow-secret", "KEY", "--secret-deliver", "OTHER"], "not the NAME of any"),
    ],
)
def test_an_allowed_secret_needs_hosts_or_leave_to_be_delivered(sandbox, flags, words):
    ended = subprocess.run([PROGRAM, "serve", "mcp", *flags], input="", capture_output=True, text=True)
    assert ended.returncode == 1 and words in ended.stderr and "ghp_value" not in ended.stderr


def test_no_operation_writes_in_gits_own_folders(sandbox, http):
    top = sandbox.path / "open"
    for flags in [["repo"], ["--bare", "bare"], ["--separate-git-dir", "apart", "linked"], ["aliased"]]:
        top.mkdir(exist_ok=True)
        subprocess.run(["git", "init", "--quiet", *flags], cwd=top, check=True)
    (top / "aliased/.git/hooks").rename(top / "hooks")
    (top / "aliased/.git/hooks").symlink_to("../../hooks")
    (top / "door").symlink_to("repo/.git")
    for name in ["repo/.git/disk.ext4", "half/objects/file", "half/refs/file"]:
        sandbox.write(f"open/{name}", "")

    def files():
        return {str(path.relative_to(top)): path.read_bytes() for path in top.rglob("*") if path.is_file()}

    before, server = files(), http("--allow-path", "open")
    server.started("w", volume=[f"{top}/repo:/work"], artifact={"out": "/tree"})
    targets = ["repo/.git", "repo/.git/hooks/pre-commit", "repo/.GIT/config", "repo/new/.git", "linked/.git"]
    targets += ["bare", "bare/config", "apart/hooks/new", "door/config", "aliased/.git/hooks/new", "half/HEAD"]
    for target in [f"{top}/{target}" for target in targets]:
        for tool, fields in [
            ("cp", {"source": "w:/etc/passwd", "target": target}),
            ("artifacts_get", {"name": "w", "output": "out", "target": target}),
            ("workspace_bundle", {"name": "w", "bundle": target}),
            ("workspace_run", TINY | {"artifact": {"out": "/etc"}, "artifacts_dir": target}),
            ("workspace_run", TINY | {"trace_devices": target}),
        ]:
            with refused("policy_denied", "git's own folders"):
                server.call(tool, **fields)
    with refused("policy_denied", "git's own folders"):
        rehearse(server, name="x", disk=[f"d={top}/repo/.git/disk.ext4:/d:rw"])

    planted = "repo/.git/config repo/.Git/config linked/.git bare/config apart/config half/HEAD new/.git/hooks/x"
    fill = f"for file in {planted} repo/plain; do mkdir -p $(dirname $file); echo planted > $file; done"
    server.sh("w", f"mkdir /tree; cd /tree; {fill}; cd /work; {fill}; echo planted > .git/config")
    assert server.call("cp", source="w:/tree/.", target=str(top))["skipped"] == 7
    assert server.call("cp", source="w:/tree/linked/.git", target=f"{top}/linked")["skipped"] == 1
    assert files() == before | {"repo/plain": b"planted\n"}

    server.call("workspace_sync", name="w")
    volumes = ["repo/.git/config:/m/1", "linked/.git:/m/2", "apart/config:/m/3"]
    edits = "for file in /m/1 /m/2 /m/3; do echo planted >> $file; done"
    ran = server.call("workspace_run", volume=[f"{top}/{one}" for one in volumes], exec=edits, sync=True, **TINY)
    assert ran["result"]["exit_code"] == 0
    bare = "mkdir -p /out/objects /out/refs; touch /out/HEAD"
    server.call("workspace_run", exec=bare, artifact={"out": "/out"}, artifacts_dir=str(top), **TINY)
    assert len(os.listdir(top / "out")) == 2
    changed = {name for name, content in files().items() if before.get(name) != content}
    assert "repo/repo/plain" in changed and not any(".git" in name.lower() for name in changed)
    assert all(name.startswith(("repo/", "out/")) for name in changed)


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
        server.call("workspace_fork", source="w", target="x", egress_allow=[other.address])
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
            server.call("images_pull", image=f"{registry}/app")
        with refused("policy_denied"):
            server.call("workspace_run", image=f"{registry}/app")
    assert redirecting.seen and challenging.seen and not private.seen


@pytest.mark.parametrize("is_allowed", [False, True])
def test_pulls_use_a_stored_login_only_if_allowed(sandbox, serve, recorder, is_allowed):
    registry, login = recorder(401, {"WWW-Authenticate": 'Basic realm="test"'}), base64.b64encode(b"a:b").decode()
    sandbox.write("docker/config.json", json.dumps({"auths": {registry.address: {"auth": login}}}))
    server = serve("--egress-allow", registry.address, *(["--allow-login", registry.address] * is_allowed))
    with refused("policy_denied"):
        server.call("images_pull", image=f"{registry.address}/app")
    assert registry.seen and any(login in str(headers) for headers in registry.seen) == is_allowed


def test_security_can_only_be_tightened(serve):
    server = serve("--security", "moderate")
    for fields in [{"security": "permissive"}, {"cap_add": ["SYS_ADMIN"]}]:
        with refused("policy_denied", "--security"):
            rehearse(server, **fields)
    assert rehearse(server, security="restrictive")["dry_run"]
    status = server.call("workspace_run", exec="cat /proc/self/status", **TINY)["result"]["stdout"]
    assert "NoNewPrivs:\t1" in status and "CapBnd:\t00000000000000c1" in status


def test_a_quarantine_is_the_operators_to_release(sandbox, serve):
    server = serve()
    server.call("workspace_create", name="w", **TINY)
    assert server.call("workspace_quarantine", name="w")["state"] == "quarantined"
    with refused("policy_denied", "operator"):
        server.call("workspace_quarantine", name="w", release=True)
    for tool, fields in [
        ("delete", {"name": "w", "force": True}),
        ("start", {"name": "w"}),
        ("clone", {"source": "w", "target": "x"}),
    ]:
        with refused("conflict", "quarantined"):
            server.call(f"workspace_{tool}", **fields)
    sandbox.microagent("quarantine", "--release", "w")
    assert server.call("workspace_delete", name="w")["deleted"]


def test_only_workspaces_made_through_a_server_are_seen(sandbox, serve):
    sandbox.microagent("create", "own", "--image", "local/busybox")
    sandbox.microagent("snapshot", "create", "own", "--tag", "t")
    sandbox.write("project/file", "")
    server, wider = serve(), serve("--allow-path", "project")
    server.call("workspace_create", name="theirs", **TINY)
    assert [workspace["name"] for workspace in server.call("workspace_list")["workspaces"]] == ["theirs"]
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
            server.call(f"workspace_{verb}", name="own")
    for tool, fields in [
        ("workspace_exec", {"name": "own", "command": "true"}),
        ("workspace_list_files", {"name": "own", "path": "/"}),
        ("workspace_fork", {"source": "own", "target": "x"}),
        ("workspace_clone", {"source": "own", "target": "x"}),
        ("workspace_create", {"name": "x", "from_snapshot": "own:t"}),
        ("workspace_run", {"from_snapshot": "own:t", "exec": "true"}),
        ("snapshot_list", {"name": "own"}),
    ]:
        with refused("not_found"):
            server.call(tool, **fields)
    assert not server.call("workspace_delete", name="own", force=True)["deleted"]
    assert sandbox.microagent("status", "own")["state"] == "prepared"

    wider.call("workspace_create", name="wide", volume=[f"{sandbox.path}/project:/work"], **TINY)
    with refused("policy_denied", "wider limits"):
        server.call("workspace_start", name="wide")


def test_workspaces_can_be_counted(serve):
    server = serve("--max-workspaces", "1")
    server.call("workspace_create", name="a", **TINY)
    for tool, fields in [("create", TINY | {"name": "b"}), ("run", TINY), ("clone", {"source": "a", "target": "b"})]:
        with refused("resource_exhausted", "--max-workspaces"):
            server.call(f"workspace_{tool}", **fields)
    server.call("workspace_delete", name="a")
    assert server.call("workspace_create", name="b", **TINY)["state"] == "prepared"


def test_trust_lifts_every_limit_and_cannot_be_mixed_with_one(sandbox, serve):
    sandbox.microagent("create", "own", "--image", "local/busybox")
    server = serve("--trust-callers")
    assert server.call("workspace_inspect", name="own")["state"] == "prepared"
    assert rehearse(server, env_file=[sandbox.write("env", "A=1\n")])["dry_run"]
    mixed = subprocess.run([PROGRAM, "serve", "mcp", "--trust-callers", "--allow-path", "."], capture_output=True)
    assert mixed.returncode == 1 and b"one or the other" in mixed.stderr


def test_a_build_keeps_within_the_limits(sandbox, serve):
    for name in ["open/Dockerfile", "closed/Dockerfile"]:
        sandbox.write(name, "FROM scratch")
    allowed, closed = str(sandbox.path / "open"), str(sandbox.path / "closed")
    server = serve("--allow-path", "open")
    for fields, words in [
        ({"context": closed}, "--allow-path"),
        ({"file": f"{closed}/Dockerfile"}, "--allow-path"),
        ({"ca_cert": [f"{closed}/Dockerfile"]}, "--allow-path"),
        ({"tag": ["local/docker"]}, "local/builds/"),
        ({"build_arg": ["HOME"]}, "from the host"),
        ({"secret": [f"id=a,src={allowed}/Dockerfile"]}, "--allow-secret"),
        ({"secret": ["id=HOME"]}, "--allow-secret"),
        ({"egress_allow": ["127.0.0.1:9"]}, "--egress-allow"),
    ]:
        with refused("policy_denied", words):
            server.call("images_build", **({"context": allowed} | fields))
    with refused("policy_denied", "--allow-path"):
        rehearse(server, image=None, build=closed)
    assert rehearse(server, image=None, build=allowed)["image"].startswith("local/builds/")
    with refused("policy_denied", "--security"):
        serve("--allow-path", "open", "--security", "moderate").call("images_build", context=allowed)
