"""Translating Deepgram's `redact` to the fleet's categories."""

import re
from collections.abc import Iterable
from typing import get_args

from speechfleet.contract.requests import Redaction
from speechfleet.gateway.errors import invalid_request

#: The narrower categories go with `numbers`, since they also find the letters of an IBAN and give better labels.
_NUMBERS: tuple[Redaction, ...] = ("card", "phone", "iban", "ssn", "expiry", "numbers")
#: The fleet's own categories, and those of Deepgram's groups and entity types that it can find. Any other is refused.
_CATEGORIES: dict[str, tuple[Redaction, ...]] = {
    **{category: (category,) for category in get_args(Redaction)},
    "false": (),
    "pci": ("card", "expiry"),
    "pii": ("all",),
    "numbers": _NUMBERS,
    "true": _NUMBERS,
    "credit_card": ("card",),
    "credit_card_expiration": ("expiry",),
    "cvv": ("card",),
    "phone_number": ("phone",),
    "email_address": ("email",),
    "bank_account": ("iban", "digits"),
    "routing_number": ("digits",),
    "name_given": ("name",),
    "name_family": ("name",),
    "location_address": ("address",),
    "dob": ("birth_date",),
    "password": ("secret",),
}


def redaction_for(values: Iterable[str]) -> list[Redaction]:
    """The categories for the values of `redact`, each of which may be a list with commas."""
    categories: list[Redaction] = []
    for name in re.findall(r"[^\s,]+", ",".join(values).lower()):
        if name not in _CATEGORIES:
            known = ", ".join(each for each in _CATEGORIES if each != "false")
            raise invalid_request(f"redact: the fleet can't remove {name[:40]!r}. It can remove {known}.")
        categories += _CATEGORIES[name]
    return categories
