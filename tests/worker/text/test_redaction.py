import itertools
import random
import re

import pytest

from speechfleet.contract.results import Segment, Transcript, Word
from speechfleet.worker.text.redaction.transcripts import redact


def transcript(*lines, language="en", words=True):
    """Build a transcript in which every word takes a second. A line is a text, or a speaker and a text."""
    clock, segments = itertools.count(), []
    for speaker, text in (each if isinstance(each, tuple) else (None, each) for each in lines):
        own = [Word(word=word, start=at, end=at + 1) for word, at in zip(text.split(), clock, strict=False)]
        segments.append(
            Segment(start=own[0].start, end=own[-1].end, text=text, speaker=speaker, words=own * words)
        )
    return Transcript(text=" ".join(each.text for each in segments), language=language, segments=segments)


def redacted(text, *kinds, language="en"):
    return redact(transcript(text, language=language), kinds or ["all"]).text


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("It is 4111-1111-1111-1111.", "It is [CARD]."),
        ("It is 4,532,015,112,830,366, thanks.", "It is [CARD], thanks."),
        ("4111 1111 1111 1112, and that was $49.99", "[CARD], and that was $49.99"),
        ("5500 0000 2019 2024 is the one", "[CARD] is the one"),
        ("four five three two oh one five one one two eight three oh three double six.", "[CARD]."),
        ("forty five thirty two, uh, zero one five one, twelve eighty three, triple 3 6.", "[CARD]."),
        ("four five three to zero one five won one too ate three zero three six six", "[CARD]"),
        ("4532 0151 bun 283 0366", "[CARD]"),
        (
            "4532, okay, 0151, got it, 1283, and then 0366",
            "[CARD], okay, [CARD], got it, [CARD], and then [CARD]",
        ),
        (
            "My card is 4532 0151 where are my glasses 1283 0366",
            "My card is [CARD] where are my glasses [CARD]",
        ),
        ("My Amex is 3782 822463 10005, security code 1234.", "My Amex is [CARD], security code [CARD]."),
        ("Call (415) 555-0132 or 415.555.0199.", "Call [PHONE] or [PHONE]."),
        ("It's +44 20 7946 0958.", "It's [PHONE]."),
        ("oh seven seven double oh nine hundred four six one", "[PHONE]"),
        ("My mobile is 555-2019.", "My mobile is [PHONE]."),
        (
            "My card is 4539 1488 0343 $6467. It was $45.50 in 1998.",
            "My card is [CARD]. It was $45.50 in 1998.",
        ),
        ("4539, $1488, $0343, 6467, for $250", "[CARD], for $250"),
        ("My card is $4539, $1488, $343, $6467.", "My card is $[CARD]."),
        ("4111 1111 1111 1111, $250", "[CARD], $250"),
        ("Call me on 415 555 $0176", "Call me on [PHONE]"),
        ("123-45-6789", "[SSN]"),
        ("It is $566-64-3010.", "It is $[SSN]."),
        ("My social is $566,643,010.", "My social is $[SSN]."),
        ("The order number is 1534. 1905", "The order number is [DIGITS]"),
        ("My social is one two three four five six seven eight nine.", "My social is [SSN]."),
        ("Pay DE89 3704 0044 0532 0130 00 by Friday.", "Pay [IBAN] by Friday."),
        ("Use G B 82 West 1234 5698 7654 32. I think so.", "Use [IBAN]. I think so."),
        ("NL91ABNA0417164300", "[IBAN]"),
        ("The order number is 48213377.", "The order number is [DIGITS]."),
        ("Write to jane.doe+x@example.co.uk.", "Write to [EMAIL]."),
        ("It's jane at example dot com, thanks.", "It's [EMAIL], thanks."),
        ("My email is Jane Doe at Example.com.", "My email is [EMAIL]."),
        ("That is j, a, n, e underscore 84 at river side dot co dot uk", "That is [EMAIL]"),
        ("Use jane at gmail please", "Use [EMAIL] please"),
        ("My email is janeatexample.com.", "My email is [EMAIL]."),
        ("番号は4111の1111の1111の1111です。", "番号は[CARD]です。"),
    ],
)
def test_each_kind_is_found_as_it_is_said(text, expected):
    assert redacted(text) == expected


@pytest.mark.parametrize(
    "text",
    [
        "It cost $1,250,000.50, or 1,100,000 euros, plus $19.99, $24.99 and $104.50.",
        "Two hundred fifty thousand three hundred and twelve dollars and fifty cents.",
        "Es kostet 250 € 300 € oder 450 €.",
        "The bids were $250, $300, $450 and $1200.",
        "In 2019, 2020, 2021 and 2022, and from 1998-2004.",
        "In nineteen ninety nine, two thousand and one, twenty twenty and twenty twenty one.",
        "We call from 10:30 to 11:45, at 9.15 and on 03/15/2024.",
        "Use the card from seven thirty to nine forty-five and again at six fifteen.",
        "On March 15, 2024, 25 people came, from 150 to 250 of them twice.",
        "The card ending in 1234 expires in 2027.",
        "Visit us at example.com, or look at www.example.org. We met at home. Come along.",
        "Pin it on the back of the bus, by seat 142.",
        "One, two, three, go. Room 4012, gate 15.",
    ],
)
def test_prices_years_and_times_stay(text):
    assert redacted(text) == text


def test_numbers_are_read_in_the_transcripts_language():
    said = "vier fünf drei zwo null eins fünf eins zwölf dreiundachtzig null drei sechs sechs"
    assert redacted(f"Die Nummer ist {said}.", language="de") == "Die Nummer ist [CARD]."


@pytest.mark.parametrize(
    ("language", "lead_in", "number"),
    [
        ("es", "Mi número de teléfono es", "setecientos once, doscientos treinta, ochocientos cuatro"),
        ("en", "My phone is", "seiscientos doce, trescientos cuarenta y cinco, ochocientos"),
        ("en", "My phone is", "seven hundred, two hundred thirty, eight hundred and four"),
        ("fr", "Mon téléphone est le", "zéro six, septante-trois, quatre-vingt-dix-neuf, douze, zéro un"),
        ("de", "Meine Telefonnummer ist", "null dreißig, viertausendfünfhundertneun, achthundertzwölf"),
        ("it", "Il mio telefono è", "trecentoquaranta, settecentoundici, duecentotrenta"),
        ("pt", "O meu telefone é", "novecentos e doze, trezentos e quarenta e cinco, seiscentos e um"),
        ("hi", "मेरा नंबर", "नौ आठ सात छह पांच चार तीन दो एक शून्य"),
        ("el", "Τηλέφωνο", "διακόσια δέκα, τριακόσια σαράντα πέντε, εξήντα επτά, ογδόντα εννέα"),
        ("ru", "Мой номер", "девятьсот шестнадцать, сто двадцать три, сорок пять, шестьдесят семь"),
    ],
)
def test_groups_that_are_said_as_whole_numbers_are_read(language, lead_in, number):
    assert redacted(f"{lead_in} {number}.", language=language) == f"{lead_in} [PHONE]."


def test_amounts_and_years_in_other_languages_stay():
    text = "Costó doscientos cincuenta mil trescientos doce euros en dos mil veinticuatro."
    assert redacted(text, language="es") == text


@pytest.mark.parametrize(
    "marked",
    [
        "What is the security code on your card? Sure, give me a second. It's <four eight two|CARD>.",
        "Could you read me the numbers on the signature strip? Sure, <551|CARD>.",
        "What's the code on your card? It's <7 3 1|CARD>.",
        "I need the security code and the expiry date. <482|CARD> and April 27.",
        "I need your personal identification number. <7741|SECRET>.",
        "And the CVV? Hang on, I left it in the other room, I will go and get it. Okay, <4, 8, 2|CARD>.",
        "Read me the three digits on the back. <Four eighty-two|CARD>. I have <482|CARD>, thank you.",
        "What is the C.V.C.? It's $<4.82|CARD>.",
        "Security code? <For 82|CARD>.",
        "<482|CARD> is the security code.",
        "¿Y el código de seguridad? Un momento. <Cuatro ocho dos|CARD>.",
        "What is your PIN? One moment please. It is <1985|SECRET>.",
        "My PIN is <4821|SECRET>. <Jane at example dot com|EMAIL> is my address.",
        "My pen is <4729|SECRET>.",
        "My PIN is <4 8 2 1|SECRET>, <jane@example.com|EMAIL>.",
        "My PIN is <4821|SECRET> and my email is <jane 1985 at example dot com|EMAIL>.",
        "The PIN is <4821|SECRET>. The card ending in 6467 was charged $120 on March 4, 1985.",
        "My card is <4539 1488 0343 6467|CARD>. Expiry date. March 2027. Opened on March 4, 1985.",
        "Card <4539 1488 0343|CARD>. Expiry date. <6467|CARD>. March 4, 1985, and the three digits on the back.",
    ],
)
def test_codes_go_and_the_words_around_numbers_stay(marked):
    said = re.sub(r"<(.*?)\|\w+>", r"\1", marked)
    assert redacted(said) == re.sub(r"<.*?\|(\w+)>", r"[\1]", marked)


def test_code_is_found_in_a_segment_that_starts_before_the_other_channels_question():
    segments = [
        Segment(start=0, end=9, text="Hello. Let me see, I have it here somewhere. 482.", speaker="Caller"),
        Segment(start=2, end=4, text="What is the security code?", speaker="Agent"),
    ]
    result = redact(Transcript(text="", segments=segments), ["card"])
    assert result.segments[0].text == "Hello. Let me see, I have it here somewhere. [CARD]."


def live(*utterances, kinds=("all",)):
    """Redact each utterance alone, given the redacted text before it."""
    texts = []
    for utterance in utterances:
        texts.append(redact(transcript(utterance), kinds, " ".join(texts)).text)
    return texts


@pytest.mark.parametrize("kinds", [["all"], ["card"]])
def test_no_group_of_a_card_gets_through_live_wherever_it_is_cut(kinds):
    dice, names = random.Random(2), "zero one two three four five six seven eight nine"
    for _ in range(300):
        digits = dice.choices("0123456789", k=16)
        cuts = [0, *sorted(dice.sample(range(2, 16), dice.randint(1, 7))), 16]
        groups = [
            dice.choice(["".join(group), " ".join(names.split()[int(each)] for each in group)])
            for group in (digits[start:end] for start, end in itertools.pairwise(cuts))
        ]
        said = [f"{dice.choice(['', '', 'And then ', 'Um, '])}{group}." for group in groups]
        said[0] = dice.choice(["My card number is ", "Sure, it's ", ""]) + said[0]
        said[-1] += dice.choice(["", " Did you get that?"])
        assert not re.search(rf"\d|{names.replace(' ', '|')}", " ".join(live(*said, kinds=kinds))), said


def test_live_cue_carries_over_to_later_utterances():
    assert live("My PIN,", "let me think.", "It's 48", "21 I believe.")[2:] == [
        "It's [SECRET]",
        "[SECRET] I believe.",
    ]
    assert live("My card is 4539", "$14.88", "where are my glasses", "I think 0343 comes next")[1:] == [
        "$[CARD]",
        "where are my glasses",
        "I think [CARD] comes next",
    ]


@pytest.mark.parametrize(
    "said",
    [
        ["My email is jane", "at example.com"],
        ["What's your email address?", "Jane Doe", "at example dot com."],
        ["And your email, please?", "Sure, it's jane", "at example.com"],
        ["It's jane dot doe at", "example dot com."],
    ],
)
def test_live_email_loses_its_name_when_it_is_cut_before_its_domain(said):
    assert not re.search("jane|doe|example", " ".join(live(*said)).lower())


def test_live_talk_of_email_stays():
    said = ["I sent the email yesterday.", "Did you get my email?", "Not yet.", "I am at"]
    assert live(*said) == said


def test_live_numbers_that_are_no_fragments_stay():
    said = ["Two.", "It costs $45.", "I moved in 1998.", "I have 3 cats.", "I am 45.", "On March 4, 1985."]
    assert live(*said) == said


def test_only_the_kinds_asked_for_go():
    parts = ["Card 4111 1111 1111 1111", "phone 415 555 0132", "social 123-45-6789", "a@example.com"]
    text = ", ".join([*parts, "DE89 3704 0044 0532 0130 00"])
    for kind in ("card", "phone", "ssn", "email", "iban"):
        assert re.findall(r"\[(\w+)", redacted(text, kind)) == [kind.upper()]
    assert (
        redacted(text, "digits") == "Card [DIGITS], phone [DIGITS], social [DIGITS], a@example.com, [DIGITS]"
    )


@pytest.mark.parametrize("words", [True, False])
def test_number_across_segments_is_one_label_with_all_its_time(words):
    result = redact(transcript("It is 4532.", "0151, 1283.", "0366, thanks.", "Bye.", words=words), ["card"])
    assert [(each.start, each.end, each.text) for each in result.segments] == [
        (0, 7, "It is [CARD], thanks."),
        (7, 8, "Bye."),
    ]
    timed = [(each.word, each.start, each.end) for each in result.segments[0].words]
    assert timed == [("It", 0, 1), ("is", 1, 2), ("[CARD],", 2, 6), ("thanks.", 6, 7)] * words


def test_other_speaker_may_say_anything_in_between():
    aside = ("Bo", "Take your time, the line is rather poor today, and we are in no hurry at all.")
    result = redact(transcript(("Ann", "4532 0151"), aside, ("Ann", "1283 0366")), ["card"])
    assert [each.text for each in result.segments] == ["[CARD]", aside[1], "[CARD]"]


def test_no_card_gets_through_with_a_digit_misrecognised_and_cuts_anywhere():
    dice, names = random.Random(1), "zero one two three four five six seven eight nine"
    for _ in range(500):
        digits = dice.choices("0123456789", k=16)
        said = [names.split()[int(each)] for each in digits] if dice.random() < 0.5 else digits
        said[dice.randrange(16)] = dice.choice(["", "7", "7 7", "bun", "for", "oh"])
        if said is digits and dice.random() < 0.7:
            said = [
                "".join(each if each.isdigit() else f" {each} " for each in said[at : at + 4])
                for at in (0, 4, 8, 12)
            ]
        words = ["Sure,", *" ".join(said).split(), "thanks."]
        cuts = [0, *sorted(dice.sample(range(1, len(words)), 2)), len(words)]
        result = redact(transcript(*(" ".join(words[a:b]) for a, b in itertools.pairwise(cuts))), ["card"])
        left = re.findall(rf"\d|{names.replace(' ', '|')}", result.text)
        assert (len(left) <= 1, "[CARD]" in result.text) == (True, True), words
        assert " ".join(word.word for each in result.segments for word in each.words) == result.text


@pytest.mark.parametrize(
    "piece", ["at a ", "1 ", "one and ", "a.", "email ", "DE 1 ", "double ", "@", "hundred 1 "]
)
def test_long_strange_text_is_searched_to_its_end(piece):
    assert redacted(piece * 5000 + " Then, card 4111 1111 1111 1111.").endswith("card [CARD].")
