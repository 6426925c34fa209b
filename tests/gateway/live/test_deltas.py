"""Deltas, which are emitted early and never retracted."""

import pytest

from speechfleet.gateway.live.deltas import Deltas


@pytest.mark.parametrize(
    ("partials", "final", "deltas"),
    [
        (
            ["I see the", "I see the sea and", "I see the sea, and you"],
            "I see the sea, and you.",
            ["I see the", " sea", ", and you."],
        ),
        (
            ["Ice cream is so good", "Ice cream is so good"],
            "Icecream is so good!",
            ["Ice cream is", " so good!"],
        ),
        (
            ["It is twenty five dollars for the"] * 2,
            "It is $25 for the hour.",
            ["It is twenty five dollars", " for the hour."],
        ),
        (["今天很好，我们去公园"] * 2, "今天很好我们去公园吃饭。", ["今天很好，我们去", "公园吃饭。"]),
        (["We a b c", "We a b c"], "", ["We a"]),
        (["Thanks for watching", "Two of them"], "Two of them.", ["Two of them."]),
    ],
)
def test_words_that_two_partial_transcripts_agree_on_are_emitted_early_and_once(partials, final, deltas):
    text = Deltas()
    assert list(filter(None, [*map(text.add_partial, partials), text.add_final(final)])) == deltas
    assert text.add_final("Next.") == " Next."
    assert text.text == "".join(deltas) + " Next."
