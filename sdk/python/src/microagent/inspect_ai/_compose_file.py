"""Reads a compose file as Docker does: as YAML 1.2, with its variables expanded."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml
from dotenv import dotenv_values

from .._errors import PermanentError, UnsupportedError

_VARIABLE = re.compile(r"\$(?:(\$)|(\w+)|\{(\w+)(?:(:?[-?+])([^{}]*))?\})", re.ASCII)


class _Loader(yaml.SafeLoader):
    """YAML 1.1 would read `1000:0` as a number in base 60, and `yes` as true."""

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        is_text = isinstance(value, str) and (":" in value or value.lower() in ("yes", "no", "on", "off"))
        return self.DEFAULT_SCALAR_TAG if is_text else super().resolve(kind, value, implicit)


def load(path: Path) -> Any:
    return yaml.load(path.read_bytes(), _Loader)


def read_variables(path: Path) -> dict[str, str]:
    """The variables of a dotenv file."""
    with path.open(encoding="utf-8-sig") as file:
        return {name: value for name, value in dotenv_values(stream=file).items() if value is not None}


def variables_for(folder: Path, metadata: Mapping[str, object]) -> dict[str, str]:
    """What the file in `folder` can name. Inspect adds a variable for each item of the sample's metadata."""
    stored = read_variables(folder / ".env") if (folder / ".env").is_file() else {}
    added = {f"SAMPLE_METADATA_{key.replace(' ', '_').upper()}": str(value) for key, value in metadata.items()}
    return {**stored, **os.environ, **added}


def interpolate(value: Any, variables: Mapping[str, str]) -> Any:
    def replace(found: re.Match[str]) -> str:
        dollar, plain, braced, operator, word = found.groups()
        if dollar:
            return "$"
        text = variables.get(plain or braced)
        is_set = bool(text) if (operator or "").startswith(":") else text is not None
        match (operator or "").lstrip(":"), is_set:
            case "?", False:
                raise PermanentError(f"the compose file needs the variable {braced}: {word}", "Set it.")
            case ("-", False) | ("+", True):
                return str(word)
        return text or ""

    if isinstance(value, dict):
        return {key: interpolate(item, variables) for key, item in value.items()}
    if isinstance(value, list):
        return [interpolate(item, variables) for item in value]
    if isinstance(value, str) and "${" in _VARIABLE.sub("", value):
        raise UnsupportedError(f"cannot expand the variables in {value!r}", "Write them with none inside another.")
    return _VARIABLE.sub(replace, value) if isinstance(value, str) else value
