"""An S3 server that takes connections and never answers."""

import socket
import subprocess
import sys

import pytest

from rig import until
from rig.site import UNITS, Site
from speechfleet.contract import JobFailed
from speechfleet.store import keys

CALLS = """
from speechfleet.contract.transient import is_transient
from speechfleet.store.files import s3, storage
s3.REQUEST_SECONDS = 0.5
files, path = storage.filesystem(url := "s3://audio/fleet/a")
for call in (
    lambda: storage.write_stored(url, [b"a"]),
    lambda: storage.read_whole(url, "", 1),
    lambda: storage.remote_size(url),
    lambda: files.find(path),
    lambda: files.rm_file(path),
    lambda: files.call_s3("list_multipart_uploads", Bucket="audio"),
):
    try:
        call()
    except Exception as error:
        print(is_transient(error) and "no answer within" in str(error))
"""


@pytest.fixture
def server():
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(60)
        yield server


def reaching(server):
    env = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.getsockname()[1]}",
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    return env | {"AWS_ACCESS_KEY_ID": "a", "AWS_SECRET_ACCESS_KEY": "b", "AWS_DEFAULT_REGION": "us-east-1"}


def test_every_call_ends_at_its_time_limit_as_a_transient_fault(server):
    printed = subprocess.check_output([sys.executable, "-c", CALLS], env=reaching(server), timeout=120)
    assert printed.split() == [b"True"] * 6


def test_child_is_replaced_while_a_deletion_hangs(tmp_path, server):
    with Site(tmp_path, 'storage_url = "s3://audio/fleet"', f"{UNITS}time_limit_seconds = 1") as site:
        site.worker(env=reaching(server))
        site.redis.zadd(keys.UPLOADS, {"s3://audio/fleet/inputs/a/a.wav": 1})
        with server.accept()[0]:
            with pytest.raises(JobFailed, match="timeout"):
                site.fleet.call("echo", {"until": "never"}).result(30)
            assert site.fleet.call("echo", 1).result(30).value == 1
            assert "Can't delete" not in site.log("w1")
        assert until(lambda: site.status_of("w1")).healthy
