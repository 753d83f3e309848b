"""Passes the configuration of `install` to the library, which applies it to the shared pools."""

import enum
import json
import math
import os
from collections.abc import Mapping
from functools import partial
from typing import NamedTuple, TypeAlias

from ._errors import ConfigError
from ._native import api, encode, read_text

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
    """A configuration, in a form that the library reads."""

    form: Form
    text: str


_applied: list[Source | None] = []


def _for_json(value: object) -> object:
    """Plain dicts, lists and text. A key whose value is ``None`` counts as absent."""
    if isinstance(value, Mapping):
        return {str(key): _for_json(item) for key, item in value.items() if item is not None}
    if isinstance(value, list | tuple):
        return [_for_json(item) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    raise ConfigError(f"{value!r} cannot be a value in a configuration")


def _is_path(text: str) -> bool:
    if not text or "\n" in text:
        return False
    return text.endswith(".toml") or os.path.isfile(text) or (os.sep in text and "=" not in text)


def source_of(config: Config) -> Source | None:
    if config is None:
        return None
    if isinstance(config, Mapping):
        return Source(Form.JSON, json.dumps(_for_json(config)))
    if not isinstance(config, str | os.PathLike):
        raise ConfigError(f"{config!r} is not a preset, TOML, a path or a mapping")
    if isinstance(config, os.PathLike) or _is_path(config):
        return Source(Form.PATH, os.fspath(config))
    is_toml = not config or "\n" in config or "=" in config
    return Source(Form.TOML, config) if is_toml else source_of({"preset": config})


def configure(config: Config) -> None:
    apply(source_of(config))


def apply(source: Source | None) -> Source | None:
    """Returns the settings as TOML, which a child process can apply without reading any file again.

    The second library to be installed may repeat the first one's configuration, or give none.
    """
    if source is not None:
        toml = read_text(partial(api.internal_configure, source.form), encode(source.text))
        source = Source(Form.TOML, toml)
    elif not _applied:
        api.configure_shared(None)
    _applied.append(source)
    return source
