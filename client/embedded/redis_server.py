"""Finding a Redis server for the embedded fleet, or installing conda-forge's."""

import asyncio
import importlib.util
import shutil
import subprocess
import sys
from pathlib import Path

from filelock import FileLock

from speechfleet.contract.errors import FleetUnreachable

_PROGRAMS = ("redis-server", "valkey-server")
_ADVICE = "Install redis-server, or set redis_url."


def find_redis_server(data_dir: Path) -> str:
    if on_path := next(filter(None, map(shutil.which, _PROGRAMS)), None):
        return on_path
    prefix = data_dir / "redis-server"
    marker = prefix / ".installed"
    if not marker.exists():
        if importlib.util.find_spec("rattler") is None:
            raise FleetUnreachable(
                "unreachable",
                "No redis_url is set, and this machine can't run a fleet of its own. "
                "Set SPEECHFLEET_REDIS_URL, or install speechfleet with its `worker` extra.",
            )
        with FileLock(data_dir / "redis-server.lock"):
            if not marker.exists():
                print(
                    f"No redis-server on PATH: installing conda-forge's into {prefix}, once.", file=sys.stderr
                )
                shutil.rmtree(prefix, ignore_errors=True)
                # The conda installer, rattler, runs in a subprocess: its threads never exit, and it needs an event loop
                # of its own while the caller may already be in one.
                installer = subprocess.run(
                    [sys.executable, "-P", "-m", __name__, str(prefix), "redis-server>=7"],
                    capture_output=True,
                    text=True,
                )
                if not marker.exists():
                    reason = installer.stderr.strip().rpartition("\n")[2]
                    raise FleetUnreachable("unreachable", f"Can't install Redis: {reason} {_ADVICE}")
    return str(prefix / "bin" / "redis-server")


async def _install(prefix: Path, package: str) -> None:
    import rattler

    cache = prefix / "downloads"
    gateway = rattler.Gateway(cache_dir=cache)
    records = await rattler.solve(
        ["conda-forge"],
        [package],
        gateway=gateway,
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    await rattler.install(records, prefix, cache_dir=cache, show_progress=False)
    shutil.rmtree(cache)
    (prefix / ".installed").touch()


if __name__ == "__main__":
    asyncio.run(_install(Path(sys.argv[1]), sys.argv[2]))
