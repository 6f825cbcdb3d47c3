"""A folder to work in, with a state directory of its own, that watches what is left behind."""

import json
import os
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path

ROOT = Path(__file__).parents[2]
BUILD = ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "release"
PROGRAM = os.environ.get("MICROAGENT_UNDER_TEST", str(BUILD / "microagent"))
CLIENTS = BUILD / "python" / "clients"
NODE = CLIENTS / "nodejs" / "bin" / "node"
IS_SOAK = "MICROAGENT_SOAK" in os.environ
TINY = {"image": "local/busybox", "profile": "tiny"}


def eventually(what, condition, seconds=300):
    started = time.monotonic()
    while not condition():
        assert time.monotonic() - started < seconds, f"gave up waiting until {what}"
        time.sleep(0.05)


class Sandbox:
    def __init__(self, path):
        self.path, self.state = path, path / "state"
        self.link(BUILD / "fixtures")

    def link(self, fixtures):
        """Adds the kernel and the images of another state directory."""
        assert fixtures.exists(), "the fixtures are missing: run `make fixtures`"
        for folder, folders, files in os.walk(fixtures):
            folders[:] = set(folders) - {"warm", "build-cache"}
            copy = self.state / Path(folder).relative_to(fixtures)
            copy.mkdir(exist_ok=True)
            for name in set(files) - set(os.listdir(copy)):
                (copy / name).symlink_to(Path(folder) / name)

    def environment(self):
        return {
            "MICROAGENT_PROGRAM": PROGRAM,
            "MICROAGENT_STATE_DIR": str(self.state),
            "MICROAGENT_BACKEND": os.environ.get("MICROAGENT_BACKEND", "emulated"),
            "DOCKER_CONFIG": str(self.path / "docker"),
            "TMPDIR": str(self.path),
        }

    def write(self, name, text):
        (self.path / name).parent.mkdir(parents=True, exist_ok=True)
        (self.path / name).write_text(text)
        return str(self.path / name)

    def microagent(self, *args):
        """What the operator sees, from the command line."""
        return json.loads(subprocess.run([PROGRAM, "--json", *args], stdout=subprocess.PIPE, check=True).stdout)

    def names(self):
        return sorted(workspace["name"] for workspace in self.microagent("list")["workspaces"])

    def processes(self, word=""):
        """The processes that were started here, known by their working folder."""
        found = {}
        for process in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                line = (process / "cmdline").read_text(errors="replace").replace("\0", " ")
                if (process / "cwd").readlink().is_relative_to(self.path) and word in line:
                    found[int(process.name)] = line
        found.pop(os.getpid(), None)
        return found

    def machines(self):
        return self.processes("microagent __")

    def await_nothing_left(self):
        def left():
            return [*self.state.glob("runs/*"), *self.state.glob("workspaces/*")]

        try:
            eventually("no VM is left", lambda: not (left() or self.machines() or self.processes("qemu-system")))
        except AssertionError as failure:
            raise AssertionError(f"these are left: {left()} {self.processes('microagent')}") from failure

    def clear(self):
        try:
            for name in self.names():
                self.microagent("delete", "--force", name)
            self.await_nothing_left()
            eventually("every process has ended", lambda: not self.processes())
        finally:
            for pid in self.processes():
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
