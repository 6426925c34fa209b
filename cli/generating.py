"""`generate`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from speechfleet.cli.session import Session
from speechfleet.cli.terminal import emit, read_input, tell_warnings, usage_error
from speechfleet.contract.limits import MAX_TEXT_CHARACTERS
from speechfleet.contract.requests import GenerateRequest


def generate(
    prompt: str | None,
    text_file: Path | None,
    fields: Mapping[str, Any],
    priority: Any,
    *,
    as_json: bool,
    detach: bool,
) -> None:
    if (prompt is None) == (text_file is None):
        raise usage_error("Give either a PROMPT or --text-file.")
    if prompt is None or prompt == "-":
        prompt = read_input(text_file or Path("-"), MAX_TEXT_CHARACTERS)
    unit = GenerateRequest.parse({"prompt": prompt, **fields}).unit or GenerateRequest.default_unit
    with Session.for_jobs(detach=detach) as session:
        job = session.generate(prompt, priority=priority, **fields)
        if detach:
            emit(f"{job.id}\n")
            return
        session.own(job)
        if not as_json:
            session.wait(job, unit, until_begun=True)
            for fragment in job.stream():
                emit(fragment)
        result = session.wait(job, unit)
        emit(result.model_dump_json() + "\n" if as_json else "\n")
        tell_warnings(result, unit)
