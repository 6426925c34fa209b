"""Cues: words such as "card" or "phone" that say what kind of number follows."""

from collections.abc import Sequence
from typing import Literal

from speechfleet.worker.text.redaction.numbers import Number
from speechfleet.worker.text.redaction.tokens import FILLERS, TextToken

NumberCue = Literal["card", "phone", "ssn", "iban", "other"]

_CUE_WORDS: dict[NumberCue, str] = {
    "card": "card cards visa mastercard amex credit debit karte kreditkarte kartennummer carte tarjeta cartão carta",
    "phone": """phone telephone mobile cell cellphone landline fax call callback dial reach
        telefon telefonnummer handynummer téléphone teléfono telefone telefono""",
    "ssn": "social ssn",
    # Recognisers write IBAN as "I ban" or "Ivan".
    "iban": "iban ban ivan",
    "other": "account order reference tracking policy invoice confirmation ticket serial booking member case",
}
CUES = {word: cue for cue, words in _CUE_WORDS.items() for word in words.split()}
#: A cue applies to a number up to this many words later, which is enough to span a question and its answer.
_MAX_CUE_DISTANCE_WORDS = 15


def find_cues(tokens: Sequence[TextToken], numbers: Sequence[Number]) -> list[NumberCue | None]:
    """The cue in force at each token. A cue expires after enough digits, or enough words that are not fillers."""
    sizes = {at: 0 for number in numbers for at in range(number.first, number.last)}
    sizes |= {number.first: len(number.digits) for number in numbers if number.form != "amount"}
    found: list[NumberCue | None] = []
    cue = None
    distance = digits = 0
    for at, token in enumerate(tokens):
        found.append(cue)
        if token.word in CUES:
            cue = CUES[token.word]
            distance = digits = 0
        elif at in sizes:
            digits += sizes[at]
        elif token.word not in FILLERS:
            distance += 1
            if (
                distance > _MAX_CUE_DISTANCE_WORDS
                or digits >= (15 if cue in ("card", "iban") else 8)
                or token.word == "ending"
            ):
                cue = None
    return found
