"""Programs that the tests need, from conda-forge."""

import shutil
import subprocess
import sys

from rig import CACHE


def program(name, package):
    """The program on PATH, or else the package's, which the embedded fleet's installer fetches once."""
    prefix = CACHE / package
    if not (shutil.which(name) or (prefix / ".installed").exists()):
        installer = [sys.executable, "-P", "-m", "speechfleet.client.embedded.redis_server"]
        subprocess.run([*installer, prefix, package], check=True)
    return shutil.which(name) or prefix / "bin" / name
