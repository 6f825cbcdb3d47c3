import gc
import os
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
from sandbox import IS_SOAK, Sandbox
from servers import Http, Mcp, Recorder

import microagent


def pytest_collection_modifyitems(config, items):
    left_out = [item for item in items if item.get_closest_marker("soak") and not IS_SOAK]
    config.hook.pytest_deselected(items=left_out)
    items[:] = [item for item in items if item not in left_out]


def pytest_sessionstart():
    if len(Path("/proc/net/route").read_text().splitlines()) > 1:
        pytest.exit("These tests fuzz a server, so they need a network with no way out: run `make test-agents`.", 2)


@contextmanager
def new_sandbox():
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        sandbox = Sandbox(Path(folder).resolve())
        for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
            patch.delenv(name)
        for name, value in sandbox.environment().items():
            patch.setenv(name, value)
        patch.setattr(tempfile, "tempdir", folder)
        patch.chdir(folder)
        yield sandbox
        microagent._client._client_for.cache_clear()
        for client in [found for found in gc.get_objects() if type(found) is microagent.Client]:
            if hasattr(client, "_transport"):  # A traceback can hold one that was refused.
                client.close()
        sandbox.clear()


@pytest.fixture
def sandbox():
    with new_sandbox() as sandbox:
        yield sandbox


@pytest.fixture(scope="module")
def shared_sandbox():
    """For a file whose tests share a server or a guest."""
    with new_sandbox() as sandbox:
        yield sandbox


@pytest.fixture
def closing(sandbox):
    with ExitStack() as stack:
        yield stack.enter_context


@pytest.fixture
def http(closing):
    """Starts `serve http` with these flags."""
    return lambda *flags: closing(Http(flags))


@pytest.fixture
def mcp(closing):
    """Starts `serve mcp` with these flags, under the official client. That checks results only for listed tools."""
    return lambda *flags, tools="all", job_after=0: closing(
        Mcp([f"--tools={tools}", f"--job-after={job_after}", *flags])
    )


@pytest.fixture(params=["mcp", "http"])
def serve(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def recorder(closing):
    return lambda *answer: closing(Recorder(*answer))
