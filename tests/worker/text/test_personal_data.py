"""The rules that go with a `pii` unit's model. In a marked text, the model has found what is between asterisks."""

import re

import pytest

from speechfleet.contract.results import JobWarning, Segment, Transcript, Word
from speechfleet.worker.text.redaction.entities import Entity
from speechfleet.worker.text.redaction.muting import spans_to_mute
from speechfleet.worker.text.redaction.transcripts import redact


def redacted(marked, kind="name", kinds=("all",), language="en"):
    """A line of the text is a segment."""
    entities = [
        Entity(match.start() - 2 * number, match.end() - 2 * number - 2, kind)
        for number, match in enumerate(re.finditer(r"\*.*?\*", marked))
    ]
    lines = marked.replace("*", "").splitlines()
    segments = [Segment(start=at, end=at + 1, text=line) for at, line in enumerate(lines)]
    transcript = Transcript(text=" ".join(lines), language=language, segments=segments)
    return redact(transcript, kinds, None, entities).text


@pytest.mark.parametrize(
    ("marked", "expected"),
    [
        ("It's Mar*gar*et *Thom*pson, yes.", "It's [NAME], yes."),
        ("I'm *Ann Thompson*.\nThompson's file? Yes, Ann.", "I'm [NAME]. [NAME]'s file? Yes, [NAME]."),
        (
            "Is *Thompson* in? Thomson is out, and so is thompson.",
            "Is [NAME] in? [NAME] is out, and so is [NAME].",
        ),
        ("I'm *Bill*. Will the bill come? Yes, Bill.", "I'm [NAME]. Will the bill come? Yes, [NAME]."),
        ("I'm *Will*. Will you wait? Ask Will.", "I'm [NAME]. Will you wait? Ask [NAME]."),
        ("*Mrs. Okafor* and Mrs. Li are here.", "Mrs. [NAME] and Mrs. [NAME] are here."),
        (
            "My name is Siobhán O'Neill and I rang. O'Neill, yes.",
            "My name is [NAME] and I rang. [NAME], yes.",
        ),
        ("It's *Hall*. That is H, A, double L.", "It's [NAME]. That is [NAME]."),
        ("Can you spell it?\nN-G-U-Y-E-N.\nNguyen, right.", "Can you spell it? [NAME]. [NAME], right."),
        ("Ask for Folake *Adeyemi* on Monday.", "Ask for [NAME] on Monday."),
        ("Thanks, Marisol. Call me Tuesday.", "Thanks, [NAME]. Call me Tuesday."),
        ("MY NAME IS *JOHN* AND I LIVE AT HOME JOHN", "MY NAME IS [NAME] AND I LIVE AT HOME [NAME]"),
        ("*田中*です。田中さんですね。", "[NAME]です。[NAME]さんですね。"),
    ],
)
def test_a_name_goes_whole_and_wherever_it_recurs(marked, expected):
    assert redacted(marked) == expected


@pytest.mark.parametrize(
    ("marked", "expected"),
    [
        ("I live at 42 Maple Street, Springfield, IL 62704, and I rent.", "I live at [ADDRESS], and I rent."),
        ("Flat 2, 17 Harcourt Rise.\nKettering.\nNN15 6RD.\nLovely.", "[ADDRESS]. Lovely."),
        ("It's seven oh four *West Alder* Court, apartment twelve. Fine.", "It's [ADDRESS]. Fine."),
        ("Are you still on Larkspur Drive? Yes.", "Are you still on [ADDRESS]? Yes."),
        ("It is L S eight, two Q T, I think.", "It is [ADDRESS], I think."),
        ("What's your zip code?\nIt's 62704.", "What's your zip code? It's [ADDRESS]."),
        ("It's Elmstead Gardens, hang on. Number 46.", "It's [ADDRESS], hang on. [ADDRESS]."),
        ("At 350 5th Avenue, 415-555-0132.", "At [ADDRESS], [PHONE]."),
        ("Vivo en *la calle Mayor* 12, Madrid, desde enero.", "Vivo en [ADDRESS], desde enero."),
    ],
)
def test_an_address_goes_with_its_flat_town_and_postcode(marked, expected):
    assert redacted(marked, "address") == expected


@pytest.mark.parametrize(
    ("language", "text", "expected"),
    [
        ("en", "I was born on the third of March, nineteen sixty-two.", "I was born on the [BIRTH_DATE]."),
        (
            "en",
            "Date of birth?\n03/04/1962.\nCome on May 5th.",
            "Date of birth? [BIRTH_DATE]. Come on May 5th.",
        ),
        ("en", "DOB June 9th, 1964. So June 9th.", "DOB [BIRTH_DATE]. So [BIRTH_DATE]."),
        ("en", "Birthday?\nFourth of the eleventh, eighty-three.", "Birthday? [BIRTH_DATE]."),
        ("en", "And yours?\nThe twenty-eighth of May, fifty-two.", "And yours? The [BIRTH_DATE]."),
        ("en", "Is there a code for the gate? Yes, 2580.", "Is there a code for the gate? Yes, [SECRET]."),
        ("en", "Happy birthday! My card is 4539 1488 0343 6467.", "Happy birthday! My card is [CARD]."),
        ("es", "Nací el tres de marzo de mil novecientos sesenta y dos.", "Nací el [BIRTH_DATE]."),
        ("de", "Ich bin geboren am dritten März 1962 in Köln.", "Ich bin geboren am [BIRTH_DATE] in Köln."),
        ("en", "My password is purple otter 7. Purple, otter, 7?", "My password is [SECRET]. [SECRET]?"),
        (
            "en",
            "And your memorable word?\nUm, it's marmalade.",
            "And your memorable word? Um, it's [SECRET].",
        ),
    ],
)
def test_birth_dates_and_passwords_go_without_the_model(language, text, expected):
    assert redacted(text, language=language) == expected


@pytest.mark.parametrize(
    "text",
    [
        "The parcel left on *March 3rd, 2024*, and costs $45.",
        "When can you come? March 3rd, 2027. We opened on May 4th, 1985. The error code is 4040.",
        "Ask your doctor. We open at nine. We will miss Christmas. Generally speaking, it took 5 ms. They know.",
        "It's a two hour drive, and the road is closed.",
        "My password is not working. The password was entered wrongly. Do I need a password to log in?",
        "Did you forget your password? Yes, again.",
        "We have your address. The refund is 120 dollars, and takes 5 days.",
        "Thank you, I will. My son is at school on Monday.",
    ],
)
def test_harmless_lines_stay(text):
    assert redacted(text, "date") == text.replace("*", "")


def test_only_the_kinds_that_were_asked_for_go():
    text = "I'm *Ann Lee*, of 42 Maple Street, born 1 May 1980. It expires 04/27, and cost $450."
    assert redacted(text, kinds=["name"]).count("[") == 1
    assert redacted(text, kinds=["address", "expiry"]) == (
        "I'm Ann Lee, of [ADDRESS], born 1 May 1980. It expires [EXPIRY], and cost $450."
    )
    assert redacted(text).endswith("It expires 04/27, and cost $450.")
    assert (
        redacted("Room 12 costs $450, in 1998.", kinds=["numbers"])
        == "Room 12 costs $[NUMBERS], in [NUMBERS]."
    )


def test_muting_covers_labels_their_pauses_and_speech_that_was_not_read():
    times = [("I'm", 0, 1), ("[NAME],", 1, 2), ("[Music]", 2.2, 3), ("[CARD].", 5, 9)]
    words = [Word(word=word, start=start, end=end) for word, start, end in times]
    unread = JobWarning(code="unread_speech", message="", start=9.2, end=12)
    transcript = Transcript(
        text="", segments=[Segment(start=0, end=9, text="", words=words)], warnings=[unread]
    )
    assert spans_to_mute(transcript) == [pytest.approx((0.96, 2.2)), pytest.approx((4.5, 12))]
