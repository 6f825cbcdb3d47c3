"""The back end for deepagents, under LangChain's own suite."""

import pytest
from langchain_tests.integration_tests import SandboxIntegrationTests

from microagent import Workspace
from microagent.deepagents import MicroagentSandbox


@pytest.fixture(scope="module")
def backend(shared_sandbox):
    with Workspace("local/debian", user="nobody", workdir="/tmp") as workspace:
        yield MicroagentSandbox(workspace)


@pytest.mark.soak
class TestLangChainsSuite(SandboxIntegrationTests):
    @pytest.fixture(scope="class")
    def sandbox(self, backend):
        return backend


async def test_commands_and_files_work_and_fail_in_its_terms(backend):
    ran = await backend.aexecute("echo ${BASH_VERSION:+bash}; echo err >&2; echo out; exit 3")
    assert (ran.output, ran.exit_code, ran.truncated) == ("bash\nerr\nout\n", 3, False)
    assert backend.execute("sleep 600", timeout=1).output.endswith("killed after 1 seconds.")
    assert backend.write("/tmp/a/b.txt", "one").error is None and backend.edit("/tmp/a/b.txt", "one", "two").occurrences
    found = backend.download_files(["/tmp/a/b.txt", "/tmp/none", "/etc/shadow", "/tmp", "b.txt"])
    errors = ["file_not_found", "permission_denied", "is_directory", "invalid_path"]
    assert [one.content or one.error for one in found] == [b"two", *errors]
