"""A gateway with `tls_certificate` and `tls_key`."""

import json
import re
import ssl
import sys

import pytest
import trustme
from websockets.sync.client import connect

from rig import until
from rig.site import UNITS, Site

TABLES = f"""{UNITS}
    [gateway]
    tls_certificate = "cert.pem"
    tls_key = "key.pem"
"""


@pytest.fixture
def site(tmp_path):
    authority = trustme.CA()
    issued = authority.issue_cert("127.0.0.1")
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    issued.cert_chain_pems[0].write_to_path(tmp_path / "cert.pem")
    issued.private_key_pem.write_to_path(tmp_path / "key.pem")
    with Site(tmp_path, tables=TABLES) as site:
        yield site


def started_url(site):
    return until(lambda: re.search(r"The gateway is at (https://\S+)", site.log("server")), 60)[1]


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's SO_REUSEPORT")
def test_every_process_serves_websockets_over_tls(site):
    site.start("gateway", "--processes", "2", log="server")
    url = started_url(site).replace("https", "wss") + "/v1/realtime"
    trust = ssl.create_default_context(cafile=site.folder / "ca.pem")
    for _ in range(8):
        with connect(url, ssl=trust) as live:
            assert json.loads(live.recv(30))["type"] == "session.created"


def test_client_and_doctor_reach_the_gateway_of_up_once_they_trust_its_certificate(site):
    site.start("up", log="server")
    env = {"SPEECHFLEET_GATEWAY_URL": started_url(site)}
    distrustful = site.run("doctor", env=env)
    assert distrustful.returncode == 3
    assert "SSL_CERT_FILE" in distrustful.stdout
    assert "Can't load" in site.run("doctor", env=env | {"SSL_CERT_FILE": "lost.pem"}).stderr
    env["SSL_CERT_FILE"] = str(site.folder / "ca.pem")
    assert "gateway: answers at https://" in site.run("doctor", env=env).stdout
    assert "hello" in site.run("call", "echo", '"hello"', env=env).stdout
    assert "Traceback" not in site.log("server")


@pytest.mark.parametrize(
    ("command", "key", "said"),
    [
        ("gateway", "lost.pem", "Can't read gateway.tls_key"),
        ("up", "ca.pem", "not a certificate and its private key"),
    ],
)
def test_unusable_key_is_refused_at_the_start(site, command, key, said):
    refused = site.run(command, env={"SPEECHFLEET_GATEWAY__TLS_KEY": key})
    assert refused.returncode == 2
    assert said in refused.stderr
