"""What the words before a number say that it is."""

from collections.abc import Sequence
from typing import Literal

from speechfleet.worker.text.redaction.numbers import Number
from speechfleet.worker.text.redaction.tokens import FILLERS, Token

Cue = Literal["card", "phone", "ssn", "iban", "other"]

_WORDS: dict[Cue, str] = {
    "card": "card cards visa mastercard amex credit debit karte kreditkarte kartennummer carte tarjeta cartão carta",
    "phone": """phone telephone mobile cell cellphone landline fax call callback dial reach
        telefon telefonnummer handynummer téléphone teléfono telefone telefono""",
    "ssn": "social ssn",
    # Models write "I ban" and "Ivan".
    "iban": "iban ban ivan",
    "other": "account order reference tracking policy invoice confirmation ticket serial booking member case",
}
CUES = {word: cue for cue, words in _WORDS.items() for word in words.split()}
#: A question and its answer may lie this many words apart.
_REACH = 15


def find_cues(tokens: Sequence[Token], numbers: Sequence[Number]) -> list[Cue | None]:
    """For each token, the nearest cue before it, until that has had its number. Only words count as distance."""
    sizes = {at: 0 for number in numbers for at in range(number.first, number.last)}
    sizes |= {number.first: len(number.digits) for number in numbers if number.form != "amount"}
    found: list[Cue | None] = []
    cue, distance, digits = None, 0, 0
    for at, token in enumerate(tokens):
        found.append(cue)
        if token.word in CUES:
            cue, distance, digits = CUES[token.word], 0, 0
        elif at in sizes:
            digits += sizes[at]
        elif token.word not in FILLERS:
            distance += 1
            if (
                distance > _REACH
                or digits >= (15 if cue in ("card", "iban") else 8)
                or token.word == "ending"
            ):
                cue = None
    return found
