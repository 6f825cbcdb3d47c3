"""The sandbox for Inspect AI, under Inspect's own checks and evaluations."""

import asyncio
import subprocess
import sys

import pytest
from inspect_ai.util._sandbox import self_check
from sandbox import BUILD, IS_SOAK, ROOT

import microagent
from microagent.inspect_ai import MicroagentSandboxEnvironment as Environment
from microagent.inspect_ai._services import read_services

# These wait for seconds, or move 50 MiB.
SLOW = {"large_file_binary", "input_large", "kills_process", "kills_child_processes"}

TASK = """
from inspect_ai import Task, eval
from inspect_ai.dataset import Sample
from inspect_ai.model import ModelOutput, get_model
from inspect_ai.scorer import Score, accuracy, scorer
from inspect_ai.solver import generate, solver, use_tools
from inspect_ai.tool import bash
from inspect_ai.util import sandbox
import anyio, sys

count, config = int(sys.argv[1]), sys.argv[2]
arrived = []

def answer(messages, *_):
    if messages[-1].role == "tool":
        return ModelOutput.from_content("mockllm/model", "done")
    return ModelOutput.for_tool_call("mockllm/model", "bash", {"command": "echo $(cat given) $NUMBER >> answer"})

@solver
def wait_for_all():
    async def solve(state, generate):
        arrived.append(state.sample_id)
        while len(arrived) < count:
            await anyio.sleep(0.1)
        return state
    return solve

@scorer(metrics=[accuracy()])
def check():
    async def score(state, target):
        return Score(value=(await sandbox().read_file("answer")).split() == target.text.split())
    return score

samples = [Sample("go", target=f"f{n} {n}", files={"given": f"f{n}"}, metadata={"number": n}) for n in range(count)]
steps = [wait_for_all(), use_tools(bash()), generate()]
task = Task(samples, solver=steps, scorer=check(), sandbox=("microagent", config))
model = get_model("mockllm/model", custom_outputs=answer)
(log,) = eval(task, model, max_sandboxes=count, max_samples=count, display="none")
print(log.error or log.results.scores[0].metrics["accuracy"].value)
"""


@pytest.fixture(scope="module")
def environment(shared_sandbox):
    """Some of the checks need a user whom permissions bind."""
    setup = ["useradd --create-home tester"]
    with microagent.Workspace("local/debian", setup=setup) as maker:
        maker.halt()
        shared_sandbox.microagent("commit", maker.name, "local/with-user")
    compose = "services: {default: {image: local/with-user, user: tester, working_dir: /home/tester, tty: true}}"
    config = shared_sandbox.write("compose.yaml", compose)
    environments = asyncio.run(Environment.sample_init("checks", config, {}))
    yield environments["default"]
    asyncio.run(Environment.sample_cleanup("checks", config, environments, False))


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.soak] * name.endswith(tuple(SLOW))) for name in self_check.__all__],
)
async def test_a_self_check_passes(environment, name):
    await getattr(self_check, name)(environment)


def evaluate(sandbox, count, config):
    """Inspect finds the sandbox only by the entry point of an installed package."""
    pip = [sys.executable, "-m", "pip", "--quiet", "install", "--no-index", "--no-build-isolation", "--no-deps"]
    subprocess.run([*pip, "--target", sandbox.path / "site", ROOT / "sdk/python"], check=True)
    command = [
        "env",
        f"PYTHONPATH={sandbox.path}/site",
        sys.executable,
        sandbox.write("task.py", TASK),
        str(count),
        config,
    ]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, cwd=sandbox.path).stdout


def test_an_evaluation_runs_its_samples_at_once_from_a_compose_file(shared_sandbox):
    compose = """\ufeffservices:
      default:
        image: local/debian
        command: sh -c "sleep 1; touch /up; sleep 9999"
        healthcheck: {test: test -e /up, start_period: 10m}
        environment: ["NUMBER=${SAMPLE_METADATA_NUMBER:-none}"]
        working_dir: /work
        network_mode: none
        cpus: 0.5
        mem_limit: 0.1875gb
    """
    before = shared_sandbox.names()
    config = shared_sandbox.write("task/compose.yaml", compose.replace("\n", "\r\n"))
    assert evaluate(shared_sandbox, 20 if IS_SOAK else 2, config) == "1.0\n"
    assert shared_sandbox.names() == before


@pytest.mark.soak
async def test_a_dockerfile_is_built_and_has_no_network(shared_sandbox):
    shared_sandbox.link(BUILD / "container-fixtures")
    shared_sandbox.write("built/given", "copied")
    config = shared_sandbox.write("built/Dockerfile", "FROM local/busybox\nWORKDIR /task\nCOPY given .\n")
    environments = await Environment.sample_init("built", config, {})
    assert (await environments["default"].exec(["sh", "-c", "cat given; ls /sys/class/net"])).stdout == "copiedlo\n"
    await Environment.sample_cleanup("built", config, environments, False)


def test_a_compose_file_keeps_its_meaning_or_is_refused_by_name(tmp_path):
    def read(services, rest=""):
        (tmp_path / "compose.yaml").write_text(f"services: {services}\n{rest}")
        return read_services(str(tmp_path / "compose.yaml"), {})

    internal = read("{a: {image: a, networks: [inner]}}", "networks: {inner: {internal: true}}")
    assert internal["a"].settings["no_network"] and "no_network" not in read("{a: {image: a}}")["a"].settings
    two = read("{a: {image: a, network_mode: none}, b: {build: ./b, entrypoint: x $$y, command: [1], x-default: true}}")
    assert list(two) == ["b", "a"] and two["b"].command == ["x", "$y", "1"]
    assert two["b"].build["file"] == tmp_path / "b/Dockerfile"
    (tmp_path / ".env").write_text('\ufeffSTORED="a b" # note\r\n')
    plain = read("{a: {image: a, user: 1000:0, env_file: .env, environment: {A: yes, B: $STORED}, x-local: true}}")["a"]
    assert plain.settings["env"] == {"STORED": "a b", "A": "yes", "B": "a b"}
    assert (plain.settings["user"], plain.settings["pull"]) == ("1000:0", "never")
    for services, words in {
        "{default: {image: a}, b: {image: b}}": "cannot share a network",
        "{a: {image: a, network_mode: none}, b: {image: b}}": "no default service",
        "{a: {image: a, networks: [mistyped]}}": "'mistyped' is not in the compose file",
        "{a: {image: a, deploy: {resources: {limits: {pids: 9}}}}}": "`pids`",
        "{a: {image: a, ports: ['80:80']}}": "`ports`",
        "{a: {image: a, network_mode: host}}": "network_mode: host",
        "{a: {image: a, volumes: ['./a:/a']}}": "ends in :ro",
        "{a: {image: a, deploy: {resources: {reservations: {devices: []}}}}}": "`devices`",
        "{a: {image: '${UNSET_NAME:?name it}'}}": "UNSET_NAME: name it",
    }.items():
        with pytest.raises(microagent.Error, match=words):
            read(services)
