import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from speechfleet.worker.text.sentences import PART_CHARACTERS, count_parts, cuts, seam


def split(text, max_characters=200):
    ends = [
        cut.at
        for part in range(count_parts(text))
        for cut in cuts(text, seam(text, part).at, seam(text, part + 1), max_characters)
    ]
    return [text[start:end] for start, end in itertools.pairwise([0, *ends])]


@pytest.mark.parametrize(
    "sentences",
    [
        ["Dr. Reed of Mill St. came at 3 p.m. ", "He paid $3.50. ", '"Yes!" she said. ', "J. K. Day left?"],
        ["I live on Mill St. ", "It is nice."],
        ["John has 12. ", "Mary said no. ", "5 agreed."],
        ["1. First item.\n", "2. Second."],
        ["all lower case. ", "still two"],
        ["A heading\r\n\r\n", "A line that was\r\nwrapped."],
        ["你好。", "再见！ ", "好"],
        ["Am 3. Mai kam z. B. Anna. ", "Gut."],
    ],
)
def test_text_is_cut_at_its_sentences(sentences):
    assert split("".join(sentences)) == sentences


def test_long_sentence_is_cut_at_a_clause_and_else_between_words():
    first, second = "one two three four five six seven, ", "eight nine ten eleven twelve."
    assert split(first + second, 50) == [first, second]
    pieces = split("word " * 2000)
    assert {word for piece in pieces for word in piece.split()} == {"word"}
    assert min(map(len, pieces)) > 50


def test_cut_between_words_keeps_an_amount_together():
    for lead in range(12):
        pieces = split("go " * lead + "it cost $1.2 billion said Dr. Reed and so on " * 3, 60)
        assert all(sum(piece.count(each) for piece in pieces) == 3 for each in ("$1.2 billion", "Dr. Reed"))


BITS = st.sampled_from(
    ["word ", "End. ", ", ", "\n\n", " " * 700, "x" * 450, "." * 90, "。", "12 ", "Dr. ", "a b " * 80]
)


@settings(derandomize=True, database=None, deadline=None, max_examples=150)
@given(st.lists(BITS, min_size=1, max_size=40), st.sampled_from([180, 400]))
def test_every_character_is_in_one_piece_and_no_piece_or_part_is_too_long(bits, max_characters):
    text = "".join(bits)
    pieces = split(text, max_characters)
    assert "".join(pieces) == text
    assert all(0 < len(piece) <= max_characters for piece in pieces)
    seams = [seam(text, part).at for part in range(count_parts(text) + 1)]
    assert all(0 < end - start < 2 * PART_CHARACTERS for start, end in itertools.pairwise(seams))
