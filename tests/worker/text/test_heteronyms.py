"""English words with two pronunciations, in Kokoro's phonemes."""

from functools import partial

import pytest

from speechfleet.worker.models.kokoro import phonemes
from speechfleet.worker.text.reading import Alphabet, Phonemizer

ALPHABET = Alphabet("en-us", partial(phonemes.from_text, "en-us"), partial(phonemes.from_ipa, "en-us"))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("We are now live.", ["lˈIv"]),
        ("Where do you live? Are we live?", ["lˈɪv", "lˈIv"]),
        ("He lives here and saves lives.", ["lˈɪvz", "lˈIvz"]),
        ("Please close the door, it is very close.", ["klˈOz", "klˈOs"]),
        ("Record a message for the record.", ["ɹᵻkˈɔɹd", "ɹˈɛkəɹd"]),
        ("It is made of lead, and they lead the market.", ["lˈɛd", "lˈid"]),
        ("She has read it. Can she read?", ["ɹˈɛd", "ɹˈid"]),
        ("I read it yesterday, as I read every day.", ["ɹˈɛd", "ɹˈid"]),
        ("My parents live nearby, and the stores close at nine.", ["lˈɪv", "klˈOz"]),
        ("I agree, and I'm glad of the idea.", ["ˌI", "ˌIm", "Idˈiə"]),
        ("Plan A is a plan.", ["ˈA", "ɐ"]),
    ],
)
def test_context_chooses_the_pronunciation(text, expected):
    symbols = Phonemizer().read(ALPHABET, text, 0, len(text), []).symbols
    spoken = [word.strip(".,?") for word in "".join(symbols).split()]
    assert [word for word in spoken if word in expected] == expected
