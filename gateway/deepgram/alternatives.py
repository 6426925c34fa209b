"""What Deepgram's responses share: a transcript with its words, which it calls an alternative, and metadata."""

import re
import uuid
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from statistics import fmean
from typing import Any

from speechfleet.contract.results import JobWarning, Segment, Word
from speechfleet.contract.words import join_texts
from speechfleet.gateway.job_fields import IgnoredFields
from speechfleet.gateway.responses import confidence_of

#: A redaction's label, such as `[CARD]`, which keeps its brackets and its case.
_LABEL = re.compile(r"\[[A-Z_]+\]")
#: Only punctuation is listed, so that a word keeps a sign such as $ or %, and the vowel marks of Indic scripts.
_PUNCTUATION = " .,;:!?…\"'“”„‘’«»()¿¡—–。，、；：！？「」『』（）؟،।"


@dataclass(frozen=True)
class Style:
    """How words are written."""

    #: If not, the transcript is in lower case and has no punctuation, which is Deepgram's default.
    is_punctuated: bool
    #: Deepgram's number for each speaker. Without one, a word gets no `speaker`.
    speakers: Mapping[str | None, int] = field(default_factory=dict)

    def speaker_json(self, speaker: str | None) -> dict[str, int]:
        return {"speaker": self.speakers[speaker]} if speaker in self.speakers else {}

    def alternative(self, words: Sequence[Word], text: str) -> dict[str, Any]:
        listed = [self._word_json(word) for word in words]
        return {
            "transcript": text if self.is_punctuated else join_texts(word["word"] for word in listed),
            "confidence": round(fmean(map(confidence_of, words)), 3) if words else 0.0,
            "words": listed,
        }

    def whole_alternative(self, segments: Sequence[Segment]) -> dict[str, Any]:
        return self.alternative(words_in(segments), join_texts(segment.text for segment in segments))

    def _word_json(self, word: Word) -> dict[str, Any]:
        bare = word.word.strip(_PUNCTUATION) or word.word
        return {
            "word": bare if _LABEL.search(bare) else bare.lower(),
            "punctuated_word": word.word,
            "start": word.start,
            "end": word.end,
            "confidence": confidence_of(word),
            **self.speaker_json(word.speaker),
        }


def words_in(segments: Iterable[Segment]) -> list[Word]:
    """A segment whose words the model couldn't time counts as one word, so that no text is lost."""
    words = []
    for segment in segments:
        if segment.words:
            words += segment.words
        elif segment.text:
            words.append(
                Word(word=segment.text, start=segment.start, end=segment.end, speaker=segment.speaker)
            )
    return words


def current_time() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def model_json(unit: str, model: str) -> tuple[str, dict[str, str]]:
    """The UUID by which Deepgram's `metadata` names a model, and the model's description."""
    return str(uuid.uuid5(uuid.NAMESPACE_URL, model)), {"name": unit, "version": model, "arch": "speechfleet"}


def warnings_json(ignored: IgnoredFields, warnings: Iterable[JobWarning] = ()) -> dict[str, Any]:
    """The `warnings` field of a response's `metadata`, or nothing if there is none."""
    listed = [*map(_warning_json, ignored.warnings, ignored.reasons), *map(_warning_json, warnings)]
    return {"warnings": listed} if listed else {}


def _warning_json(warning: JobWarning, parameter: str = "") -> dict[str, Any]:
    details = warning.model_dump(exclude={"code"}, exclude_none=True)
    return {"parameter": parameter, "type": warning.code, **details}
