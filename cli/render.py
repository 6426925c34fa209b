"""`render`."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from pydantic import ValidationError

from speechfleet.cli.outputs import ResultWriter
from speechfleet.cli.terminal import exit_status, read_input, say, usage_error
from speechfleet.client.formats.rendering import speech_as_transcript
from speechfleet.contract.errors import FleetError, explain
from speechfleet.contract.limits import MAX_TRANSCRIPT_FILE_BYTES
from speechfleet.contract.results import Diarization, Speech, Transcript


def render_files(paths: Sequence[Path], writer: ResultWriter) -> int:
    """Returns the exit status. A file that fails doesn't stop the others."""
    if "rttm" in writer.formats and set(writer.formats) != {"rttm"}:
        raise usage_error("rttm is made from a diarization, and the other formats from a transcript.")
    status = 0
    names = list(dict.fromkeys(map(str, paths)))
    for name, stem in zip(names, writer.plan(names), strict=True):
        try:
            writer.write(_read_result(Path(name), writer.formats[0]), name, stem, titled=len(names) > 1)
        except FleetError as error:
            say(f"Error: {error}")
            status = max(status, exit_status(error))
    return status


def _read_result(path: Path, format: str) -> Transcript | Diarization:
    """RTTM needs a diarization. Other formats need a transcript, or a speech result that has word times."""
    text = read_input(path, MAX_TRANSCRIPT_FILE_BYTES)
    needs_turns = format == "rttm"
    try:
        return Diarization.model_validate_json(text) if needs_turns else Transcript.model_validate_json(text)
    except ValidationError as error:
        if not needs_turns:
            with suppress(ValidationError):
                speech = Speech.model_validate_json(text)
                if speech.segments:
                    return speech_as_transcript(speech)
        expected = "a diarization" if needs_turns else "a transcript"
        raise usage_error(
            f"{path} is not {expected}, as `--format json` writes it for one input: {explain(error)}"
        ) from None
