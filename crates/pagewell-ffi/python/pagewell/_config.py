"""Turns what `install` is given into the configuration of the shared pools."""

import json
import os
from collections.abc import Mapping
from typing import TypeAlias

from ._errors import ConfigError
from ._native import api, encode

Config: TypeAlias = str | os.PathLike[str] | Mapping[str, object] | None
"""A preset's name, TOML text, the path of a TOML file, or a mapping with the same keys.

With ``None``, ``PAGEWELL_CONFIG``, ``PAGEWELL_PRESET`` and ``PAGEWELL_RECORD`` apply.
"""

_MAX_FILE = 1 << 20


class _Applied:
    anything = False
    toml: str | None = None


def _value(value: object) -> str:
    if isinstance(value, Mapping):
        return "{" + ", ".join(_entries(value)) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_value, value)) + "]"
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if isinstance(value, str | int | float):
        return json.dumps(value, ensure_ascii=False)
    raise ConfigError(f"{value!r} cannot be a value in a configuration")


def _entries(table: Mapping[str, object]) -> list[str]:
    return [f"{_value(str(key))} = {_value(v)}" for key, v in table.items() if v is not None]


def _read(path: str | os.PathLike[str]) -> str:
    try:
        with open(path, "rb") as file:
            data = file.read(_MAX_FILE + 1)
        if len(data) > _MAX_FILE:
            raise ValueError("a configuration may have at most 1 MiB")
        return data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8")
    except (OSError, ValueError) as error:
        raise ConfigError(f"cannot read {os.fspath(path)!r}: {error}") from error


def to_toml(config: Config) -> str | None:
    if isinstance(config, Mapping):
        return "\n".join(_entries(config))
    if isinstance(config, os.PathLike):
        return _read(config)
    if config is not None and not isinstance(config, str):
        raise ConfigError(f"{config!r} is not a preset, TOML, a path or a mapping")
    if not config or "\n" in config:
        return config
    if config.endswith(".toml") or os.path.isfile(config):
        return _read(config)
    if "=" in config:
        return config
    return _read(config) if os.sep in config else f"preset = {_value(config)}"


def configure(config: Config) -> None:
    apply(to_toml(config))


def apply(toml: str | None) -> None:
    """The second library to be installed may repeat the first one's configuration, or give none."""
    if _Applied.anything and toml in (None, _Applied.toml):
        return
    if _Applied.toml is not None:
        raise ConfigError("pagewell already has another configuration, and the pools are shared")
    api.configure_shared(None if toml is None else encode(toml))
    _Applied.anything, _Applied.toml = True, toml
