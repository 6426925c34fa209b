"""A recording's transcript as Deepgram's response, whether it is the answer to the request or goes to a callback."""

import uuid
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from pydantic import BaseModel

from speechfleet.client.formats.paragraphs import Paragraph, make_paragraphs
from speechfleet.contract.results import Segment, Transcript, Word
from speechfleet.contract.words import ends_sentence, join_texts
from speechfleet.gateway.deepgram.alternatives import Style, model_json, warnings_json, words_in
from speechfleet.gateway.job_fields import IgnoredFields


class ResponseOptions(BaseModel):
    """What a response needs beside the transcript. A job with a callback stores it, so every field has a default."""

    unit: str = ""
    created: str = ""
    #: The hash of an upload. Audio at a URL has none, since only the workers read it.
    sha256: str = ""
    is_punctuated: bool = False
    is_multichannel: bool = False
    has_speakers: bool = False
    has_paragraphs: bool = False
    reports_language: bool = False
    #: The pause that ends an utterance, or None if the response is to have no `utterances`.
    utterance_pause_seconds: float | None = None
    echoed_metadata: dict[str, Any] = {}
    ignored: IgnoredFields = IgnoredFields()
    callback_method: str = "POST"


def response_json(transcript: Transcript, job_id: str, options: ResponseOptions) -> dict[str, Any]:
    channels = _by_channel(transcript) if options.is_multichannel else [transcript.segments]
    style = Style(options.is_punctuated, _speaker_numbers(channels) if options.has_speakers else {})
    results: dict[str, Any] = {
        "channels": [_channel_json(segments, transcript.language, style, options) for segments in channels]
    }
    if options.utterance_pause_seconds is not None:
        results["utterances"] = _utterances_json(channels, style, options.utterance_pause_seconds)
    model_id, model = model_json(options.unit, transcript.model)
    metadata = {
        "transaction_key": "deprecated",
        "request_id": job_id,
        "sha256": options.sha256,
        "created": options.created,
        "duration": transcript.duration,
        "channels": len(channels),
        "models": [model_id],
        "model_info": {model_id: model},
        **options.echoed_metadata,
        **warnings_json(options.ignored, transcript.warnings),
    }
    return {"metadata": metadata, "results": results}


def _by_channel(transcript: Transcript) -> list[list[Segment]]:
    """A transcript doesn't say how many channels there were, but a second is there unless a warning says otherwise."""
    is_mono = any(warning.code == "channels_alike" for warning in transcript.warnings)
    channels: list[list[Segment]] = [[]] if is_mono else [[], []]
    for segment in transcript.segments:
        number = int((segment.speaker or "1").removeprefix("CHANNEL_"))
        channels += [[] for _ in range(number - len(channels))]
        channels[number - 1].append(segment)
    return channels


def _speaker_numbers(channels: Iterable[Sequence[Segment]]) -> dict[str | None, int]:
    speakers = dict.fromkeys(segment.speaker for segments in channels for segment in segments)
    return {speaker: number for number, speaker in enumerate(speakers)}


def _channel_json(
    segments: Sequence[Segment], language: str | None, style: Style, options: ResponseOptions
) -> dict[str, Any]:
    alternative = style.whole_alternative(segments)
    if options.has_paragraphs:
        alternative["paragraphs"] = _paragraphs_json(make_paragraphs(segments), style)
    channel: dict[str, Any] = {"alternatives": [alternative]}
    if options.reports_language and language:
        channel["detected_language"] = language
    return channel


def _paragraphs_json(paragraphs: Iterable[Paragraph], style: Style) -> dict[str, Any]:
    texts = []
    listed = []
    for paragraph in paragraphs:
        speaker = style.speaker_json(paragraph.speaker)
        texts.append(f"Speaker {speaker['speaker']}: {paragraph.text}" if speaker else paragraph.text)
        words = words_in(paragraph.segments)
        sentences = [
            {"text": _text_of(sentence), **_times_of(sentence)}
            for sentence in _split(words, lambda word, _: ends_sentence(word.word))
        ]
        listed.append({"sentences": sentences, "num_words": len(words), **_times_of(words), **speaker})
    return {"transcript": "\n" + "\n\n".join(texts), "paragraphs": listed}


def _utterances_json(
    channels: Iterable[Sequence[Segment]], style: Style, pause_seconds: float
) -> list[dict[str, Any]]:
    def are_apart(word: Word, following: Word) -> bool:
        return following.speaker != word.speaker or following.start - word.end >= pause_seconds

    utterances = [
        {
            "id": str(uuid.uuid4()),
            "channel": number,
            **_times_of(words),
            **style.speaker_json(words[0].speaker),
            **style.alternative(words, _text_of(words)),
        }
        for number, segments in enumerate(channels)
        for words in _split(words_in(segments), are_apart)
    ]
    return sorted(utterances, key=lambda utterance: utterance["start"])


def _split(words: Iterable[Word], are_apart: Callable[[Word, Word], bool]) -> list[list[Word]]:
    groups: list[list[Word]] = []
    for word in words:
        if not groups or are_apart(groups[-1][-1], word):
            groups.append([])
        groups[-1].append(word)
    return groups


def _text_of(words: Iterable[Word]) -> str:
    return join_texts(word.word for word in words)


def _times_of(words: Sequence[Word]) -> dict[str, float]:
    return {"start": words[0].start, "end": words[-1].end}
