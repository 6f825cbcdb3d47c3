"""A code interpreter for a model: Python cells that share their variables, in a guest with no network.

It needs `microagent setup --image debian`.
"""

from microagent import Workspace

# This runs in the guest. It takes each cell from one pipe, and answers on another.
KERNEL = """
import contextlib, signal, traceback

def too_slow(*_):
    raise TimeoutError("the cell took over a minute")

signal.signal(signal.SIGALRM, too_slow)
variables = {}
while True:
    cell = open("/tmp/cells").read()
    with open("/tmp/answers", "w") as answer, contextlib.redirect_stdout(answer), contextlib.redirect_stderr(answer):
        signal.alarm(60)
        try:
            exec(cell, variables)
        except BaseException as error:
            print(*traceback.format_exception_only(error), end="")
        signal.alarm(0)
"""


class Interpreter:
    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace
        workspace.exec("mkfifo /tmp/cells /tmp/answers").check()
        workspace.exec(["python3", "-c", KERNEL], detach=True)

    def run(self, cell: str) -> str:
        """What the cell printed. The guest may ignore its alarm, so the limits that count are given here."""
        line = "cat > /tmp/cells; cat /tmp/answers"
        return self.workspace.exec(line, stdin=cell, timeout=90, output_limit_bytes_stdout=20_000).check().stdout


if __name__ == "__main__":
    with Workspace("local/debian", no_network=True) as workspace:
        interpreter = Interpreter(workspace)
        for cell in ["squares = [n * n for n in range(10)]", "1 / 0", "print(sum(squares))"]:
            print(f">>> {cell}\n{interpreter.run(cell)}", end="")
