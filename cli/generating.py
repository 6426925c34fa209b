"""`generate`."""

from pathlib import Path

from speechfleet.cli.fields import Given, request_fields
from speechfleet.cli.session import Session
from speechfleet.cli.terminal import emit, given_text, tell_steps, tell_warnings
from speechfleet.contract.requests import GenerateRequest


def generate(prompt: str | None, text_file: Path | None, given: Given) -> None:
    fields, priority, detach = (
        request_fields(GenerateRequest, given),
        given["priority"].value,
        given["detach"],
    )
    as_json = given["format"] == "json"
    if fields["messages"] is None or prompt is not None or text_file:
        fields["prompt"] = given_text(prompt, text_file, "PROMPT")
    unit = GenerateRequest.parse(fields).unit or GenerateRequest.default_unit
    with Session.for_jobs(detach=detach) as session:
        job = session.generate(priority=priority, **fields)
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
        if not as_json:
            tell_steps(result, job.id, to_stdout=True)
        tell_warnings(result, unit)
