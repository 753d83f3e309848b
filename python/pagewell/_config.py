"""Passes the configuration of `install` to the library, which applies it to the shared pools."""

import enum
import json
import os
from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

from ._errors import ConfigError
from ._native import api, encode

Config: TypeAlias = str | os.PathLike[str] | Mapping[str, object] | None
"""A preset's name, TOML text, the path of a TOML file, or a mapping with the same keys.

With ``None``, ``PAGEWELL_CONFIG``, ``PAGEWELL_PRESET`` and ``PAGEWELL_RECORD`` apply.
"""


class Form(enum.IntEnum):
    """`ConfigForm` in the library."""

    TOML = 0
    JSON = 1
    PATH = 2


class Source(NamedTuple):
    """A configuration that can be sent to a child process."""

    form: Form
    text: str


_applied: list[Source | None] = []


def _for_json(value: object) -> object:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    raise TypeError(f"{value!r} cannot be a value in a configuration")


def _is_path(text: str) -> bool:
    if not text or "\n" in text:
        return False
    return text.endswith(".toml") or os.path.isfile(text) or (os.sep in text and "=" not in text)


def source_of(config: Config) -> Source | None:
    if config is None:
        return None
    if isinstance(config, Mapping):
        try:
            return Source(Form.JSON, json.dumps(config, default=_for_json, allow_nan=False))
        except (TypeError, ValueError) as error:
            raise ConfigError(str(error)) from error
    if not isinstance(config, str | os.PathLike):
        raise ConfigError(f"{config!r} is not a preset, TOML, a path or a mapping")
    if isinstance(config, os.PathLike) or _is_path(config):
        return Source(Form.PATH, os.path.abspath(config))
    is_toml = not config or "\n" in config or "=" in config
    return Source(Form.TOML, config) if is_toml else source_of({"preset": config})


def configure(config: Config) -> None:
    apply(source_of(config))


def apply(source: Source | None) -> None:
    """The second library to be installed may repeat the first one's configuration, or give none."""
    if source is not None:
        api.internal_configure(source.form, encode(source.text))
    elif not _applied:
        api.configure_shared(None)
    _applied.append(source)
