"""What the manual tells Python's users to run."""

import os
import re
import subprocess
import sys
import venv
from pathlib import Path

import pytest
from sandbox import PROGRAM, ROOT

SDK = ROOT / "sdk/python"
UNAME = "import subprocess; subprocess.run(['uname']).returncode"


def output_of(*command, **options):
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, **options).stdout


def test_the_wheel_runs_the_readmes_example_in_a_clean_environment(sandbox):
    pip = [sys.executable, "-m", "pip", "--quiet"]
    output_of(*pip, "wheel", "--no-index", "--no-build-isolation", SDK)
    (wheel,) = sandbox.path.glob("*.whl")
    assert wheel.name.split("-")[1] == sandbox.microagent("version")["version"]
    venv.create("clean")
    clean = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "MICROAGENT_PROGRAM")}
    output_of(*pip, "--python", "clean/bin/python", "install", "--no-index", wheel, env=clean)
    assert list(Path("clean").glob("lib/*/site-packages/microagent/py.typed"))

    (example,) = re.findall("```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    clean["PATH"] = f"{Path(PROGRAM).parent}:{clean['PATH']}"
    assert output_of("clean/bin/python", "-I", "-W", "error", "-c", example, env=clean) == "hi\n\n"
    assert sandbox.names() == []


@pytest.mark.ray
def test_the_manuals_examples_run(sandbox):
    examples = re.findall("```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL)
    assert [output_of(sys.executable, "-c", example) for example in examples] == ["1\n2\n3\nhi\n", "[10, 20]\n"]
    sandbox.await_nothing_left()


@pytest.mark.parametrize(
    ("name", "ending"),
    [
        ("interpreter", f"ZeroDivisionError: division by zero\n>>> sum(squares)\n285\n>>> {UNAME}\nLinux\n0\n"),
        ("best_of_n", 'scores: [1, 3, 1]\nbest: sort -n "$1" | tail -n 1\n'),
        pytest.param(
            "batch_eval", "FAIL Print the last word\n2 of 3 passed\n", marks=[pytest.mark.ray, pytest.mark.soak]
        ),
    ],
    ids=lambda value: value.split()[0],
)
def test_an_example_runs(sandbox, name, ending):
    assert output_of(sys.executable, SDK / f"examples/{name}.py").endswith(ending)
    sandbox.await_nothing_left()
