"""Gathering settings from the file, `.env` and the environment, and refusing what is misspelt."""

import io
import json
import os
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import GenericAlias
from typing import Any, cast, get_origin

import pydantic_settings
from dotenv import dotenv_values
from pydantic import BaseModel, ValidationError, create_model

from speechfleet.contract.errors import SettingsError, explain
from speechfleet.contract.keys import KeySettings
from speechfleet.contract.kinds import BUILT_IN_UNITS, unit_keys
from speechfleet.contract.limits import MAX_SETTINGS_BYTES
from speechfleet.contract.names import find_unit, nearest
from speechfleet.contract.settings import Settings
from speechfleet.host.text_files import read_text

PREFIX = "SPEECHFLEET_"
CONFIG_VARIABLE = f"{PREFIX}CONFIG"
#: A worker with this variable set waits for its stdin to close before it connects to Redis. The supervisor uses that
#: to let workers do their imports while Redis is still starting.
HELD_VARIABLE = "_SPEECHFLEET_HELD"
_LISTS = ("input_roots", "api_keys", "webhook_prefixes")
_TLS_FILES = ("tls_certificate", "tls_key")
_NAMED_KEYS = ("gateway", "keys")

Table = dict[str, Any]


def load_settings(config: str | os.PathLike[str] | None = None, **overrides: Any) -> Settings:
    variables = _variables()
    path = config_path(config)
    variables.pop(CONFIG_VARIABLE, None)
    table: Table = {}
    if path:
        table = _merge(table, _with_absolute_paths(_from_file(path), path.parent))
    table = _merge(table, _with_absolute_paths(_from_variables(variables), Path.cwd()))
    try:
        return Settings.model_validate(table | overrides)
    except ValidationError as error:
        if any(each["loc"][:1] == (name,) for each in error.errors() for name in overrides):
            raise _refusal(f"{explain(error)} (in the argument)") from None
        sources = [*([str(path)] if path else []), *([f"the {PREFIX} variables"] if variables else [])]
        raise _refusal(f"{explain(error)} (in {' or '.join(sources)})") from None


def config_path(config: str | os.PathLike[str] | None = None) -> Path | None:
    """The settings file in force, if there is one."""
    named = config or _variables().get(CONFIG_VARIABLE)
    path = Path(named or "speechfleet.toml").expanduser().absolute()
    return path if named or path.exists() else None


def _refusal(message: str) -> SettingsError:
    return SettingsError("invalid_settings", message)


def _variables() -> dict[str, str]:
    found: dict[str, str | None] = {}
    dotenv = Path(".env")
    try:
        with dotenv.open("rb") if dotenv.is_file() else io.BytesIO() as file:
            data = file.read(MAX_SETTINGS_BYTES + 1)
        # Other programs use `.env` too, so parse it, and report its errors, only if it has one of our variables.
        if PREFIX.encode() in data.replace(b"\0", b"").upper():
            found = dotenv_values(stream=io.StringIO(read_text(io.BytesIO(data), MAX_SETTINGS_BYTES)))
    except (OSError, ValueError) as error:
        raise _refusal(f"Can't read {dotenv.absolute()}: {error}") from None
    named = [*found.items(), *os.environ.items()]
    return {name.upper(): value for name, value in named if name.upper().startswith(PREFIX) and value}


def _from_file(path: Path) -> Table:
    try:
        with path.open("rb") as file:
            table = tomllib.loads(read_text(file, MAX_SETTINGS_BYTES))
    except OSError as error:
        raise _refusal(f"Can't read the settings file {path}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise _refusal(f"{path} is not valid TOML: {error}") from None
    units = table.get("units")
    known = list(_known_keys([]))
    for key in _keys(table):
        unit = key[1:2] if key[0] == "units" else ()
        valid = list(_known_keys(unit)) if unit else [*known, *_keys_of_named_key(key)]
        if key not in valid:
            meant = _nearest(key, valid)
            hint = f"; did you mean {'.'.join(meant)!r}?" if meant else "."
            raise _refusal(f"{path} has an unknown key {'.'.join(key)!r}{hint}")
    names = list(units) if isinstance(units, dict) else []
    for index, name in enumerate(names):
        if twin := find_unit(name, names[:index]):
            raise _refusal(f"{path} has two tables for one unit: {twin!r} and {name!r}.")
    return table


def _from_variables(variables: Mapping[str, str]) -> Table:
    if not variables:
        return {}
    values = {}
    for name, value in variables.items():
        key = tuple(name.removeprefix(PREFIX).lower().split("__"))
        units = key[1:2] if key[0] == "units" else ()
        valid = [*_known_keys(units or list(BUILT_IN_UNITS)), *_keys_of_named_key(key), ("config",)]
        is_option = key[2:3] == ("options",)
        if (key[:3] if is_option else key) not in valid:
            meant = "__".join(_nearest(key, valid)).upper().replace("-", "_")
            raise _refusal(
                f"{name} is not a setting" + (f"; did you mean {PREFIX}{meant}?" if meant else ".")
            )
        is_list = (not units and key[-1] in _LISTS) or (
            units and get_origin(unit_keys().get("__".join(key[2:]))) is list
        )
        if is_list and not value.lstrip().startswith("["):
            value = json.dumps([item.strip() for item in value.split(",") if item.strip()])
        values[name.lower()] = value
    # pydantic-settings needs each key's type to know whether to parse a variable as JSON. A unit's kind is not known
    # yet, so this model has the keys of every kind.
    any_unit = create_model("AnyUnit", **unit_keys())
    units_field: Any = (GenericAlias(dict, (str, any_unit)), {})
    model = create_model("Variables", __base__=(pydantic_settings.BaseSettings, Settings), units=units_field)
    source = pydantic_settings.EnvSettingsSource(
        cast(Any, model), env_prefix=PREFIX, env_nested_delimiter="__"
    )
    source.env_vars = values
    try:
        return source()
    except pydantic_settings.SettingsError as error:
        raise _refusal(f"A {PREFIX} variable that sets a list or a table must be JSON: {error}") from None


def _keys(table: Table, above: tuple[str, ...] = ()) -> Iterator[tuple[str, ...]]:
    """The path of every table and key. A unit's `options` are not entered, since they may have any keys."""
    for name, value in table.items():
        key = (*above, name)
        yield key
        if isinstance(value, dict) and len(key) < _max_depth(key):
            yield from _keys(value, key)


def _max_depth(key: tuple[str, ...]) -> int:
    if key[:2] == _NAMED_KEYS:
        return 4
    return 3 if key[0] == "units" else 2


def _known_keys(units: "tuple[str, ...] | list[str]") -> Iterator[tuple[str, ...]]:
    for name, field in Settings.model_fields.items():
        yield (name,)
        if isinstance(field.default, BaseModel):
            yield from ((name, key) for key in type(field.default).model_fields)
    for unit in units:
        yield ("units", unit)
        yield from (("units", unit, key) for key in unit_keys())


def _keys_of_named_key(key: tuple[str, ...]) -> list[tuple[str, ...]]:
    """If `key` is a path into `[gateway.keys.NAME]`, the paths of that table and of every setting that it may hold."""
    is_inside = key[:2] == _NAMED_KEYS and len(key) > 2
    return [key[:3], *((*key[:3], name) for name in KeySettings.model_fields)] if is_inside else []


def _nearest(key: tuple[str, ...], known: list[tuple[str, ...]]) -> tuple[str, ...]:
    """The key to suggest: a similar one in the same table, the same one in another table, or any similar one."""
    siblings = [each[-1] for each in known if each[:-1] == key[:-1]]
    if name := nearest(key[-1], siblings, cutoff=0.75):
        return (*key[:-1], name)
    everywhere = [*known, *_known_keys(["asr"])]
    if elsewhere := [each for each in everywhere if each[-1] == key[-1].lower()]:
        return elsewhere[0]
    similar = nearest(" ".join(key), map(" ".join, known), cutoff=0.6)
    return tuple(similar.split()) if similar else ()


def _with_absolute_paths(table: Table, folder: Path) -> Table:
    """Make the settings' paths absolute, so that they don't depend on a process's current folder."""

    def absolute(location: Any) -> Any:
        if not isinstance(location, str) or not location.strip() or "://" in location:
            return location
        return os.path.normpath(folder / os.path.expanduser(location))  # noqa: PTH111  (never raises)

    table |= {key: absolute(table[key]) for key in ("data_dir", "storage_url") if key in table}
    if isinstance(roots := table.get("input_roots"), list):
        table["input_roots"] = [absolute(root) for root in roots]
    if isinstance(gateway := table.get("gateway"), dict):
        gateway |= {key: absolute(gateway[key]) or None for key in _TLS_FILES if key in gateway}
    units = table.get("units")
    for unit in units.values() if isinstance(units, dict) else ():
        if not isinstance(unit, dict):
            continue
        for key in ("model", "codec", "segmentation", "embedding"):
            model = unit.get(key)
            if model and isinstance(model, str) and (model[0] in ".~" or Path(absolute(model)).is_dir()):
                unit[key] = absolute(model)
        if "voices_dir" in unit:
            unit["voices_dir"] = absolute(unit["voices_dir"]) or None
    return table


def _merge(under: Table, over: Table, above: tuple[str, ...] = ()) -> Table:
    """Lay one table over another. Names of units and API keys match loosely, since a variable can't hold `-`."""
    merged = dict(under)
    for name, value in over.items():
        if above in (("units",), _NAMED_KEYS):
            name = find_unit(name, merged) or name
        if isinstance(value, dict) and isinstance(merged.get(name, {}), dict):
            value = _merge(merged.get(name, {}), value, (*above, name))
        merged[name] = value
    return merged
