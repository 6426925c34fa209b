"""A program that checks a voice's reference recording. It reads a `VoiceCheck` on stdin, and prints the result."""

import sys
from dataclasses import replace

from speechfleet.contract.errors import FleetError
from speechfleet.scheduler.voice_check import CheckResult, VoiceCheck
from speechfleet.worker.jobs.inputs import AudioInput


def run_check(check: VoiceCheck) -> CheckResult:
    from speechfleet.worker.audio.reference import check_reference

    try:
        with AudioInput(check.url, [check.storage_url]).open() as source:
            return CheckResult(seconds=check_reference(replace(source, name=check.name)))
    except FleetError as error:
        return CheckResult(code=error.code, message=error.message)


if __name__ == "__main__":
    request = VoiceCheck.model_validate_json(sys.stdin.buffer.read())
    print(run_check(request).model_dump_json(ensure_ascii=True))
