"""How a route reaches the fleet. `AccessMiddleware` gives each request a client that has only its key's rights."""

from functools import partial

from starlette.requests import HTTPConnection

from speechfleet.client.event_loop import off_loop
from speechfleet.client.service import AsyncServiceFleet, ServiceFleet
from speechfleet.contract.keys import Caller
from speechfleet.contract.settings import GatewaySettings
from speechfleet.gateway.access_log import add_log_fields
from speechfleet.store.files.input_roots import is_within, may_be_within, shared_roots
from speechfleet.store.fleet.config import FleetConfig

#: The entry of a request's ASGI scope that holds its client.
CLIENT_IN_SCOPE = "speechfleet.client"


def client_of(connection: HTTPConnection) -> AsyncServiceFleet:
    """The async client, which sees only the jobs and voices that the caller's key may see."""
    client: AsyncServiceFleet = connection.scope[CLIENT_IN_SCOPE]
    return client


def blocking_client_of(connection: HTTPConnection) -> ServiceFleet:
    """The client with the same rights, for what the async one lacks. Its methods block, so call them in `off_loop`."""
    return client_of(connection).blocking


def caller_of(connection: HTTPConnection) -> Caller:
    return blocking_client_of(connection).caller


def settings_of(connection: HTTPConnection) -> GatewaySettings:
    return blocking_client_of(connection).settings.gateway


async def fleet_config_of(connection: HTTPConnection) -> FleetConfig:
    return await off_loop(blocking_client_of(connection).transport.fleet_config)


async def input_roots_of(connection: HTTPConnection) -> tuple[list[str], str]:
    """The roots that both the workers and the caller's key may read, and the fleet's storage."""
    *roots, storage = await off_loop(blocking_client_of(connection).transport.input_roots)
    if name := caller_of(connection).name:
        roots = shared_roots(roots, settings_of(connection).keys[name].input_roots)
    return roots, storage


async def is_allowed_input(connection: HTTPConnection, url: object) -> bool:
    """A caller may name a URL within `input_roots`, but not in the fleet's storage, which has other keys' audio."""
    if not isinstance(url, str) or url.startswith(("/", "file:")):
        return False
    roots, storage = await input_roots_of(connection)
    return is_within(url, roots) and not may_be_within(url, storage)


async def find_job_id(connection: HTTPConnection, id_or_prefix: str) -> str:
    """The full id of one of the caller's jobs. Another key's job raises `UnknownJob`.

    This lookup is the ownership check, so an id from a URL must go through it or through the client's `job`.
    """
    job_id = await off_loop(partial(blocking_client_of(connection).transport.find, id_or_prefix))
    add_log_fields(connection, job_id=job_id)
    return job_id
