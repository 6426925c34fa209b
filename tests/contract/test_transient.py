import socket
import ssl
import urllib.error

import aiohttp
import botocore.exceptions
import httpx2
import pytest
import requests

from speechfleet.contract.transient import is_transient


class TimeoutException(Exception):
    """A user's own, which only shares a name with a library's."""


@pytest.mark.parametrize(
    ("error", "passes"),
    [
        (ConnectionResetError(), True),
        (urllib.error.URLError(socket.gaierror()), True),
        (httpx2.ReadTimeout(""), True),
        (requests.ConnectTimeout(), True),
        (aiohttp.ServerDisconnectedError(), True),
        (botocore.exceptions.EndpointConnectionError(endpoint_url="s3"), True),
        (urllib.error.URLError(ssl.SSLCertVerificationError()), False),
        (aiohttp.ClientConnectorCertificateError(None, ssl.SSLCertVerificationError()), False),
        (httpx2.UnsupportedProtocol(""), False),
        (TimeoutException(), False),
    ],
    ids=lambda each: type(each).__name__,
)
def test_faults_are_told_apart_by_their_classes(error, passes):
    assert is_transient(error) == passes
