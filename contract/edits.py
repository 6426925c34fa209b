"""A person's corrections to a transcript: words and phrases, speakers' names, and whole segments."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Self, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    JsonValue,
    ValidationError,
    field_validator,
    model_validator,
)

from speechfleet.contract.errors import FleetError, explain
from speechfleet.contract.fields import AnyText
from speechfleet.contract.limits import (
    MAX_EDIT_ENTRIES,
    MAX_EDITED_CHARACTERS,
    MAX_PHRASE_CHARACTERS,
    MAX_SEGMENT_CHARACTERS,
)
from speechfleet.contract.phrases import Occurrence, PhraseFinder
from speechfleet.contract.results import (
    Diarization,
    Generation,
    JobWarning,
    Result,
    Segment,
    Transcript,
    Turn,
    Word,
)
from speechfleet.contract.rewording import Passage, Substitution, capitalized, with_text
from speechfleet.contract.words import UNSPACED, join_texts, locate

#: A phrase may run on past another speaker's segment, if its own speaker goes on within this time.
_INTERRUPTION_SECONDS = 1.0
_SENTENCE_START = re.compile(r"(^|[.!?…]\W*\s)\W*$")
_NOT_CORRECTED = JobWarning(
    code="made_before_edit", message="This step's result was made from the transcript before it was edited."
)

_Spoken = TypeVar("_Spoken", Segment, Word, Turn)
_Line = Annotated[AnyText, AfterValidator(lambda text: " ".join(text.split()))]


class Edit(BaseModel):
    """All its parts apply at once, to the transcript as it was. So two names can be swapped."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    replace: dict[_Line, _Line] = Field(default={}, max_length=MAX_EDIT_ENTRIES)
    speakers: dict[_Line, _Line] = Field(default={}, max_length=MAX_EDIT_ENTRIES)
    #: The new text of segments, by their index from 0. An empty text deletes its segment.
    segments: dict[Annotated[int, Field(ge=0)], _Line] = Field(default={}, max_length=MAX_EDIT_ENTRIES)

    @field_validator("replace", "speakers", "segments", mode="before")
    @classmethod
    def _accept_none(cls, entries: Any) -> Any:
        return {} if entries is None else entries

    @model_validator(mode="after")
    def _check_entries(self) -> Self:
        if not (self.replace or self.speakers or self.segments):
            raise ValueError("there is nothing to change; give replace, speakers or segments")
        if "" in self.replace:
            raise ValueError("replace: the old text can't be empty")
        if "" in (*self.speakers, *self.speakers.values()):
            raise ValueError("speakers: a name can't be empty")
        phrases = (*self.replace, *self.replace.values(), *self.speakers, *self.speakers.values())
        if any(len(each) > MAX_PHRASE_CHARACTERS for each in phrases):
            raise ValueError(f"a phrase or a name is over the limit of {MAX_PHRASE_CHARACTERS} characters")
        if any(len(each) > MAX_SEGMENT_CHARACTERS for each in self.segments.values()):
            raise ValueError(f"segments: a text is over the limit of {MAX_SEGMENT_CHARACTERS:,} characters")
        return self

    @classmethod
    def parse(cls, fields: Mapping[str, Any]) -> Self:
        """Raises `invalid_request`."""
        try:
            return cls.model_validate(dict(fields))
        except ValidationError as error:
            raise FleetError("invalid_request", explain(error)) from None


@dataclass(frozen=True)
class Counts:
    """How often each old phrase was found, and how many segments each old speaker had."""

    replace: Counter[str] = field(default_factory=Counter)
    speakers: Counter[str] = field(default_factory=Counter)

    def unmatched(self, edit: Edit) -> list[str]:
        phrases = [old for old in edit.replace if not self.replace[old]]
        return phrases + [old for old in edit.speakers if not self.speakers[old]]


@dataclass(frozen=True)
class Edited:
    transcript: Transcript
    counts: Counts


def apply_edit(transcript: Transcript, edit: Edit) -> Edited:
    """The corrected transcript, with its steps' results corrected too. The one given is left as it is."""
    if edit.segments and max(edit.segments) >= len(transcript.segments):
        raise FleetError(
            "invalid_request",
            f"There is no segment {max(edit.segments)}: the transcript has {len(transcript.segments)}, "
            "counted from 0.",
        )
    edited = _edit_transcript(transcript, edit)
    if edited.transcript == transcript or not transcript.then:
        return edited
    steps = [_edit_step(step, edit) for step in transcript.then]
    return Edited(edited.transcript.model_copy(update={"then": steps}), edited.counts)


class _Replacer:
    def __init__(self, replacements: Mapping[str, str], whole_text: str) -> None:
        """`whole_text` is all that it will be given, piece by piece."""
        self.counts: Counter[str] = Counter()
        self._replacements = replacements
        self._finder = PhraseFinder(replacements)
        self._room = max(0, MAX_EDITED_CHARACTERS - len(whole_text))
        self._is_all_capitals = whole_text.isupper() and " " in whole_text and not UNSPACED.search(whole_text)

    def in_segments(self, segments: Sequence[Segment]) -> Sequence[Segment | None]:
        if not self._replacements:
            return segments
        passage = Passage(segments)
        substitutions = []
        for found in self._finder.find(passage.text):
            new = self._in_case(self._replacements[found.phrase], found, passage.text)
            if new or not _is_in_compound(found, passage.text):
                self._count(found, new)
                substitutions.append(Substitution(found.start, found.end, new))
        return passage.substituted(substitutions)

    def in_text(self, text: str) -> str:
        [segment] = self.in_segments([Segment(start=0, end=0, text=text)])
        return segment.text if segment else ""

    def in_json(self, value: JsonValue) -> JsonValue:
        if isinstance(value, dict):
            return {name: self.in_json(each) for name, each in value.items()}
        if isinstance(value, list):
            return [self.in_json(each) for each in value]
        return self.in_text(value) if isinstance(value, str) else value

    def _in_case(self, new: str, found: Occurrence, text: str) -> str:
        """The new text as it was written, but with the capital that the old one had for starting a sentence."""
        if self._is_all_capitals and new.islower():
            return new.upper()
        has_gained_capital = text[found.start].isupper() and not found.phrase[0].isupper()
        starts_sentence = _SENTENCE_START.search(text[max(0, found.start - 8) : found.start])
        return capitalized(new) if has_gained_capital and starts_sentence else new

    def _count(self, found: Occurrence, new: str) -> None:
        self.counts[found.phrase] += 1
        self._room -= len(new) - (found.end - found.start)
        if self._room < 0:
            raise FleetError(
                "too_large", f"The edit would make a text of over {MAX_EDITED_CHARACTERS:,} characters."
            )


def _is_in_compound(found: Occurrence, text: str) -> bool:
    """Whether deleting the phrase would leave half a word, as deleting `uh` from `uh-huh` would."""
    sides = text[max(0, found.start - 2) : found.start][::-1], text[found.end : found.end + 2]
    return any(re.fullmatch(r"[-'’]\w", side) for side in sides)


def _edit_transcript(transcript: Transcript, edit: Edit) -> Edited:
    old = transcript.segments
    retyped = {index: with_text(old[index], text) if text else None for index, text in edit.segments.items()}
    new = [retyped.get(index, segment) for index, segment in enumerate(old)]
    replacer = _Replacer(edit.replace, " ".join(each.text for each in new if each))
    for indices in _passages(old, retyped):
        for index, segment in zip(indices, replacer.in_segments([old[at] for at in indices]), strict=True):
            new[index] = segment
    text = _text_of(new, transcript)
    counts = replacer.counts
    if text is None and retyped:
        text = join_texts(each.text.strip() for each in new if each)
    elif text is None:
        # The text has been changed by hand, or has no segments, so it is corrected on its own.
        replacer = _Replacer(edit.replace, transcript.text)
        text = replacer.in_text(transcript.text)
        counts |= replacer.counts
    segments = [_renamed(each, edit.speakers) for each in new if each]
    speakers = Counter(name for each in old if (name := _name(each.speaker)) in edit.speakers)
    return Edited(
        transcript.model_copy(update={"text": text, "segments": segments}), Counts(counts, speakers)
    )


def _passages(segments: Sequence[Segment], skipped: Mapping[int, object]) -> Iterator[list[int]]:
    """The indices of each series of segments in which one speaker goes on talking."""
    open_passages: dict[str | None, list[int]] = {}
    for index, segment in enumerate(segments):
        passage = open_passages.setdefault(segment.speaker, [])
        is_interrupted = passage and passage[-1] != index - 1
        if index in skipped or (
            is_interrupted and segment.start - segments[passage[-1]].end > _INTERRUPTION_SECONDS
        ):
            yield passage
            passage = open_passages[segment.speaker] = []
        if index not in skipped:
            passage.append(index)
    yield from open_passages.values()


def _text_of(new: Sequence[Segment | None], transcript: Transcript) -> str | None:
    """The new segments' text, spaced as the old text was. None if that was not the old segments' text."""
    if list(new) == transcript.segments and new:
        return transcript.text
    pairs = [
        (old, each) for old, each in zip(transcript.segments, new, strict=True) if old.text or each != old
    ]
    spans = locate([old.text for old, _ in pairs], transcript.text)
    if spans is None:
        return None
    ends = [0, *(last for _, last in spans)]
    return "".join(
        transcript.text[end:first] + each.text.strip()
        for (_, each), (first, _), end in zip(pairs, spans, ends, strict=False)
        if each
    ).strip()


def _name(speaker: str | None) -> str:
    return " ".join((speaker or "").split())


def _renamed(segment: Segment, names: Mapping[str, str]) -> Segment:
    if not names:
        return segment
    words = segment.words and [_with_new_name(word, names) for word in segment.words]
    return _with_new_name(segment, names).model_copy(update={"words": words})


def _with_new_name(spoken: _Spoken, names: Mapping[str, str]) -> _Spoken:
    name = names.get(_name(spoken.speaker))
    return spoken.model_copy(update={"speaker": name}) if name else spoken


def _edit_step(step: Result, edit: Edit) -> Result:
    """Words and names are corrected where a result has them as text. What can't be corrected gets a warning."""
    is_outdated = bool(edit.segments)
    match step:
        case Transcript():
            step = _edit_transcript(step, edit.model_copy(update={"segments": {}})).transcript
        case Diarization():
            return step.model_copy(
                update={"turns": [_with_new_name(each, edit.speakers) for each in step.turns]}
            )
        case Generation():
            step = _edit_answer(step, edit)
        case _:
            is_outdated = True
    if is_outdated and _NOT_CORRECTED not in step.warnings:
        return step.model_copy(update={"warnings": [*step.warnings, _NOT_CORRECTED]})
    return step


def _edit_answer(answer: Generation, edit: Edit) -> Generation:
    # A label such as `A` or `left` can't be told from an ordinary word.
    names = {old: new for old, new in edit.speakers.items() if len(old) > 1 and not old.islower()}
    replacer = _Replacer(names | edit.replace, answer.text + answer.raw_text)
    if answer.data is None:
        texts = {"text": replacer.in_text(answer.text), "raw_text": replacer.in_text(answer.raw_text)}
        return answer.model_copy(update=texts)
    data = replacer.in_json(answer.data)
    if data == answer.data:
        return answer
    text = json.dumps(data, ensure_ascii=False)
    raw_text = answer.raw_text.replace(answer.text, text)
    return answer.model_copy(update={"data": data, "text": text, "raw_text": raw_text})
