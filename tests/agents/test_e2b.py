"""`serve e2b`, under E2B's own Python SDKs. The last tests here check what the others have called."""

import hashlib
import inspect
import io
import os
import re
import subprocess
import sys
import time
from datetime import datetime, timedelta, timezone
from pathlib import Path

import e2b
import httpx
import pytest
from anyio.from_thread import start_blocking_portal
from e2b_sdk import CALLED, Sdk
from sandbox import BUILD, CLIENTS, IS_SOAK, NODE, ROOT, eventually
from servers import E2b, Recorder

older_sdk = pytest.mark.older_sdk
IS_OLDER = "older-e2b" in e2b.__file__
SAVES_MEMORY = os.environ.get("MICROAGENT_BACKEND") == "kvm"


@pytest.fixture(scope="module")
def private_service():
    with Recorder() as service:
        yield service


@pytest.fixture(scope="module")
def server(shared_sandbox, private_service):
    shared_sandbox.link(BUILD / "container-fixtures")
    with E2b("--template", "small=local/busybox", "--egress-allow", "127.0.0.1") as server:
        yield server


@pytest.fixture(scope="module", params=["sync", "async"] if IS_SOAK else ["sync"])
def sdk(request, server):
    with start_blocking_portal() as portal:
        yield Sdk(portal if request.param == "async" else None)


@pytest.fixture(scope="module")
def box(sdk):
    box = sdk.Sandbox.create(timeout=3000, envs={"SHARED": "yes"})
    yield box
    box.kill()


@pytest.fixture
def small(sdk):
    """Makes sandboxes on BusyBox, which has neither bash nor the user."""
    yield lambda **options: sdk.Sandbox.create("small", **{"metadata": {"test": "small"}} | options)
    for found in sdk.Sandbox.list(e2b.SandboxQuery(template="small") if not IS_OLDER else None).next_items():
        if found.name == "small":
            sdk.Sandbox.kill(found.sandbox_id)


def sh(box, line, **options):
    return box.commands.run(line, **{"timeout": 300} | options).stdout


@older_sdk
def test_a_command_runs_as_the_user_with_its_variables_and_all_its_output(box):
    assert sh(box, "whoami; pwd; echo $SHARED $OWN $E2B_SANDBOX_ID; sudo id -u", envs={"OWN": "é"}).split() == [
        *["user", "/home/user", "yes", "é", box.sandbox_id, "0"]
    ]
    assert sh(box, "whoami; echo $HOME; pwd", user="root", cwd="/etc").split() == ["root", "/root", "/etc"]
    assert sh(box, "echo $PATH", envs={"PATH": "/own:/usr/bin"}) == "/home/user/.local/bin:/own:/usr/bin\n"

    # This is several times what a job's log keeps.
    pieces = []
    assert (
        sh(box, "seq 700000", on_stdout=pieces.append) == "".join(pieces) == "".join(f"{n}\n" for n in range(1, 700001))
    )
    with pytest.raises(e2b.CommandExitException) as failed:
        sh(box, "echo out; echo err >&2; exit 7")
    assert (failed.value.exit_code, failed.value.stdout, failed.value.stderr) == (7, "out\n", "err\n")
    with pytest.raises(e2b.TimeoutException):
        sh(box, "sleep 600", timeout=1)
    eventually("its timeout has killed it", lambda: not box.commands.list())
    with pytest.raises(e2b.InvalidArgumentException, match="missing"):
        sh(box, "true", cwd="/missing")
    with pytest.raises(e2b.AuthenticationException, match="nobody-here"):
        sh(box, "true", user="nobody-here")


@older_sdk
def test_a_background_command_is_listed_fed_rejoined_and_killed(box):
    first = box.commands.run("echo $$ > pid; cat", background=True, stdin=True, envs={"A": "b"}, timeout=0)
    first.disconnect()
    (listed,) = box.commands.list()
    assert (listed.pid, listed.args[-1], listed.envs) == (first.pid, "echo $$ > pid; cat", {"A": "b"})
    again = box.commands.connect(first.pid, timeout=0)
    box.commands.send_stdin(first.pid, "one ")
    again.send_stdin(b"two")
    again.close_stdin()
    assert again.wait().stdout == "one two" and int(box.files.read("pid")) == first.pid

    one, other = (box.commands.run("sleep 600", background=True, timeout=0) for _ in range(2))
    with pytest.raises(e2b.InvalidArgumentException, match="stdin"):
        box.commands.send_stdin(one.pid, "x")
    assert one.kill() and box.commands.kill(other.pid) and not box.commands.kill(other.pid)
    with pytest.raises(e2b.CommandExitException) as killed:
        one.wait()
    assert killed.value.exit_code == -1
    with pytest.raises(e2b.NotFoundException):
        box.commands.connect(other.pid)


def test_input_is_streamed_and_a_slow_reader_misses_nothing(sdk, box):
    data = os.urandom(300_000)
    reader = box.commands.run("sha256sum", background=True, stdin=True, timeout=0)
    sdk.stream_input(box.commands, reader.pid, [data[:100_000], data[100_000:]])
    box.commands.close_stdin(reader.pid)
    assert reader.wait().stdout.split()[0] == hashlib.sha256(data).hexdigest()

    flood = box.commands.run("head -c 30000000 /dev/zero", background=True, timeout=0)
    time.sleep(2)
    assert len(flood.wait().stdout) == 30_000_000


@older_sdk
def test_a_terminal_is_typed_in_resized_rejoined_and_killed(sdk, box):
    shown = []
    options = {"timeout": 0} | ({"on_data": shown.append} if sdk.is_async else {})
    first = box.pty.create(e2b.PtySize(rows=24, cols=80), cwd="/tmp", **options)
    first.disconnect()
    terminal = box.pty.connect(first.pid, **options)
    box.pty.resize(first.pid, e2b.PtySize(rows=30, cols=100))
    if not IS_OLDER:
        sdk.stream_input(box.pty, first.pid, [b"true", b"\n"])
    box.pty.send_stdin(first.pid, b"echo $(stty size) $TERM $PWD; exit\n")
    terminal.wait(**{} if sdk.is_async else {"on_pty": shown.append})
    assert b"30 100 xterm-256color /tmp" in b"".join(shown)
    assert box.pty.kill(box.pty.create(e2b.PtySize(rows=24, cols=80), **options).pid) and not box.pty.kill(first.pid)


@older_sdk
def test_files_are_written_read_described_moved_and_removed(sdk, box):
    files, data = box.files, os.urandom(700_000)
    written = files.write("a b/é.txt", "text\r\n")
    assert (written.name, written.path) == ("é.txt", "/home/user/a b/é.txt")
    assert files.read("~/a b/../a b/é.txt") == "text\r\n"
    for options in {}, {"gzip": True}, {"use_octet_stream": True}:
        files.write("/opt/data", io.BytesIO(data), **options)
        assert files.read("/opt/data", format="bytes") == data
    assert sdk.join(files.read("/opt/data", format="stream")) == data
    files.write_files([{"path": '/tmp/t/q"1', "data": ""}, {"path": "/tmp/t/sub/2", "data": b"2"}], user="root")
    assert files.read('/tmp/t/q"1') == "" and sh(box, "stat -c %U /opt/data /tmp/t/sub").split() == ["user", "root"]

    sh(box, "ln -s sub /tmp/t/link", user="root")
    assert [entry.name for entry in files.list("/tmp/t", depth=2)] == ["link", 'q"1', "sub", "2"]
    info = files.get_info("/tmp/t/sub/2")
    assert (info.type, info.size, info.mode, info.permissions) == (e2b.FileType.FILE, 1, 0o644, "-rw-r--r--")
    assert (info.owner, info.group, files.get_info("/tmp/t/link").symlink_target) == ("root", "root", "/tmp/t/sub")
    assert abs(info.modified_time.replace(tzinfo=timezone.utc) - datetime.now(timezone.utc)) < timedelta(minutes=10)

    assert files.make_dir("/tmp/t/x/y") and not files.make_dir("/tmp/t/x/y")
    assert files.rename("/tmp/t/sub", "/tmp/t/new/sub").type == e2b.FileType.DIR and files.exists("/tmp/t/new/sub/2")
    files.remove("/tmp/t")
    assert not files.exists("/tmp/t")
    for missing in files.read, files.get_info, files.list, lambda path: files.rename(path, "/tmp/u"):
        with pytest.raises(e2b.FileNotFoundException):
            missing("/tmp/t")
    for wrong in files.read, lambda path: files.write(path, "x"), lambda _: files.list("/opt/data"):
        with pytest.raises(e2b.InvalidArgumentException, match="directory"):
            wrong("/tmp")
    with pytest.raises(e2b.InvalidArgumentException, match="empty"):
        files.remove("")


def test_metadata_is_replaced_with_its_file_and_a_signed_url_opens_only_its_path(box):
    assert box.files.write("noted", "1", metadata={"Kind": "a", "b": "c"}).metadata == {"kind": "a", "b": "c"}
    box.files.write("noted", "2", metadata={"b": "d"})
    assert box.files.get_info("noted").metadata == {"b": "d"}

    assert httpx.post(box.upload_url("signed"), files={"file": ("/etc/other", "sent")}).json()[0]["name"] == "signed"
    url = box.download_url("signed", use_signature_expiration=600)
    assert httpx.get(url).text == "sent"
    for forged in url.replace("signed", "noted"), f"{url}&username=root", box.download_url("signed", None, -5):
        assert httpx.get(forged).status_code == 401
    assert httpx.post(url, content="x").status_code == 401


@older_sdk
def test_a_watch_reports_each_change_under_its_folder(sdk, box):
    events = []
    box.files.make_dir("/tmp/watched/old")
    options = {"on_event": events.append, "timeout": 0} if sdk.is_async else {}
    watch = box.files.watch_dir("/tmp/watched", recursive=True, include_entry=True, **options)

    def expect(*wanted):
        def has_all():
            events.extend([] if sdk.is_async else watch.get_new_events())
            return {f"{event.type.value} {event.name}" for event in events} >= set(wanted)

        eventually(f"{wanted} have come", has_all)

    box.files.write("/tmp/watched/old/a", "text")
    expect("create old/a", "write old/a")
    assert events[-1].entry.size == 4
    sh(box, "cd /tmp/watched; mkdir -p new/deep; touch new/deep/b; chmod 600 old/a; mv old moved")
    expect("create new/deep/b", "chmod old/a", "rename old", "create moved")
    box.files.remove("/tmp/watched/moved/a")
    expect("remove moved/a")
    watch.stop()
    box.files.remove("/tmp/watched")
    with pytest.raises(e2b.FileNotFoundException):
        box.files.watch_dir("/tmp/watched", **options)


@pytest.mark.soak
def test_a_command_and_a_watch_outlast_a_long_silence(sdk, box):
    """The silence is longer than the two minutes for which a guest may otherwise be idle."""
    events = []
    box.files.make_dir("/tmp/quiet")
    watch = box.files.watch_dir("/tmp/quiet", **{"on_event": events.append, "timeout": 0} if sdk.is_async else {})
    assert sh(box, "sleep 150; touch /tmp/quiet/late; echo done", timeout=0) == "done\n"
    eventually("its event has come", lambda: events if sdk.is_async else watch.get_new_events())
    watch.stop()
    box.files.remove("/tmp/quiet")


def test_a_port_is_reached_by_its_host_name_and_upgraded(server, box):
    program = """if True:
        import socket
        listener = socket.create_server(("127.0.0.1", 8000))
        while connection := listener.accept()[0]:
            head = connection.recv(9999)
            if b"upgrade" in head.lower():
                connection.sendall(b"HTTP/1.1 101 OK\\r\\nConnection: upgrade\\r\\nUpgrade: echo\\r\\n\\r\\n")
                head = connection.recv(99).upper()
            else:
                connection.sendall(b"HTTP/1.0 200 OK\\r\\n\\r\\n")
            connection.sendall(head)
            connection.close()"""
    box.files.write("serve.py", program)
    job = box.commands.run("python3 serve.py", background=True, timeout=0)

    def curl(port, *flags):
        return subprocess.run(["curl", "-s", *flags, f"http://{box.get_host(port)}/page"], capture_output=True).stdout

    eventually("it answers", lambda: curl(8000).startswith(b"GET /page"))
    assert box.traffic_access_token.encode() not in curl(
        8000, f"-HE2B-Traffic-Access-Token: {box.traffic_access_token}"
    )
    assert b"port is not open" in curl(8001)
    headers = {"Host": box.get_host(8000), "Connection": "upgrade", "Upgrade": "echo"}
    with httpx.stream("GET", server.url, headers=headers) as response:
        stream = response.extensions["network_stream"]
        stream.write(b"ping")
        assert (response.status_code, stream.read(99, 60)) == (101, b"PING")
    job.kill()


@pytest.mark.soak
def test_git_works_through_commands(box):
    git, path = box.git, "/tmp/repo"
    git.init("/tmp/remote", bare=True, initial_branch="main")
    git.init(path, initial_branch="main")
    git.configure_user("A", "a@example.test")
    git.set_config("test.key", "value")
    box.files.write(f"{path}/file", "1")
    git.add(path)
    git.commit(path, "first")
    git.remote_add(path, "origin", "/tmp/remote")
    git.push(path, remote="origin", branch="main")
    git.clone("/tmp/remote", "/tmp/copy")
    git.pull("/tmp/copy")
    git.create_branch(path, "other")
    git.checkout_branch(path, "main")
    assert git.branches(path).branches == ["main", "other"]
    git.delete_branch(path, "other")
    box.files.write(f"{path}/file", "2")
    assert not git.status(path).is_clean
    git.restore(path, ["file"])
    git.reset(path, mode="hard")
    git.dangerously_authenticate("name", "password", host="example.test")
    assert (git.get_config("test.key"), git.remote_get(path, "origin")) == ("value", "/tmp/remote")
    assert sh(box, f"cat {path}/file /tmp/copy/file ~/.git-credentials") == "11https://name:password@example.test\n"


@older_sdk
def test_sandboxes_are_listed_described_measured_and_ended(sdk, small):
    first, second = (small(metadata={"k é": "a&b=%", "n": n}, timeout=1000) for n in "12")
    assert sh(first, "whoami; pwd") == "user\n/home/user\n" and first.is_running()
    pages = sdk.Sandbox.list(e2b.SandboxQuery(metadata={"k é": "a&b=%"}), limit=1)
    assert [found.sandbox_id for found in pages.next_items()] == [second.sandbox_id] and pages.next_token
    assert [found.metadata["n"] for found in pages.next_items()] == ["1"] and not pages.has_next

    info = first.get_info()
    assert (info.name, info.state, info.cpu_count, info.memory_mb) == ("small", e2b.SandboxState.RUNNING, 2, 512)
    assert sdk.Sandbox.connect(first.sandbox_id, timeout=5).get_info().end_at == info.end_at
    (metrics,) = first.get_metrics()
    assert 0 < metrics.mem_used < metrics.mem_total < 512 << 20 and metrics.disk_used < metrics.disk_total
    assert first.get_metrics(end=datetime.now() - timedelta(days=1)) == []

    waiting = second.commands.run("sleep 600", background=True, timeout=0)
    second.set_timeout(1)
    with pytest.raises(e2b.TimeoutException):
        waiting.wait()
    assert first.kill() and not first.is_running() and not second.is_running() and not first.kill()
    with pytest.raises(e2b.TimeoutException):
        first.files.write("/large", bytes(20 << 20))
    with pytest.raises(e2b.SandboxNotFoundException):
        sdk.Sandbox.connect(first.sandbox_id)


@older_sdk
def test_a_paused_sandbox_resumes_with_its_programs(sdk, small):
    box = small()
    job = box.commands.run("count=41; read step; echo $((count + step))", background=True, stdin=True, timeout=0)
    assert box.pause() and not box.beta_pause() and not box.is_running()
    paused = sdk.Sandbox.list(e2b.SandboxQuery(state=[e2b.SandboxState.PAUSED])).next_items()
    assert [found.sandbox_id for found in paused] == [box.sandbox_id]
    job = box.connect().commands.connect(job.pid)
    box.commands.send_stdin(job.pid, "1\n")
    assert job.wait().stdout == "42\n"


def test_a_lifecycle_pauses_resumes_reboots_and_removes(small):
    box = small(timeout=600, lifecycle={"on_timeout": "pause", "auto_resume": True}, cpu_count=1, memory_mb=256)
    sh(box, "echo kept > file; touch /dev/shm/lost")
    box.set_timeout(0)
    eventually("it has been paused", lambda: box.get_info().state == e2b.SandboxState.PAUSED)
    assert sh(box, "ls /dev/shm; nproc") == "lost\n1\n"

    box.pause(strict=True)
    box.connect(on_resume={"action": "reboot", "cpu_count": 2})
    assert sh(box, "ls /dev/shm; nproc; cat file") == "2\nkept\n"
    box.set_paused_retention(1)
    box.pause(mode="filesystem")
    eventually("it has been removed", lambda: not is_listed(box))


def is_listed(box):
    return box.sandbox_id in [found.sandbox_id for found in e2b.Sandbox.list().next_items()]


@older_sdk
def test_a_snapshot_outlives_its_sandbox_and_keeps_its_rules(sdk, small, shared_sandbox):
    box = small(allow_internet_access=False, envs={"KEPT": "1"})
    box.files.write("file", "before")
    job = box.commands.run("sleep 600", background=True, timeout=0)
    snapshot = box.create_snapshot()
    box.files.write("file", "after")
    assert [found.snapshot_id for found in box.list_snapshots().next_items()] == [snapshot.snapshot_id]
    box.kill()

    child = sdk.Sandbox.create(snapshot.snapshot_id, envs={"NEW": "2"})
    assert sdk.Sandbox.delete_snapshot(snapshot.snapshot_id) and not sdk.Sandbox.delete_snapshot(snapshot.snapshot_id)
    assert sh(child, "cat file; echo $KEPT$NEW $E2B_SANDBOX_ID") == f"before12 {child.sandbox_id}\n"
    assert [found.pid for found in child.commands.list()] == [job.pid] * SAVES_MEMORY
    assert shared_sandbox.microagent("status", child.sandbox_id)["network"]["lockAllowlist"]
    child.kill()


def test_a_fork_has_the_parents_files_and_a_token_of_its_own(server, small):
    parent = small()
    parent.files.write("file", "parent")
    (child,) = parent.fork(count=1)
    child.commands.run("echo , child >> file")
    assert (parent.files.read("file"), child.files.read("file")) == ("parent", "parent, child\n")
    assert child.traffic_access_token != parent.traffic_access_token


def test_network_rules_hold_and_can_be_replaced_within_the_operators_limits(small, private_service):
    network = {"allow_out": ["127.0.0.1"], "deny_out": [e2b.ALL_TRAFFIC]}
    box = small(network=network)
    fetch = f"wget -q -O - http://host.microagent.internal:{private_service.server_port} && echo yes || echo no"
    assert box.get_info().network == network and sh(box, fetch) == "yes\n"
    box.update_network({"allow_internet_access": False})
    assert sh(box, fetch) == "no\n"
    with pytest.raises(e2b.SandboxException, match=r"--egress-allow 10.0.0.0/8"):
        box.update_network({"allow_out": ["10.0.0.0/8"]})
    assert sh(box, fetch) == "no\n"


def test_what_is_missing_is_refused_by_name(sdk, shared_sandbox):
    before = shared_sandbox.names()
    for name, options in {
        "`rules`": {"network": {"rules": {"a.test": [{"transform": {"headers": {"a": "b"}}}]}}},
        "`egressProxy`": {"network": {"egress_proxy": {"address": "a.test:1080"}}},
        "`dnsServers`": {"network": {"dns_servers": []}},
        "`httpsPorts`": {"network": {"https_ports": [443]}},
        "allowOut a.test": {"network": {"allow_out": ["a.test"], "deny_out": ["192.0.2.0/24"]}},
        "`iam`": {"iam": {"tokens": {"a": {"audience": "b", "token_type": "JWT-SVID"}}}},
        "`volumeMounts`": {"volume_mounts": {"/data": "volume"}},
        "`mcp`": {"mcp": {"duckduckgo": {}}},
        "python:3 was not found": {"template": "python:3"},
    }.items():
        with pytest.raises(e2b.SandboxException, match=name):
            sdk.Sandbox.create(**options)
    with pytest.raises(Exception, match="not support volumes"):
        sdk.of(e2b, "Volume").create("name")
    with pytest.raises(Exception, match="not support E2B's stored secrets"):
        sdk.of(e2b, "Secret").create("name", "value")
    with pytest.raises(e2b.AuthenticationException):
        sdk.Sandbox.create(api_key="e2b_" + "0" * 40)
    assert shared_sandbox.names() == before


def test_a_named_snapshot_is_a_template_too(sdk, shared_sandbox):
    origin = sdk.Sandbox.create("small")
    assert origin.create_snapshot("app:v1").names == ["app:v1"] and origin.kill()
    tag_and_delete(sdk, shared_sandbox)


@pytest.mark.soak
def test_templates_are_built_tagged_started_and_deleted(sdk, shared_sandbox):
    built = build_and_start(sdk, shared_sandbox)
    assert "app" in [name for found in sdk.Template.list().next_items() for name in found.names]
    assert tag_and_delete(sdk, shared_sandbox) == built.build_id


def tag_and_delete(sdk, sandbox):
    """Returns the ID of the one build of `app`."""
    (build,) = sdk.Template.list_builds("app", statuses=["ready"], tags=["v1"]).next_items()
    assert sdk.Template.assign_tags("app:v1", ["default", "old"]).build_id == build.build_id
    sdk.Template.remove_tags("app", "old")
    assert [tag.tag for tag in sdk.Template.get_tags("app")] == ["default", "v1"]
    assert sdk.Template.get_info("app").default_build.build_id == build.build_id
    assert sdk.Template.exists("app") and sdk.Template.delete("app") and not sdk.Template.alias_exists("app")
    with pytest.raises(e2b.TemplateNotFoundException):
        sdk.Template.get_info("app")
    with pytest.raises(e2b.TemplateException, match="operator"):
        sdk.Template.delete("base")
    assert not sandbox.microagent("list", "--filter", "label=microagent.e2b=template")["workspaces"]
    return build.build_id


def build_and_start(sdk, sandbox):
    sandbox.write("context/src/deep/a.txt", "a")
    sandbox.write("context/it's $1", "b")
    value = 'two\n"lines" \\ `no` $(no)'
    template = (
        sdk.Template(file_context_path=sandbox.path / "context")
        .from_template("small")
        .set_envs({"VALUE": value, "PATH": "/app:$PATH"})
        .set_workdir("/app")
        .copy("src/**/*.txt", "lib/", mode=0o755)
        .copy_items([{"src": "it's $1", "dest": "/app/b"}])
        .run_cmd(["whoami > built-by", "echo from the build"])
        .make_dir("/opt/made", user="root")
        .set_user("other")
        .set_start_cmd("sleep 1; date +%s%N > /tmp/started; sleep 9999", e2b.wait_for_file("/tmp/started"))
    )
    logs = []
    built = sdk.Template.build(template, "app:v1", memory_mb=256, on_build_logs=logs.append)
    assert any("from the build" in entry.message for entry in logs)
    assert sdk.Template.get_build_status(built).status == e2b.TemplateBuildStatus.READY

    box = sdk.Sandbox.create("app:v1")
    line = 'whoami; pwd; cat built-by b lib/deep/a.txt; stat -c " %U %a" lib/deep/a.txt; ls -d /opt/made /tmp/started'
    assert sh(box, line).split() == ["other", "/app", "user", "ba", "user", "755", "/opt/made", "/tmp/started"]
    assert sh(box, 'echo "$VALUE"; echo $PATH').startswith(f"{value}\n") and ":/app:" in ":" + sh(box, "echo $PATH")
    assert sh(box, "pidof sleep") and box.get_info().memory_mb == 256 and box.kill()
    return built


@pytest.mark.soak
def test_the_other_steps_of_a_template_work_or_fail_with_their_cause(sdk, shared_sandbox):
    def builder():
        return sdk.Template(file_context_path=shared_sandbox.path)

    # With no network, these stand in for the installers, and note how they were called.
    fake = "printf '#!/bin/sh\\necho ${0##*/} $* >> /tmp/calls' > /tmp/fake; chmod 755 /tmp/fake"
    fake += "; install -m 666 /dev/null /tmp/calls"
    template = builder().from_base_image().run_cmd([fake, "git init -q /tmp/origin"]).skip_cache()
    for program in "pip", "npm", "bun", "apt-get":
        template = template.make_symlink("/tmp/fake", f"/usr/local/sbin/{program}", user="root")
    template = (
        template.pip_install("a").npm_install("b").bun_install("c").apt_install("d").git_clone("/tmp/origin", "x")
    )
    template = template.rename("x", "y").remove("/tmp/origin", recursive=True, force=True).set_ready_cmd("test -d y")
    assert "pip install a" in sdk.Template.to_json(template) and "FROM" in sdk.Template.to_dockerfile(template)
    building = sdk.Template.build_in_background(template, "tools")
    eventually("it has ended", lambda: sdk.Template.get_build_status(building).status.value != "building", 1500)
    box = sdk.Sandbox.create("tools")
    assert sh(box, "cut -d' ' -f1 /tmp/calls; ls").split() == ["pip", "npm", "bun", "apt-get", "apt-get", "y"]
    assert box.kill() and sdk.Template.delete("tools")

    failing = builder().from_dockerfile("FROM local/busybox\nRUN echo the cause; exit 3\n")
    with pytest.raises(e2b.BuildException, match=r"the cause|exit code: 3"):
        sdk.Template.build(failing, "failing")
    with pytest.raises(e2b.BuildException, match="fromImageRegistry"):
        sdk.Template.build(builder().skip_cache().from_image("a.test/b", "name", "password"), "failing")
    assert sdk.Template.delete("failing")


@pytest.mark.soak
def test_the_code_interpreter_shares_state_and_gives_errors_and_plots(sdk, shared_sandbox):
    import e2b_code_interpreter

    shared_sandbox.link(BUILD / "interpreter-fixtures")
    # The first sandbox of an image hashes it, which for this one takes over a minute in a nested host.
    box = sdk.of(e2b_code_interpreter, "Sandbox").create(timeout=3000, request_timeout=600)

    def run(code, **options):
        return box.run_code(code, **{"timeout": 1500} | options)

    first = run("import os, sys\nx = 20\nprint('out')\nprint('err', file=sys.stderr)\nos.system('echo child')\nx + 1")
    assert (first.text, "".join(first.logs.stdout), first.logs.stderr) == ("21", "out\nchild\n", ["err\n"])
    second = run("os.environ['ONCE'] * x", envs={"ONCE": "é"})
    assert (second.text, second.execution_count) == ("é" * 20, 2) and run("'ONCE' in os.environ").text == "False"
    assert [run(code).error.name for code in ("1 / 0", "def", "%nothing")] == [
        "ZeroDivisionError",
        "SyntaxError",
        "UsageError",
    ]
    (plot,) = run("import matplotlib.pyplot as plt\nplt.plot([1, 2])\nplt.show()").results
    assert plot.png.startswith("iVBORw0KGgo") and not plot.is_main_result
    (table,) = run("import pandas\npandas.DataFrame({'a': [1.5, None]})").results
    assert table.data == {"a": [1.5, None]} and "<table" in table.html

    with pytest.raises(e2b.TimeoutException):
        run("while True: pass", timeout=3)
    box.pause()
    assert box.connect().run_code("x").text == "20"

    context = box.create_code_context(cwd="/tmp")
    assert run("import os; y = os.getcwd(); y", context=context).text == "/tmp"
    assert [found.id for found in box.list_code_contexts()] == ["default", context.id]
    box.restart_code_context(context)
    assert run("y", context=context).error.name == "NameError"
    box.remove_code_context(context)
    with pytest.raises(e2b.NotFoundException):
        run("1", context=context)
    with pytest.raises(e2b.SandboxException, match="cells in javascript"):
        run("1", language="javascript")
    assert run("os._exit(1)").error.name == "InterpreterEnded" and run("2").text == "2"
    box.kill()


def test_the_code_interpreter_names_what_its_template_lacks(sdk, box):
    import e2b_code_interpreter

    with pytest.raises(e2b.SandboxException, match=r"No module named 'IPython'.*setup --image code-interpreter"):
        sdk.of(e2b_code_interpreter, "Sandbox").connect(box.sandbox_id).run_code("1")


def test_the_javascript_sdk_passes_its_own_tests(server, shared_sandbox):
    script = Path(__file__).with_name("e2b_sdk.cjs")
    subprocess.run([NODE, script, CLIENTS, ROOT / "docs/e2b.md"], check=True)


def test_an_older_python_sdk_passes_the_same_tests():
    environment = os.environ | {"PYTHONPATH": f"{CLIENTS}/older-e2b:{os.environ['PYTHONPATH']}"}
    command = [sys.executable, "-m", "pytest", "-q", "--timeout=1500", "-m", "older_sdk", __file__]
    subprocess.run(command, env=environment, check=True)


@pytest.mark.soak
def test_every_public_method_has_been_called_or_has_a_row_in_the_manual():
    manual = (ROOT / "docs/e2b.md").read_text().split("## What is not supported")[1].split("\n## ")[0]
    excused = set(re.findall(r"\w+", " ".join(re.findall(r"`(.*?)`", manual))))
    missing = []
    for name in "Sandbox", "AsyncSandbox", "Template", "AsyncTemplate", "CommandHandle", "AsyncCommandHandle":
        assert getattr(e2b, name) in CALLED
    for kind in list(CALLED):
        public = {name for name in dir(kind) if not name.startswith("_") and inspect.isroutine(getattr(kind, name))}
        relatives = [other for other in CALLED if issubclass(other, kind) or issubclass(kind, other)]
        if kind.__name__ not in excused:
            missing += [(kind.__name__, name) for name in public - excused.union(*map(CALLED.get, relatives))]
    assert not missing
