"""`call`."""

import json
from pathlib import Path

from speechfleet.cli.fields import Arguments, request_fields
from speechfleet.cli.session import Session
from speechfleet.cli.terminal import emit, read_input, usage_error
from speechfleet.contract.limits import MAX_PAYLOAD_FILE_BYTES
from speechfleet.contract.requests import CallRequest


def run_call(unit: str, text: str, arguments: Arguments) -> None:
    then = request_fields(CallRequest, arguments)["then"]
    detach = arguments["detach"]
    try:
        payload = json.loads(read_input(Path("-"), MAX_PAYLOAD_FILE_BYTES) if text == "-" else text)
    except (ValueError, RecursionError) as error:
        raise usage_error(
            f"""The payload is not JSON: {error}. Text needs its quotes, as in '"hello"'."""
        ) from None
    CallRequest.parse({"unit": unit, "payload": payload, "then": then})  # Fails before a fleet is started.
    with Session.for_jobs(detach=detach) as session:
        job = session.call(unit, payload, then=then, priority=arguments["priority"].value)
        if detach:
            emit(f"{job.id}\n")
        else:
            session.cancel_on_exit(job)
            with session.result_so_far(job, unit) as result:
                emit(result.model_dump_json() + "\n")
