"""The Lua files, read as text. Redis reports a missing definition only when the line that needs it runs."""

import re
from importlib.resources import files

import pytest

from speechfleet.store.keys import LUA_CONSTANTS
from speechfleet.store.redis.scripts import assemble, direct_includes, lua_files, read_lua

INCLUDES = sorted(name for name in lua_files() if name.startswith("_"))
SCRIPTS = sorted(lua_files().keys() - INCLUDES)
BUILT_IN = {"function", "ipairs", "next", "pairs", "pcall", "tonumber", "tostring", "type", "unpack"}


def code_of(name):
    return re.sub(r"'[^'\n]*'|--.*", "", read_lua(name))


def defined_in(name):
    return set(re.findall(r"local function (\w+)", code_of(name)))


def needed_by(name):
    """The functions that a file calls, and neither defines nor takes as a parameter."""
    parameters = re.findall(r"\w+", " ".join(re.findall(r"function \w*\((.*?)\)", code_of(name))))
    called = set(re.findall(r"(?<![\w.])(\w+)\(", code_of(name)))
    return called - defined_in(name) - set(parameters) - BUILT_IN


def test_no_two_files_share_a_name():
    folders = [package / "lua" for package in files("speechfleet.store").iterdir()]
    assert sum(len(list(folder.glob("*.lua"))) for folder in folders) == len(lua_files())


def test_no_two_includes_define_the_same_function():
    names = re.findall(r"^local function (\w+)", "".join(map(read_lua, INCLUDES)), re.MULTILINE)
    assert len(names) == len(set(names))


@pytest.mark.parametrize("name", INCLUDES + SCRIPTS)
def test_file_includes_exactly_what_it_calls(name):
    missing = needed_by(name)
    for include in direct_includes(name):
        assert needed_by(name) & defined_in(include), f"{include} is not used"
        missing -= defined_in(include)
    assert missing == set()


@pytest.mark.parametrize("name", SCRIPTS)
def test_script_opens_with_its_keys_its_arguments_and_its_reply(name):
    header = read_lua(name).partition("\n\n")[0]
    for table in ("KEYS", "ARGV"):
        assert (f"\n-- {table}:" in header) == (table in code_of(name)), table
    assert "\n-- Returns " in header


def test_every_script_compiles(site):
    for name in SCRIPTS:
        site.redis.script_load(assemble(name))


def test_every_constant_is_used():
    used = re.findall(r"\bK\.(\w+)", "".join(map(code_of, lua_files())))
    assert set(used) == LUA_CONSTANTS.keys()
