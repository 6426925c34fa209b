"""The table of a record's fields agrees with the Lua and the Python that use them."""

import ast
import re
from collections import defaultdict

from rig import ROOT
from speechfleet.store.jobs.fields import NEW_RECORD, RECORD_FIELDS
from speechfleet.store.jobs.records import Record, new_record
from speechfleet.store.jobs.spec import JobSpec
from speechfleet.store.redis.scripts import lua_files, read_lua

#: Which of a hash command's arguments, after the key, are field names.
FIELD_ARGUMENTS = {"HSET": slice(0, None, 2), "HMGET": slice(None), "HDEL": slice(None)}
WRITES = {"HSET", "HSETNX", "HINCRBY", "HINCRBYFLOAT"}
#: In Lua, a record's key starts with one of these. `copy` is a record's copy in the outbox.
RECORD_KEYS = ("K.record", "record", "copy")
FOLDERS = ("cli", "client", "gateway", "scheduler", "store", "tasks", "worker")
FULL_SPEC = JobSpec(
    reserved_seconds=1,
    task="t",
    unit="u",
    priority="low",
    webhook="w",
    owner="o",
    folder="f",
    is_metered=False,
)


def declared_name(name):
    return re.sub(r"^part:[^:]+:", "part:N:", name)


def calls_to(function, code):
    """The text of each argument, for each call of a Lua function."""
    for call in re.finditer(rf"(?<!function ){re.escape(function)}\(", code):
        arguments, depth = [""], 0
        for token in re.findall(r"'[^']*'|[^']", code[call.end() :]):
            depth += (token == "(") - (token == ")")
            if depth < 0:
                break
            if token == "," and depth == 0:
                arguments.append("")
            else:
                arguments[-1] += token
        yield [each.strip() for each in arguments]


def names_in(expression):
    """The fields that a Lua expression may name."""
    if expression.startswith("'model '"):
        return ["model UNIT MODEL"]
    literals = re.findall(r"'([^']*)'", re.sub(r"== '[^']*'", "", expression))
    if expression.startswith("part_field("):
        return [f"part:N:{each}" for each in literals]
    return list(map(declared_name, literals))


def lua_uses(name):
    """Each record field that a Lua file names, and whether it writes the field there."""
    code = re.sub(r"--.*", "", read_lua(name))
    for command, *rest in calls_to("redis.call", code):
        command = command.strip("'")
        if command.startswith("H") and rest[0].startswith(RECORD_KEYS):
            for expression in rest[1:][FIELD_ARGUMENTS.get(command, slice(1))]:
                yield from ((field, command in WRITES) for field in names_in(expression))
    for arguments in calls_to("begin_job", code):
        for expression in arguments[4::2]:
            yield from ((field, True) for field in names_in(expression))
    for function in ("part_field", "parts_with"):
        for _, expression in calls_to(function, code):
            yield from ((f"part:N:{each}", False) for each in names_in(expression))
    for dotted, quoted in re.findall(r"\bfields(?:\.(\w+)|\['(.+?)'\])", code):
        yield dotted or declared_name(quoted), False


def python_uses(tree):
    """The literal names that a module looks up in `record.fields`, or in a record's hash."""
    aliases = set()
    for node in ast.walk(tree):
        match node:
            case ast.Assign([ast.Name(alias)], value) if ast.unparse(value).endswith("record.fields"):
                aliases.add(alias)
            case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)):
                pairs = zip(map(ast.unparse, targets), map(ast.unparse, values), strict=False)
                aliases |= {alias for alias, value in pairs if value.endswith("record.fields")}
    for node in ast.walk(tree):
        match node:
            case ast.Call(ast.Attribute(), [key, *names]) if ast.unparse(key).startswith("keys.record("):
                yield from (name.value for name in names if isinstance(name, ast.Constant))
            case (
                ast.Subscript(source, ast.Constant(name))
                | ast.Call(ast.Attribute(source, "get"), [ast.Constant(name), *_])
                | ast.Compare(ast.Constant(name), [ast.In() | ast.NotIn()], [source])
            ):
                if ast.unparse(source).endswith("record.fields") or ast.unparse(source) in aliases:
                    yield name


def test_lua_uses_only_declared_fields():
    for name in lua_files():
        assert {field for field, _ in lua_uses(name)} - RECORD_FIELDS.keys() == set(), name


def test_each_fields_writers_are_those_that_write_it():
    writers = defaultdict(set)
    for name in lua_files():
        for field, is_written in lua_uses(name):
            if is_written:
                writers[field].add(name)
    for field in new_record(FULL_SPEC, "u")[3::2]:
        writers[field].add(NEW_RECORD)
    assert writers == {name: set(field.writers) for name, field in RECORD_FIELDS.items()}


def test_python_uses_only_declared_fields():
    used = set()
    for folder in FOLDERS:
        for path in (ROOT / folder).rglob("*.py"):
            used.update(python_uses(ast.parse(path.read_text())))
    assert {"created", "outputs", "published_before"} <= used
    assert set(map(declared_name, used)) - RECORD_FIELDS.keys() == set()


def test_record_reads_only_declared_fields():
    read = set()

    class Watched(dict):
        def __getitem__(self, name):
            read.add(name)
            return super().__getitem__(name)

        def __contains__(self, name):
            read.add(name)
            return super().__contains__(name)

        def get(self, name, default=None):
            read.add(name)
            return super().get(name, default)

    basics = {"unit": "u", "priority": "low", "state": "queued"}
    for request in ({"order": FULL_SPEC.dump()}, {"message": "{}", "step": "1", "step_task": "t"}):
        record = Record("job", Watched(basics | request))
        for name in dir(record):
            getattr(record, name)
        record.tries(0)
        record.backoffs(0)
    assert {"sent_to", "step_task", "spent"} <= read
    assert set(map(declared_name, read)) - RECORD_FIELDS.keys() == set()
