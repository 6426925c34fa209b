"""The services of docker-compose.yaml, moved to free ports of this machine's loopback."""

import re
from dataclasses import dataclass

import yaml

from rig import ROOT
from rig.site import free_port

FILE = ROOT / "docker-compose.yaml"
API_KEY = "key"
FLOWER_LOGIN = ("ann", "word")
_VARIABLES = {
    "REDIS_PASSWORD": "sesame",
    "API_KEYS": API_KEY,
    "FLOWER_BASIC_AUTH": ":".join(FLOWER_LOGIN),
    "HF_TOKEN": "",
}
_PORTS = {"redis": "6379", "gateway": "8470", "flower": "5555"}


@dataclass(frozen=True)
class Service:
    name: str
    command: list[str]
    environment: dict[str, str]
    health_check: list[str]
    #: Whether it mounts the volume `data`.
    has_data: bool
    port: str | None


def services():
    """The services that `docker compose up` starts, by name."""
    ports = {own: str(free_port()) for own in _PORTS.values()}
    text = re.sub(r"\$\{(\w+).*?\}", lambda found: _VARIABLES[found[1]], FILE.read_text()).replace("$$", "$")
    text = re.sub("|".join(ports), lambda found: ports[found[0]], text)
    text = text.replace("@redis:", "@127.0.0.1:").replace("0.0.0.0", "127.0.0.1")
    text = text.replace("redis-cli", f"redis-cli -p {ports[_PORTS['redis']]}")
    return {
        name: _service(name, table, ports.get(_PORTS.get(name)))
        for name, table in yaml.safe_load(text)["services"].items()
        if "profiles" not in table
    }


def _service(name, table, port):
    command = list(table["command"])
    if port:
        command += ["--port", port]
    if name == "redis":
        command += ["--bind", "127.0.0.1"]
    kind, *check = table["healthcheck"]["test"]
    health_check = check if kind == "CMD" else ["sh", "-c", *check]
    has_data = "data:/data" in table.get("volumes", ())
    return Service(name, command, table["environment"], health_check, has_data, port)
