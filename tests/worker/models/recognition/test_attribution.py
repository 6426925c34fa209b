import pytest

from speechfleet.contract.results import Segment, Turn, Word
from speechfleet.worker.models.recognition.attribution import Attribution

TURNS = [(0, 100, "a"), (10, 20, "b"), (200, 210, "c"), (300, 310, "d"), (305, 310.1, "e")]


@pytest.mark.parametrize(
    ("starts", "speakers"),
    [([50], "a"), ([140], "a"), ([160], "c"), ([101, 199], "ac"), ([400], "e"), ([301, 400], "dd")],
)
def test_word_gets_the_turn_around_it_or_the_nearest_however_far_that_began(starts, speakers):
    attribution = Attribution([Turn(start=start, end=end, speaker=who) for start, end, who in TURNS])
    words = [Word(word="so", start=start, end=start + 1) for start in starts]
    segment = Segment(start=starts[0], end=starts[-1] + 1, text=" ".join(["so"] * len(words)), words=words)
    assert [word.speaker for each in attribution.split(segment) for word in each.words] == list(speakers)
