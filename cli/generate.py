"""`generate`."""

from pathlib import Path

from speechfleet.cli.fields import Arguments, request_fields
from speechfleet.cli.session import Session
from speechfleet.cli.terminal import emit, print_steps, print_warnings, text_argument
from speechfleet.contract.requests import GenerateRequest


def run_generate(prompt: str | None, text_file: Path | None, arguments: Arguments) -> None:
    fields = request_fields(GenerateRequest, arguments)
    detach = arguments["detach"]
    as_json = arguments["format"] == "json"
    if fields["messages"] is None or prompt is not None or text_file:
        fields["prompt"] = text_argument(prompt, text_file, "PROMPT")
    unit = GenerateRequest.parse(fields).unit or GenerateRequest.default_unit
    with Session.for_jobs(detach=detach) as session:
        job = session.generate(priority=arguments["priority"].value, **fields)
        if detach:
            emit(f"{job.id}\n")
            return
        session.cancel_on_exit(job)
        if not as_json:
            session.wait(job, unit, until_output=True)
            for fragment in job.stream():
                emit(fragment)
        with session.result_so_far(job, unit) as result:
            emit(result.model_dump_json() + "\n" if as_json else "\n")
            if not as_json:
                print_steps(result, job.id, to_stdout=True)
            print_warnings(result, unit)
