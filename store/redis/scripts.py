"""Assembling a Lua script from its own file, the files that it includes, and the key names that they use.

A script lies in the `lua` folder of the package that it belongs to, and its name is unique across those folders. A file
whose name starts with `_` is an include, and a line such as `-- Uses: _clock, _leases` pulls it in. Redis runs all of a
script's definitions on every call, so a script gets only the includes and the names in `K` that it needs.

A script is sent again when its reply is lost, so each must be safe to repeat.
"""

import re
from functools import cache
from importlib.resources import files
from importlib.resources.abc import Traversable

from speechfleet.store.keys import LUA_CONSTANTS


@cache
def lua_files() -> dict[str, Traversable]:
    """Every script and include, by its name without `.lua`."""
    found: dict[str, Traversable] = {}
    for package in files("speechfleet.store").iterdir():
        folder = package / "lua"
        if folder.is_dir():
            found |= {file.name.removesuffix(".lua"): file for file in folder.iterdir()}
    return {name: file for name, file in found.items() if file.name.endswith(".lua")}


@cache
def read_lua(name: str) -> str:
    return lua_files()[name].read_text()


def direct_includes(name: str) -> list[str]:
    lines = re.findall(r"^-- Uses: (.*)", read_lua(name), re.MULTILINE)
    return re.findall(r"\w+", " ".join(lines))


def all_includes(name: str) -> list[str]:
    """Everything that a file includes, directly or not, with each include after those that it depends on."""
    ordered = []
    for include in direct_includes(name):
        ordered += [*all_includes(include), include]
    return list(dict.fromkeys(ordered))


def assemble(name: str) -> str:
    """The source that Redis runs for a script."""
    includes = all_includes(name)
    body = read_lua(name)
    if "_counters" in includes:
        body = f"return flush_counters((function()\n{body}\nend)())"
    code = "\n".join([*map(read_lua, includes), body])
    used = sorted(set(re.findall(r"\bK\.(\w+)", code)))
    constants = ", ".join(f"{key} = '{LUA_CONSTANTS[key]}'" for key in used)
    return f"local K = {{{constants}}}\n{code}"
