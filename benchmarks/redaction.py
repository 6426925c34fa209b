"""Recall and false alarms of `redact`, on made-up calls that Piper speaks over a telephone line.

make bench-redaction [ARGS="--seed 2 --calls 12 --unit asr-fast"]
"""

import argparse
import os
import random
import re
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from num2words import num2words
from stdnum import iban, luhn

from rig import media, talk
from speechfleet.client import Fleet

_LEAD_INS = {
    "card": ["My card number is", "Sure, it's", "Put it on my Visa,", "The long number on the front is"],
    "phone": ["You can call me on", "My number is", "Her mobile is", "Try the office, that's"],
    "ssn": ["My social security number is", "The social is"],
    "iban": ["The IBAN is", "Please pay into"],
    "email": ["My email is", "Send it to", "You can write to"],
    "digits": ["The order number is", "My account is"],
}
_PEOPLE = ["jane", "john dot smith", "maria underscore lopez", "peter 42", "k dot wong", "sam taylor"]
_HOSTS = ["example dot com", "gmail dot com", "riverside dot org", "post dot co dot uk"]
_GAP_SECONDS = 1.2


@dataclass(frozen=True)
class Line:
    #: The kind of value that must be redacted, or None for a harmless line.
    kind: str | None
    #: The value's digits, or the first word of an email address's host.
    secret: str
    #: The text to speak, with a pause after each phrase.
    phrases: list[str]


def _digits_as_words(digits: str, rng: random.Random) -> str:
    if len(digits) == 4 and "0" not in digits[::2] and rng.random() < 0.25:
        return f"{num2words(int(digits[:2]))}, {num2words(int(digits[2:]))}"
    zero = rng.choice(["zero", "oh"])
    words = " ".join(zero if each == "0" else num2words(int(each)) for each in digits)
    return re.sub(r"\b(\w+) \1\b", r"double \1", words) if rng.random() < 0.5 else words


def _sensitive_line(kind: str, rng: random.Random) -> Line:
    def digits(count: int) -> str:
        return "".join(rng.choices("0123456789", k=count))

    lead_in = rng.choice(_LEAD_INS[kind])
    if kind == "email":
        host = rng.choice(_HOSTS)
        return Line(kind, host.split()[0], [f"{lead_in} {rng.choice(_PEOPLE)} at {host}."])
    card = f"4{digits(14)}"
    account = digits(18)
    secret, sizes = {
        "card": (card + luhn.calc_check_digit(card), [4] * 4),
        "phone": (f"{rng.choice(['212', '415', '617'])}55501{digits(2)}", [3, 3, 4]),
        "ssn": (f"{rng.randint(100, 665)}{digits(6)}", [3, 2, 4]),
        "iban": (iban.calc_check_digits(f"DE00{account}") + account, [2, 4, 4, 4, 4, 2]),
        "digits": (digits(8), [4, 4]),
    }[kind]
    groups = [_digits_as_words(secret[sum(sizes[:at]) :][:size], rng) + "," for at, size in enumerate(sizes)]
    country = "D, E, " if kind == "iban" else ""
    groups[0] = f"{lead_in} {country}{groups[0]}"
    return Line(kind, secret, groups if rng.random() < 0.5 else [" ".join(groups)])


def _harmless_line(rng: random.Random) -> Line:
    price = f"${rng.randint(5, 4000):,}.{rng.randint(10, 99)}"
    year = rng.randint(1985, 2022)
    hour = rng.randint(1, 9)
    choices = [
        f"That comes to {price}, plus ${rng.randint(5, 60)} for delivery.",
        f"We renewed it in {year}, {year + 1}, {year + 2} and {year + 3}.",
        f"The shop is open from {hour}:30 to {hour + 2}:45, and again at 6:15.",
        f"It was sent on March {rng.randint(2, 28)}, {year}, at {hour}:20 p.m.",
        f"The house sold for ${rng.randint(200, 1900) * 1000:,} in {year}.",
        f"We have {rng.randint(101, 999)} in stock, and {rng.randint(11, 99)} more on order.",
        f"The card ending in {rng.randint(1000, 9999)} was charged {price}.",
        "You can read the terms on our website at example dot com.",
    ]
    return Line(None, "", [rng.choice(choices)])


def make_call(path: Path, rng: random.Random) -> list[tuple[Line, float, float]]:
    """Save a call with each kind once, a second card, and 7 harmless lines. Returns the lines with their times."""
    lines = [_sensitive_line(kind, rng) for kind in (*_LEAD_INS, "card")] + [
        _harmless_line(rng) for _ in range(7)
    ]
    rng.shuffle(lines)
    recordings = []
    for line in lines:
        voice = rng.choice([talk.WOMAN, talk.MAN])
        phrases = [
            np.append(talk.line(voice, each), media.silence(rng.uniform(0.3, 1.8))) for each in line.phrases
        ]
        recordings.append(np.concatenate([*phrases, media.silence(_GAP_SECONDS)]))
    call = np.concatenate(recordings)
    ends = np.cumsum([len(each) for each in recordings]) / media.RATE
    media.save(path, call + media.hiss(ends[-1], 0.003)[: len(call)], codec="pcm_mulaw", rate=8000)
    starts = [0, *ends[:-1]]
    return [
        (line, start - _GAP_SECONDS / 2, end - _GAP_SECONDS / 2)
        for line, start, end in zip(lines, starts, ends, strict=True)
    ]


def judge(line: Line, text: str) -> str:
    """A secret leaks if it has no label, or if its host or four of its digits in a row are left."""
    if not line.kind:
        return "false alarm" if "[" in text else "kept"
    for digit in range(10):
        spelt = "zero|oh" if digit == 0 else num2words(digit)
        text = re.sub(rf"(?i)\b({spelt})\b", str(digit), text)
    if line.kind == "email":
        is_visible = line.secret in text.lower()
    else:
        digits = re.sub(r"\D", "", text)
        is_visible = any(line.secret[at : at + 4] in digits for at in range(len(line.secret) - 3))
    if is_visible or "[" not in text:
        return "leaked"
    return "redacted" if f"[{line.kind.upper()}]" in text else "redacted under another label"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=2)
    parser.add_argument("--calls", type=int, default=8)
    parser.add_argument("--unit", action="append")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ |= {"SPEECHFLEET_DEVICE": "cpu"}
        rng = random.Random(options.seed)
        paths = [Path(scratch, f"{at}.wav") for at in range(options.calls)]
        calls = {path: make_call(path, rng) for path in paths}
        with Fleet() as fleet:
            for unit in options.unit or ["asr-fast", "asr-parakeet"]:
                counts: Counter[tuple[str, str]] = Counter()
                for path, lines in calls.items():
                    result = fleet.transcribe(
                        path, unit=unit, language="en", words=True, redact=[*_LEAD_INS]
                    ).result()
                    words = [word for segment in result.segments for word in segment.words or ()]
                    for line, start, end in lines:
                        text = " ".join(each.word for each in words if each.start < end and each.end > start)
                        verdict = judge(line, text)
                        counts[line.kind or "harmless", verdict] += 1
                        if verdict in ("leaked", "false alarm"):
                            print(f"  {verdict}: {' '.join(line.phrases)} -> {text}")
                for (kind, verdict), count in sorted(counts.items()):
                    print(f"{unit}, {kind}, {verdict}: {count}", flush=True)


if __name__ == "__main__":
    main()
