"""Parsing a Redis URL. No error quotes the URL, since it may hold a password."""

import re
from dataclasses import dataclass, field
from urllib.parse import parse_qsl, unquote, urlsplit

_FORMS = (
    "must look like redis://host:6379/0, rediss://host:6380/0, unix:///path/redis.sock "
    "or sentinel://host:26379,host2:26379/0?master_name=NAME"
)
_NOT_A_URL = "is not a URL; in a password, write /, ? and # as %2F, %3F and %23"
_PORTS = {"redis": 6379, "rediss": 6379, "sentinel": 26379, "sentinels": 26379}
_SENTINEL_OPTIONS = {"master_name", "sentinel_username", "sentinel_password"}


@dataclass(frozen=True)
class RedisAddress:
    #: The host and port of the server, or of each Sentinel. Empty for a Unix socket.
    hosts: tuple[tuple[str, int], ...]
    socket: str
    db: int
    tls: bool
    #: The name by which the Sentinels know the master. Blank if Sentinel is not used.
    master_name: str
    username: str | None = field(repr=False)
    password: str | None = field(repr=False)
    sentinel_username: str | None = field(repr=False)
    sentinel_password: str | None = field(repr=False)
    #: The URL's other query options, which are passed on to redis-py.
    options: dict[str, str] = field(repr=False)


def read_address(url: str) -> RedisAddress:
    """Parse a Redis URL. Raises ValueError, whose message is worded to follow the setting's name."""
    try:
        # Celery lists Sentinels as whole URLs, and any of them may carry the password, database or query.
        parts = [urlsplit(each) for each in re.split(r";(?=sentinels?://)", url)]
        hosts = [host for each in parts for host in each.netloc.rpartition("@")[2].split(",")]
        listed = [urlsplit(f"//{host}") for host in hosts]
        ports = [each.port for each in listed]
        query = "&".join(filter(None, (each.query.strip("&") for each in parts)))
        options = dict(parse_qsl(query, strict_parsing=True))
    except ValueError:
        raise ValueError(_NOT_A_URL) from None
    if "#" in url or any("@" in name for name in options):
        raise ValueError(_NOT_A_URL)

    scheme = parts[0].scheme
    path = max((each.path for each in parts), key=len)
    is_socket = scheme in ("unix", "redis+socket")
    is_sentinel = scheme in ("sentinel", "sentinels")
    db = options.pop("db", None) or options.pop("virtual_host", None)
    db = db or ("" if is_socket else path.removeprefix("/")) or "0"
    is_known = bool(path) if is_socket else scheme in _PORTS
    if not is_known or not re.fullmatch(r"[0-9]+", db) or any(each.scheme != scheme for each in parts):
        raise ValueError(_FORMS)
    if is_sentinel and not all(each.hostname for each in listed):
        raise ValueError(_FORMS)
    if is_sentinel and "master_name" not in options:
        raise ValueError("needs the name that the Sentinels know the master by; add ?master_name=NAME")
    if not is_sentinel and (len(listed) > 1 or _SENTINEL_OPTIONS & options.keys()):
        raise ValueError("has several hosts or a Sentinel's option, so it must start with sentinel://")
    tls = scheme in ("rediss", "sentinels")
    if not tls and any(name.startswith("ssl_") for name in options):
        raise ValueError("has an ssl_ option, so it must start with rediss:// or sentinels://")

    login = next((each for each in parts if each.username or each.password), parts[0])
    username, password = options.pop("username", None), options.pop("password", None)
    return RedisAddress(
        hosts=tuple(
            (unquote(each.hostname or "localhost"), port or _PORTS[scheme])
            for each, port in zip(listed, ports, strict=True)
            if not is_socket
        ),
        socket=unquote(path) if is_socket else "",
        db=int(db),
        tls=tls,
        master_name=options.pop("master_name", ""),
        username=unquote(login.username or "") or username,
        password=unquote(login.password or "") or password,
        sentinel_username=options.pop("sentinel_username", None),
        sentinel_password=options.pop("sentinel_password", None),
        options=options,
    )
