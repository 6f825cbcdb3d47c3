"""A sandbox for Inspect AI. It needs `microagent[inspect]`, and Inspect then finds it as `sandbox="microagent"`."""

try:
    from ._environment import MicroagentSandboxEnvironment
except ModuleNotFoundError as error:
    raise ImportError("microagent.inspect_ai needs Inspect: install microagent[inspect]") from error

__all__ = ["MicroagentSandboxEnvironment"]
