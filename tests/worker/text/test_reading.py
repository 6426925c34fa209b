"""What a voice is given to say. The tests' voice takes letters and not phonemes, so that results are legible."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rig.units import text_part
from speechfleet.contract import FleetError
from speechfleet.contract.requests import SpeakRequest
from speechfleet.worker.text.pronunciations import Lexicon
from speechfleet.worker.text.reading import Alphabet, Phonemizer
from speechfleet.worker.text.sentences import count_parts
from speechfleet.worker.text.word_times import place_words

READER = Phonemizer()
ARTICLE = """\ufeff---
title: Secret
---
# The *Title* {#top}

Read [the guide](https://example.com/a_b "tip") ![a cat](img/cat.png) or `this`[^1] (https://example.com/c).

```python
print("code")
```

    more(code)

- Milk
- [x] Tea &amp; cake

1. Mix
2. Bake

| Name | Age |
|---|---|
| Ann | 5 |

<div><script>run()</script><p>Last <b>words</b></p></div><!-- hidden -->

[ref]: https://example.com/d

[^1]: A note.
"""


def script(text, **fields):
    return text_part(SpeakRequest.parse({"text": text, **fields})).script


def said(text, locale="en-us", unit=None, **fields):
    request, found = SpeakRequest.parse({"text": text, **fields}), []
    alphabet = Alphabet(locale, str, lambda ipa: f"/{ipa}/")
    for number in range(count_parts(text_part(request).text)):
        part = text_part(request, number)
        start, readings = part.start, part.readings(Lexicon(unit or {}, request.pronunciations))
        for cut in part.cuts(start, 300, readings):
            found.append("".join(READER.read(alphabet, part.text, start, cut.at, readings).symbols))
            start = cut.at
    return found


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("A sensi-\ntive mat-\r\nter.", ["A sensitive matter."]),
        ("A well-\nknown Anglo-\nSaxon zyn\u00ad\ntriq.", ["A well-known Anglo-Saxon zyntriq."]),
        ("His ZIP code is 90210.", ["His ZIP code is nine zero two one zero."]),
        ("Your code is 482 913.", ["Your code is four eight two, nine one three."]),
        ("1984 is your login code", ["one nine eight four is your login code"]),
        (
            "Order number 1500, or #12345",
            ["Order number one five zero zero, or number one two three four five"],
        ),
        ("The code is 5000, or 250 lines", ["The code is five thousand, or two hundred and fifty lines"]),
        ("Shopping list\nMilk\nChocolate\nTea", ["Shopping list", "Milk", "Chocolate", "Tea"]),
        ("milk\r\neggs\r\nbrown bread", ["milk", "eggs", "brown bread"]),
        ("The quick brown\nfox jumps over\nthe lazy dog.", ["The quick brown fox jumps over the lazy dog."]),
        ("We had lunch with\nMaria and her brother.", ["We had lunch with Maria and her brother."]),
        (
            "Arrival\nIt was late when the last of the travellers reached\nLisbon, and they went to bed.",
            ["Arrival", "It was late when the last of the travellers reached Lisbon, and they went to bed."],
        ),
        ("R$50, R$ 5,50 or HK$1", ["fifty reais, five reais and fifty centavos or one Hong Kong dollar"]),
        ("<break/> is [text](here)", ["<break/> is (text)(here)"]),
    ],
)
def test_plain_text(text, expected):
    assert said(text) == expected


@pytest.mark.parametrize(
    ("locale", "text", "expected"),
    [
        ("es", "El 1º paga US$ 3 millones y $1", "El primero paga 3 millones de dólares y un dólar"),
        ("es", "Su código es 4829 el 03/04/2031", "Su código es 4 8 2 9 el 3 de abril de 2031"),
        ("fr-fr", "1\u202f234,56 € à 14h30 le 1er", "1234 euros 56 à 14 heures 30 le premier"),
        ("it", "La 2ª pesa 1 kg a 3,5 km", "La seconda pesa un chilogrammo a 3,5 chilometri"),
        ("pt-br", "R$50 ou R$ 1 a 30°C", "50 reais ou 1 real a 30 graus Celsius"),
        ("hi", "₹2 लाख और ५ km", "2 लाख भारतीय रुपए और 5 किलोमीटर"),
        ("de-de", "12,50 € für 10 000 Eier", "12 Euro 50 für 10000 Eier"),
    ],
)
def test_numbers_in_other_languages(locale, text, expected):
    assert said(text, locale) == [expected]


def test_markdown_is_read_as_a_person_would():
    expected = "The Title|Read the guide or this.|Milk|Tea and cake|one, Mix|two, Bake|"
    expected += "Name, Age|Ann, five|Last words|A note."
    assert said(ARTICLE, markup="markdown") == expected.split("|")
    assert list(script(ARTICLE, markup="markdown").pauses.values())[:3] == [0.8, 0.5, 0.4]
    assert said('+++\ntitle = "x"\n+++\nText', markup="markdown") == ["Text"]


def test_markdown_with_nothing_to_say_is_refused():
    with pytest.raises(FleetError, match=r"invalid_request: .*nothing to say"):
        script("    code", markup="markdown")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        pytest.param("+++" + "\n" * 900_000 + "Hi", ["+++", "Hi"], id="open front matter"),
        pytest.param("- a\n" * 100_000, ["a"] * 100_000, id="long list"),
        pytest.param("![a " * 200_000, ["![a"] * 200_000, id="open images"),
        pytest.param("<p>" + "<a " * 200_000, ["<a"] * 200_000, id="open tags"),
        pytest.param(">" * 5_000 + " deep", ["deep"], id="deep quotes"),
        pytest.param(
            "<p align=center><![logo](a.png) Hello</p>", ["<![logo](a.png)", "Hello"], id="bad HTML"
        ),
        pytest.param(
            "Up\n\n---\nkept: too\n\n---\n# A {b c}", ["Up", "kept:", "too", "A", "{b", "c}"], id="rules"
        ),
    ],
)
def test_odd_markdown_is_read_to_its_end(text, words):
    assert script(text, markup="markdown").text.split() == words


@pytest.mark.parametrize(
    ("kind", "text", "expected"),
    [
        ('"characters"', "Aba1", "A, B, A, one"),
        ('"digits"', "1984", "one nine eight four"),
        ('"cardinal"', "1984", "one thousand nine hundred and eighty-four"),
        ('"ordinal"', "3", "third"),
        ('"telephone"', "(555) 01", "five five five, zero one"),
        ('"date" format="dmy"', "03/04/2031", "April third, twenty thirty-one"),
        ('"ordinal"', "many", "many"),
    ],
)
def test_say_as(kind, text, expected):
    assert said(f"<say-as interpret-as={kind}>{text}</say-as>", markup="ssml") == [expected]


def test_ssml_sets_voices_rates_and_pauses():
    text = """<?xml version="1.0" encoding="UTF-16"?><speak xmlns="urn:x"><break time="1s"/>
        <voice name="a">Hi <sub alias="you all">Y. A</sub></voice>! <voice name="b"><prosody rate="50%">Slow
        <phoneme ph="ˈgoʊ">go</phoneme></prosody><break time="250ms"/><break strength="weak"/>on</voice></speak>"""
    read = script(text, markup="ssml")
    assert said(text, markup="ssml") == ["Hi you all!", "Slow /ɡˈoʊ/", "on"]
    assert [tuple(style) for _, style in read.styles] == [("a", 1), ("b", 0.5), ("b", 1)]
    assert (list(read.pauses.values()), read.warnings) == ([1, 0.3, 0.4], [])


def test_unknown_tag_is_warned_of_once_and_its_text_is_read():
    read = script(
        'One\n<emphasis>two</emphasis> <emphasis/><prosody pitch="low">three</prosody>', markup="ssml"
    )
    assert (read.text, [each.message.partition(" is")[0] for each in read.warnings]) == (
        "One two three",
        ["Line 2: <emphasis>", "Line 2: pitch in <prosody>"],
    )


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        ("\n<speak>\nA & B</speak>", "line 3: .*Write & as &amp;"),
        ('<speak>\n<voice name="a">b</speak>', "line 2: .*<voice> is still open"),
        ('<!DOCTYPE a [<!ENTITY x "y">]><speak>&x;</speak>', "line 1: .*entities"),
        ('<!DOCTYPE a SYSTEM "a.dtd"><speak>a &x;</speak>', "line 1: .*entities"),
        ("<s>" * 60 + "a", "nested more than 50"),
        ('a<break time="soon"/>', "500ms or 2s"),
        ('a<break time="40s"/><break time="40s"/>', "60 s in one place"),
        ('a<break time="60s"/>' * 121, "7,200 s in all"),
        ('<prosody rate="5%">a</prosody>', "from 25% to 400%"),
        ("<sub>a</sub>", "needs alias"),
        ("<speak><break/></speak>", "nothing to say"),
    ],
)
def test_broken_ssml_is_refused_with_its_line(text, fault):
    with pytest.raises(FleetError, match=f"invalid_request: .*{fault}"):
        SpeakRequest.parse({"text": text, "markup": "ssml"})


def test_pronunciations_match_whole_words_and_the_jobs_go_first():
    unit, job = (
        {"zyntriq": "old", "US": "you ess", "St. John": "sinjin"},
        {"Zyntriq": "/ˈzɪn.trɪk/", "C++": "see"},
    )
    assert said(
        "US tells us of ZYNTRIQ's zyntriqs. St. John\nwrites C++.", unit=unit, pronunciations=job
    ) == [
        "you ess tells us of /zˈɪntɹɪks/ zyntriqs.",
        "sinjin writes see.",
    ]


@pytest.mark.parametrize(
    "table", [{"a": ""}, {"a": "/b"}, {"a": "b" * 201}, dict.fromkeys(map(str, range(1001)), "a")]
)
def test_bad_pronunciations_are_refused(table):
    with pytest.raises(FleetError, match="invalid_request: pronunciations"):
        SpeakRequest.parse({"text": "a", "pronunciations": table})


def test_reading_across_a_seam_is_said_once():
    assert " ".join(said('<sub alias="x">a. B c</sub> ' * 500, markup="ssml")).split() == ["x"] * 500


@settings(derandomize=True, max_examples=150, deadline=None)
@given(
    st.lists(
        st.sampled_from([*"$€%-—.,:/ \n(º5", "12", "km", "Dr.", "R$", "code ", "😀", "word", "é"]),
        max_size=14,
    ),
    st.sampled_from(["en-us", "es", "fr-fr", "hi"]),
)
def test_any_text_has_its_own_words_in_order(bits, locale):
    text, alphabet = f"Go {''.join(bits)}", Alphabet(locale, str)

    def read(start, end):
        return READER.read(alphabet, text, start, end, [])

    symbols = read(0, len(text)).symbols
    placed = place_words(text, (0, len(text)), [], symbols, read, str)
    places = [0, *(place for each in placed for place in (each.first, each.last)), len(symbols)]
    assert (" ".join(each.word for each in placed).split(), places) == (text.split(), sorted(places))


@pytest.mark.parametrize(
    ("locale", "text", "expected"),
    [
        ("es", "Hará -7 °C, de 5-7", "Hará menos 7 grados Celsius, de 5-7"),
        ("fr-fr", "Il fait −3", "Il fait moins 3"),
        ("hi", "-7", "माइनस 7"),
        ("es", "0.125 mg", "0,125 miligramos"),
        ("es", "1.250 y 1,250,000 y 3.14159", "1250 y 1250000 y 3,14159"),
        ("es", "$1,250.50 o 1.250,50 €", "1250 dólares 50 o 1250 euros 50"),
        ("es", "$1,250", "1250 dólares"),
        ("fr-fr", "Le XVIIe siècle vers Louis XIV", "Le dix-septième siècle vers Louis 14"),
        ("es", "1,000 personas, Felipe VI e Isabel II", "1000 personas, Felipe sexto e Isabel segunda"),
        ("pt-br", "São 2.5 ml a 75 °F", "São 2,5 mililitros a 75 graus Fahrenheit"),
        ("fr-fr", "François Ier et Charles V", "François premier et Charles 5"),
    ],
)
def test_signs_separators_and_numerals_keep_their_meaning_in_other_languages(locale, text, expected):
    assert said(text, locale) == [expected]


@pytest.mark.parametrize(
    ("kind", "text", "expected"),
    [
        ("characters", "j.o_1@x", "J, dot, O, underscore, one, at, X"),
        ("characters", "3.14", "three, point, one, four"),
        ("digits", "3.14", "three point one four"),
    ],
)
def test_say_as_names_punctuation(kind, text, expected):
    assert said(f'<say-as interpret-as="{kind}">{text}</say-as>', markup="ssml") == [expected]
