"""Running all of redaction's finders on one text."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

from speechfleet.contract.requests import PII_UNIT_KINDS, Redaction
from speechfleet.worker.text.redaction.addresses import AddressFinder
from speechfleet.worker.text.redaction.codes import find_codes
from speechfleet.worker.text.redaction.cues import find_cues
from speechfleet.worker.text.redaction.dates import find_dates
from speechfleet.worker.text.redaction.digit_runs import DigitRunFinder
from speechfleet.worker.text.redaction.edges import find_fragments
from speechfleet.worker.text.redaction.emails import find_cut_name, find_emails
from speechfleet.worker.text.redaction.entities import Entity, whole_words
from speechfleet.worker.text.redaction.ibans import find_ibans
from speechfleet.worker.text.redaction.names import find_names
from speechfleet.worker.text.redaction.numbers import Number, group_numbers, read_all_numbers, read_numbers
from speechfleet.worker.text.redaction.passwords import find_passwords
from speechfleet.worker.text.redaction.proper_nouns import find_proper_nouns
from speechfleet.worker.text.redaction.tokens import HESITATIONS, ZEROS, Detection, TextToken, tokenize

#: A model's `date` is no kind of its own, and counts only where `find_dates` has a cue for it.
_KINDS: dict[str, list[Redaction]] = {"date": [], **{kind: [kind] for kind in PII_UNIT_KINDS}}
#: `numbers` takes any number that has this many digits.
_MIN_NUMBER_DIGITS = 3


def detect(
    text: str, wanted: Collection[str], language: str | None, cut_at: int | None, entities: Sequence[Entity]
) -> list[Detection]:
    """The personal data in a text. Of the detections that start together, the first has the best label.

    `cut_at` is where an utterance that was cut from longer speech begins, and `entities` are a model's findings.
    """
    tokens = tokenize(text)
    numbers = read_numbers(tokens, language)
    by_kind = defaultdict[str, list[Detection]](list)
    for entity in whole_words(text, entities):
        by_kind[entity.kind].append(Detection(entity.start, entity.end, _KINDS[entity.kind]))
    found = []
    if "birth_date" in wanted or "expiry" in wanted:
        found += [
            *find_dates(text, tokens, language, by_kind["date"], by_kind["name"]),
            *by_kind["birth_date"],
        ]
    found += _detect_by_form(text, tokens, numbers, cut_at)
    if not PII_UNIT_KINDS.isdisjoint(wanted):
        if text.isupper() and len(text.lower()) == len(text):
            # Some recognisers write only capitals, which then say nothing of names and places.
            text = text.lower()
            tokens = tokenize(text)
        found += [*find_passwords(text), *by_kind["secret"]]
        found += AddressFinder(text, tokens, numbers, language).detections(by_kind["address"])
        found += find_names(text, by_kind["name"], find_proper_nouns(text, tokens, language))
    if "numbers" in wanted:
        found += _find_any_numbers(tokens, language)
    return found


def _detect_by_form(
    text: str, tokens: Sequence[TextToken], numbers: Sequence[Number], cut_at: int | None
) -> list[Detection]:
    """Find the kinds that have a form of their own: the numbers, and email addresses."""
    cues = find_cues(tokens, numbers)
    one_line = text.replace("\n", " ")
    ibans = list(find_ibans(tokens, numbers, cues))
    emails = list(find_emails(one_line, tokens))
    numbers = _outside(ibans, numbers, tokens)
    codes = find_codes(one_line, tokens, _outside(emails, numbers, tokens), is_cut=cut_at is not None)
    found = [*ibans, *DigitRunFinder(tokens, numbers, cues).detections(), *emails, *codes]
    if cut_at is not None:
        found += find_fragments(tokens, numbers, cues, cut_at)
        found += find_cut_name(text)
    return found


def _outside(
    detections: Sequence[Detection], numbers: Sequence[Number], tokens: Sequence[TextToken]
) -> list[Number]:
    covered = {at for each in detections for at in range(each.start, each.end)}
    return [number for number in numbers if tokens[number.first].start not in covered]


def _find_any_numbers(tokens: Sequence[TextToken], language: str | None) -> Iterator[Detection]:
    numbers = read_all_numbers(tokens, language)
    for group in group_numbers(numbers, tokens, HESITATIONS | ZEROS):
        if sum(len(number.digits) for number in group) >= _MIN_NUMBER_DIGITS:
            yield Detection(tokens[group[0].first].start, tokens[group[-1].last - 1].end, ["numbers"])
