"""Which kind of personal data each of a token classifier's labels stands for."""

import re
from typing import Any

from speechfleet.contract.errors import FleetError
from speechfleet.contract.kinds import PiiSettings

#: The usual names of labels, without their tag, separators or case. A `date` may be any date, and so is a birth date
#: only in the right context.
_KIND_BY_NAME = {
    "name": r"(private)?(per|person|patient)(name)?"
    r"|(first|middle|last|given|family|sur|full)?name(student|given|family)?",
    "address": r"(private|street|secondary|location)?address|(loc|location|gpe)|(location)?(street|city|zip)(name)?"
    r"|(zip|post|postal)code|(building|house)(num|number|no)?",
    "birth_date": r"dob|bod|dateofbirth|birth(date|day)",
    "date": r"(private)?date(time)?",
    "secret": r"secret|pass(word|code)?|pin|(creditcard)?cvv",
}


def read_labels(settings: PiiSettings, config: Any) -> dict[str, list[int]]:
    """The ids of the model's labels for each kind that it finds. Raises `load_failed` if there is none."""
    if not any(name.endswith("ForTokenClassification") for name in config.architectures or ()):
        raise FleetError("load_failed", f"{settings.model} is not a token classifier.")
    names = {number: _without_tag(label) for number, label in config.id2label.items()}
    given = {_without_tag(label): kind for label, kind in settings.labels.items()}
    listed = ", ".join(dict.fromkeys(names.values()))
    if unknown := given.keys() - set(names.values()):
        raise FleetError("load_failed", f"{settings.model} has no label {min(unknown)!r}, only {listed}.")
    ids: dict[str, list[int]] = {}
    for number, name in names.items():
        if kind := given.get(name) or _usual_kind(name):
            ids.setdefault(kind, []).append(number)
    if not ids:
        message = (
            f"No label of {settings.model} is known as personal data. Set the unit's `labels` from {listed}."
        )
        raise FleetError("load_failed", message)
    return ids


def _without_tag(label: str) -> str:
    """A label without the tag that gives a token's place in its span, such as the `B-` of `B-PER`."""
    return re.sub(r"^[BIESLU]-", "", label).lower()


def _usual_kind(name: str) -> str | None:
    letters = re.sub(r"[^a-z]", "", name)
    return next((kind for kind, pattern in _KIND_BY_NAME.items() if re.fullmatch(pattern, letters)), None)
