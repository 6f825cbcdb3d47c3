"""The back end for deepagents, under LangChain's own suite."""

import os
import re
import subprocess
import sys

import deepagents
import pytest
from langchain_tests.integration_tests import SandboxIntegrationTests
from sandbox import CLIENTS

from microagent import Workspace
from microagent.deepagents import MicroagentSandbox

# The suite is written for deepagents 0.6. From 0.7 on, its own `write` overwrites, and its `glob` gives whole paths.
OUTDATED = """write_existing_file_fails glob glob_basic_pattern glob_with_directories glob_hidden_files_explicitly
    glob_with_character_class glob_with_question_mark"""


@pytest.fixture(scope="module")
def backend(shared_sandbox):
    with Workspace("local/debian", user="nobody", workdir="/tmp") as workspace:
        yield MicroagentSandbox(workspace)


@pytest.mark.soak
class TestLangChainsSuite(SandboxIntegrationTests):
    @pytest.fixture(scope="class")
    def sandbox(self, backend):
        return backend

    @pytest.fixture(autouse=True)
    def expect_outdated_tests_to_fail(self, request):
        if request.node.name.removeprefix("test_") in OUTDATED.split() and "older" not in deepagents.__file__:
            request.applymarker(pytest.mark.xfail(strict=True, reason="deepagents has changed its contract"))


@pytest.mark.soak
def test_the_whole_suite_passes_with_the_release_that_it_is_written_for():
    environment = os.environ | {"PYTHONPATH": f"{CLIENTS}/older-deepagents:{os.environ['PYTHONPATH']}"}
    command = [sys.executable, "-m", "pytest", "-q", f"{__file__}::TestLangChainsSuite"]
    printed = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True).stdout
    print(printed)
    assert re.search(r"^\d+ passed(, \d+ warnings)? in ", printed, re.MULTILINE)


async def test_commands_and_files_work_and_fail_in_its_terms(backend):
    ran = await backend.aexecute("echo ${BASH_VERSION:+bash}; echo err >&2; echo out; exit 3")
    assert (ran.output, ran.exit_code, ran.truncated) == ("bash\nerr\nout\n", 3, False)
    assert backend.execute("sleep 600", timeout=1).output.endswith("killed after 1 seconds.")
    assert backend.write("/tmp/a/b.txt", "one").error is None and backend.edit("/tmp/a/b.txt", "one", "two").occurrences
    found = backend.download_files(["/tmp/a/b.txt", "/tmp/none", "/etc/shadow", "/tmp", "b.txt"])
    errors = ["file_not_found", "permission_denied", "is_directory", "invalid_path"]
    assert [one.content or one.error for one in found] == [b"two", *errors]
