"""The FastAPI application: its routers and its middleware.

To add a route:

1. Write it on the `router` of a module in `native/`, or in the package of the protocol whose clients call it. Add a new
   module's router to `ROUTERS` below.
2. Reach the fleet through `context.py`. `client_of(request)` has only the rights of the caller's key. Look a
   job up with `find_job_id`, which answers 404 for another key's.
3. Every route needs a key, which `access.py` checks. For an admin's key, add `dependencies=ADMIN_ONLY`.
   `_UNCOUNTED_ROUTES` there exempts some paths from `requests_per_minute`, such as every GET under `/v1/jobs/`.
4. Read a body with `bodies.py`, which enforces the size limits. To fail, raise `FleetError`: `errors.py` gives each
   code its status. Pass a record or a result through `storage_urls.py` before you return it.
5. Add the route to `STATUSES` in tests/gateway/test_rights.py and to docs/gateway.md. Tests fail until it is in both.

`native/account.py` has short examples. `native/align.py` shows a route that sends a job and waits for it.
"""

from importlib.metadata import version

from fastapi import FastAPI
from starlette.routing import Route, WebSocketRoute, compile_path

from speechfleet.client.service import AsyncServiceFleet
from speechfleet.contract.settings import GatewaySettings
from speechfleet.gateway.access import AccessMiddleware
from speechfleet.gateway.access_log import AccessLogMiddleware
from speechfleet.gateway.asr import detection
from speechfleet.gateway.asr import transcription as asr
from speechfleet.gateway.deepgram import errors as deepgram_errors
from speechfleet.gateway.deepgram import prerecorded, streaming
from speechfleet.gateway.disconnects import StallMiddleware
from speechfleet.gateway.errors import Failure, add_error_handlers
from speechfleet.gateway.native import account, align, dictation, jobs, monitoring, outputs
from speechfleet.gateway.openai import chat, models, realtime, speech, transcription, voices
from speechfleet.gateway.page import routes as page
from speechfleet.gateway.status_counts import StatusCounts

ROUTERS = (
    # OpenAI's API
    transcription.router,
    speech.router,
    chat.router,
    realtime.router,
    voices.router,
    models.router,
    # Deepgram's API
    prerecorded.router,
    streaming.router,
    # whisper-asr-webservice's API
    asr.router,
    detection.router,
    # The fleet's own API
    align.router,
    dictation.router,
    jobs.router,
    outputs.router,
    account.router,
    monitoring.router,
    page.router,
)
_ERROR_FORMATS = {"/v1/listen": deepgram_errors.error_response}
WEBHOOK_FORMATS = {prerecorded.CALLBACK_FORMAT: prerecorded.callback_message}


def make_app(client: AsyncServiceFleet, settings: GatewaySettings, status_counts: StatusCounts) -> FastAPI:
    app = FastAPI(
        title="speechfleet",
        version=version("speechfleet"),
        # FastAPI's documentation pages would load scripts from other sites.
        docs_url=None,
        redoc_url=None,
        responses={"4XX": {"model": Failure}},
    )
    route_patterns = {}
    for router in ROUTERS:
        app.include_router(router)
        for route in router.routes:
            if isinstance(route, Route | WebSocketRoute):
                route_patterns[route.path] = compile_path(route.path)[0]
    app.state.status_counts = status_counts
    add_error_handlers(app, _ERROR_FORMATS)
    # The middleware that is added last sees a request first.
    app.add_middleware(StallMiddleware)
    app.add_middleware(AccessMiddleware, client=client, settings=settings)
    app.add_middleware(AccessLogMiddleware, route_patterns=route_patterns, status_counts=status_counts)
    return app
