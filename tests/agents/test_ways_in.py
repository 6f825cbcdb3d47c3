"""The same settings as flags, in a spec file, over MCP and over HTTP give the same plan, or the same error."""

import io
import json
import re
import subprocess
import tarfile

import pytest
from sandbox import BUILD, TINY
from servers import Refused

# The command with a device model, so that `device` has a value too.
PROGRAM = str(BUILD / "examples" / "shout")
BASE = TINY | {"name": "w"}
SECRET = {"secret": ["KEY=env:KEY"], "secret_host": ["KEY=a.example,b.example"]}


def flags(fields):
    for name, value in fields.items():
        flag = "--" + name.replace("_", "-")
        if isinstance(value, dict) and name not in ["health", "build"]:
            value = [f"{key}={text}" for key, text in value.items()]
        for item in value if isinstance(value, list) else [value]:
            yield flag if item is True else f"{flag}={item if isinstance(item, str) else json.dumps(item)}"


def camel_case(name):
    return re.sub("_(.)", lambda match: match[1].upper(), name)


@pytest.fixture
def ways_in(sandbox, mcp, http, monkeypatch):
    """Each creates a workspace from fields, and raises Refused if it cannot."""
    monkeypatch.setattr("servers.PROGRAM", PROGRAM)

    def create(*words):
        done = subprocess.run([PROGRAM, "--json", "create", *words], capture_output=True, text=True)
        if done.returncode:
            raise Refused(json.loads(done.stderr))
        return json.loads(done.stdout)

    def from_file(dry_run=False, **fields):
        lines = [f"{camel_case(name)}: {json.dumps(value)}" for name, value in fields.items()]
        return create("--file", sandbox.write("microagent.yaml", "\n".join(lines)), *["--dry-run"] * dry_run)

    over_mcp, over_http = mcp("--trust-callers"), http("--trust-callers")
    schema = over_http.document["paths"]["/v1/workspaces"]["post"]["requestBody"]["content"]["application/json"]
    ways = {
        "flags": lambda dry_run=False, **fields: create(*flags(fields), *["--dry-run"] * dry_run),
        "yaml": from_file,
        "mcp": lambda **fields: over_mcp.call("workspace_create", **fields),
        "http": lambda **fields: over_http.call("workspace_create", **fields),
    }
    return ways, set(schema["schema"]["properties"]) - {"dry_run", "idempotency_key", "start"}


def cases(sandbox):
    """Each changes the plan by its first field."""
    folder, disk, bundle, pem = (str(sandbox.path / name) for name in ["p", "root.ext4", "in.tar", "ca.pem"])
    file = sandbox.write("p/file", "A=1\n")
    sandbox.microagent("rootfs", "build", "--image", "local/busybox", "--allow-mutable", "--out", disk)
    with tarfile.open(bundle, "w") as tar:
        tar.addfile(tarfile.TarInfo("empty"), io.BytesIO())
    authority = ["-x509", "-newkey", "ed25519", "-nodes", "-subj", "/CN=test", "-keyout", "/dev/null", "-out", pem]
    subprocess.run(["openssl", "req", *authority], check=True, capture_output=True)
    sandbox.microagent("images", "tag", "local/busybox", "local/other")
    sandbox.microagent("create", "parent", "--image", "local/busybox", "--size-mib", "16")
    sandbox.microagent("snapshot", "create", "parent", "--tag", "a")
    kernel = sandbox.microagent("kernel", "list")["kernels"][0]["path"]

    alone = {
        "image": "local/other", "name": "other", "cold": True, "pull": "never", "label": {"a": "b"},
        "copy": [{"src": file, "dst": "/a", "mode": "600"}, f"{folder}:/b"], "setup": ["a", "b"], "setup_file": [file],
        "exec": "a", "service": "a", "image_command": True, "shell": "/bin/ash", "entrypoint": "/bin/a",
        "env": {"B": "1.10", "A": ""}, "env_file": [file], "user": "7", "workdir": "/a", "hostname": "a",
        "restart": "ON-FAILURE", "health": {"httpGet": "/up", "port": 80, "intervalSeconds": "5m"}, "ttl": 1.5,
        "volume": [f"{file}:/a:ro", {"src": folder, "dst": "/b", "exclude": ["*.log"]}],
        "docker": True, "idle_suspend": 0, "stop_signal": "int",
        "disk": [f"d={disk}:/d:ro"], "bundle": [f"b={bundle}:/b:ro"], "artifact": {"out": "/out"},
        "network": "none", "no_network": True, "publish": ["8080:80"], "dns": ["9.9.9.9"],
        "egress_allow": ["a.example,b.example"], "egress_deny": [".example"], "egress_lock_allowlist": True,
        "egress_only": ["a.example"], "ca_cert": [pem], "vsock": ["2048=127.0.0.1:9"], "mediation": "2048=127.0.0.1:9",
        "security": "moderate", "read_only": True, "cap_drop": ["net_raw,kill"], "no_new_privileges": True,
        "add_host": ["db:10.0.0.5"], "tmpfs": ["/a:size=1m"], "shm_size": 65536,
        "profile": "small", "memory": "1g", "cpus": 1.5, "size_mib": 32, "kernel": kernel,
        "device": ["shout:answers=1"], "trace_devices": str(sandbox.path / "trace"),
        "id": "a", "role": "a", "purpose": "a", "correlation_id": "a", "reason": "a",
    }  # fmt: skip
    return [
        *({name: value} for name, value in alone.items()),
        {"rootfs": disk, "image": None},
        {"build": {"context": folder, "dockerfile": "file", "args": {"A": "1.10"}}, "image": None},
        {"from_snapshot": "parent:a", "image": None, "profile": None},
        {"exclude": ["file"], "volume": [f"{folder}:/p:ro"]},
        {"include": ["file"], "volume": [f"{folder}:/p:ro"]},
        {"mediation_optional": True, "mediation": "2048=127.0.0.1:9"},
        {"cap_add": ["KILL"], "cap_drop": ["ALL"]},
        SECRET,
        dict(reversed(SECRET.items())),
        {"secret_prefix": ["KEY=sk-"]} | SECRET,
        {"secret_deliver": ["KEY"], "secret": ["KEY=file:" + file]},
    ]


def plan(sandbox, create, fields):
    """What a dry run says, and what is stored if no guest has to boot for that."""
    fields = {name: value for name, value in (BASE | fields).items() if value is not None}
    planned = create(dry_run=True, **fields)
    planned.pop("ok", None)
    if not (planned["setup"] or planned["copy"] or "build" in fields):
        create(**fields)
        stored = (sandbox.state / "workspaces" / fields["name"] / "workspace.json").read_text()
        sandbox.microagent("delete", "--force", fields["name"])
        definition = json.loads(stored)
        # A placeholder is random but for its prefix.
        for placeholder in filter(None, (secret["placeholder"] for secret in definition["connectivity"]["secrets"])):
            stored = stored.replace(placeholder, str(placeholder.startswith("sk-")))
        planned["definition"] = json.loads(stored)
    return planned


def test_every_field_gives_the_same_plan_every_way(sandbox, ways_in):
    (ways, fields), covered = ways_in, {"file"}
    for case in cases(sandbox):
        changed, *others = case
        plans = {way: plan(sandbox, create, case) for way, create in ways.items()}
        assert all(one == plans["flags"] for one in plans.values()), (case, plans)

        # A secret is refused without one of these.
        if changed not in [*SECRET, "secret_deliver"]:
            without = {name: case[name] for name in others if case[name] is not None}
            assert plan(sandbox, ways["http"], without) != plans["flags"], case
        covered.add(changed)
    assert covered == fields

    # A spec file cannot name another.
    file = sandbox.write("other.yaml", "hostname: other")
    for way in ["flags", "mcp", "http"]:
        assert plan(sandbox, ways[way], {"file": file})["definition"]["hostname"] == "other"


def test_bad_input_gets_the_same_answer_with_the_field_as_it_was_spelled(ways_in):
    ways, _ = ways_in
    for name, value, cause in [
        ("size_mib", 3, "3 MiB is out of range"),
        ("size_mib", "lots", "it is not a size"),
        ("egress_deny", ["10.0.0/8"], '"10.0.0/8" is not valid'),
        ("cap_drop", ["FLY"], '"FLY" is not a Linux capability'),
        ("device", ["shout:loud"], "has no `=`"),
        ("stop_signal", "SIGNOPE", "is not a signal"),
        ("add_host", ["db"], "has no address"),
        ("correlation_id", "x" * 2000, "is over 1024 bytes"),
        ("health", {"httpGet": "/up"}, "it has no `port`"),
    ]:
        spellings = {"flags": "--" + name.replace("_", "-"), "yaml": camel_case(name), "mcp": name, "http": name}
        for way, create in ways.items():
            with pytest.raises(Refused) as refusal:
                create(**BASE, **{name: value})
            text = refusal.value.text
            assert refusal.value.kind == "permanent" and cause in text and spellings[way] in text, (way, text)
            assert way == "flags" or spellings["flags"] not in text, (way, text)
