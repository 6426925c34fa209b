"""Requests that schemathesis generates from the gateway's OpenAPI document."""

import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_no_generated_request_gets_a_server_error(tmp_path):
    from rig.site import UNITS, Site
    from rig.units import steady_voices

    tables = f'{UNITS}[units.tts]\nmodel = "{steady_voices()}"\n'
    with Site(tmp_path, tables=tables) as site:
        site.worker("w1", "--units", "asr,tts,echo,align,diarize")
        site.gateway()
        command = [Path(sys.executable).with_name("schemathesis"), "run", f"{site.base}/openapi.json"]
        command += [
            "--checks=not_a_server_error",
            "--seed=1",
            "--max-examples=15",
            "--generation-database=none",
        ]
        command += ["--phases=coverage,fuzzing", "--request-timeout=120", "--suppress-health-check=all"]
        # /model/unload is tried last, since a generated `hold` may pause the worker for a year.
        for which in ("--exclude-path", "--include-path"):
            run = subprocess.run([*command, which, "/model/unload"], capture_output=True, text=True)
            assert run.returncode == 0, run.stdout
        assert "Traceback" not in site.log("gateway")
