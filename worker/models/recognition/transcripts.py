"""Joining the transcripts of a job's items into its result."""

from collections import Counter
from collections.abc import Sequence

from speechfleet.contract.languages import WITHOUT_SPACES
from speechfleet.contract.results import Transcript
from speechfleet.worker.models.recognition.items import ItemTranscript


def transcript(
    model: str, values: Sequence[ItemTranscript], language: str | None, *, translated: bool
) -> Transcript:
    """Join the items' transcripts. Unless `language` is given, the one spoken for longest is reported."""
    milliseconds: Counter[str] = Counter()
    text: list[str] = []
    spaced = False
    said = [each for value in values for each in value.said]
    if any(value.channel for value in values):
        said.sort(key=lambda each: each[0].start)
    for segment, code in said:
        if code:
            milliseconds[code] += round(1000 * (segment.end - segment.start))
        was_spaced = spaced
        spaced = translated or code not in WITHOUT_SPACES
        if text and (spaced or was_spaced):
            text.append(" ")
        text.append(segment.text)
    # Every part repeats the warnings about the job's options, so duplicates are dropped.
    warnings = {each.model_dump_json(): each for value in values for each in value.warnings}
    return Transcript(
        model=model,
        text="".join(text),
        language=language or next((code for code, _ in milliseconds.most_common(1)), None),
        duration=round(values[-1].until, 3),
        segments=[segment for segment, _ in said],
        warnings=sorted(warnings.values(), key=lambda each: each.start or 0),
    )
