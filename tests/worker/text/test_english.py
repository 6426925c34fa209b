import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from speechfleet.worker.text.english import say_in_english
from speechfleet.worker.text.letters import pronounceable, tidy

READINGS = """
$3,410.75 | three thousand four hundred and ten dollars and seventy-five cents
$1.2 billion | one point two billion dollars
$1, $0.01, £0.50, $5.00 | one dollar, one cent, fifty pence, five dollars
$3M or $5-10 or -$40 | three million dollars or five to ten dollars or minus forty dollars
20 EUR, 5 €, ¥1,200 | twenty euros, five euros, one thousand two hundred yen
a $5 bill, $9.99/month | a five dollar bill, nine dollars and ninety-nine cents per month
2031-07-09 | July ninth, twenty thirty-one
2031-07-09T14:30:00Z | July ninth, twenty thirty-one, at fourteen thirty UTC
3/4/2005 and 25.12.1999 | March fourth, two thousand and five and December twenty-fifth, nineteen ninety-nine
Sept. 3 to July 4th, 1905 | September third to July fourth, nineteen oh five
on 9 Jul 2031 | on the ninth of July, twenty thirty-one
the 1990s and the '80s | the nineteen nineties and the eighties
1939-45 | nineteen thirty-nine to forty-five
3:05 p.m. or 12 am or 10.30am | three oh five PM or twelve AM or ten thirty AM
9:00-17:30, 9-5 pm | nine o'clock to seventeen thirty, nine to five PM
45%, 5-10%, -3.5% | forty-five percent, five to ten percent, minus three point five percent
21st 2nd 103rd | twenty-first second one hundred and third
-7°C | minus seven degrees Celsius
from −5 to -10 ℃, 1 °F | from minus five to minus ten degrees Celsius, one degree Fahrenheit
1 kg, 12km, 100 km/h, 5 µg | one kilogram, twelve kilometers, one hundred kilometers per hour, five micrograms
a 10-km run, 10 m², 6 ft | a ten kilometer run, ten square meters, six feet
1½ tsp, 3/4, 10² | one and one half teaspoons, three quarters, ten squared
5'11" | five foot eleven
3.14, .5, 007, 1,000,000 | three point one four, point five, zero zero seven, one million
555-010-4567 | five five five, zero one zero, four five six seven
MP3 v1.2.3 | MP three v one point two point three
Dr. Reed of Mill St. | Doctor Reed of Mill Street.
Visit St. Louis or 12 Elm Dr. today | Visit Saint Louis or twelve Elm Drive today
Mr. J. K. Smith Jr. vs. Mrs Day, etc. | Mister J K Smith Junior versus Missus Day, et cetera.
No. 5, e.g. R&D | number five, for example R and D
Henry VIII, Chapter IV, the part I like | Henry the eighth, Chapter four, the part I like
**Bold** _claims_ | Bold claims
She sat. No, I am in. | She sat. No, I am in.
from $900 to $1.2 million | from nine hundred dollars to one point two million dollars
$5m-$10m, 20°C-25°C | five million dollars to ten million dollars, twenty degrees Celsius to twenty-five degrees Celsius
a $3.50 coffee, €3,50 | a three dollar and fifty cent coffee, three euros and fifty cents
Call Dr. van Dyke or Dr. Özil | Call Doctor van Dyke or Doctor Özil
Turn on Main St. Drive north | Turn on Main Street Drive north
On Monday Dr. Reed saw Mount St. Helens | On Monday Doctor Reed saw Mount Saint Helens
512-1024 MB | five hundred and twelve to one thousand and twenty-four megabytes
Call 911 or phone 867-5309 | Call nine one one or phone eight six seven, five three zero nine
3 * 4 != 10 - 5 = 5 | three times four does not equal ten minus five equals five
10⁶ or 10⁻³ | ten to the power of six or ten to the power of minus three
In May 3 million left, in March 20 came | In May three million left, in March twenty came
3-5 May, July 4th-6th | the third to fifth of May, July fourth to sixth
World War I was, Henry V, Rocky II, Give IV fluids | World War one was, Henry the fifth, Rocky two, Give IV fluids
Wait 30s in her 30s | Wait thirty seconds in her thirties
2bn or 5M or 1 000 000 or 10,00,000 | two billion or five million or one million or one million
9.8 m/s² | nine point eight meters per second squared
2031-07-09T10:15:00-05:00 | July ninth, twenty thirty-one, at ten fifteen UTC minus five
€1.234,56 | one thousand two hundred and thirty-four euros and fifty-six cents
1-1/2 cups, 5<6, 7>2 | one and one half cups, five less than six, seven more than two
v1.05.2 | v one point zero five point two
FIG. 2, fıg. 2 | figure two, fıg. two
bob@example.com | bob at example dot com
"""


def said(text, **options):
    return say_in_english(pronounceable(tidy(text), "en")[0], **options)


@pytest.mark.parametrize("row", READINGS.strip().splitlines())
def test_text_is_read_as_a_person_would(row):
    written, spoken = row.split(" | ")
    assert said(written) == spoken


def test_voices_country_decides_an_ambiguous_date():
    assert said("3/4/2031", day_first=True) == "April third, twenty thirty-one"


@settings(derandomize=True, database=None, deadline=None, max_examples=500)
@given(
    st.lists(
        st.sampled_from([*"0019$€%°-–/:., 'sm½²٣", "St", "May ", "pm", "th", "km", "2031", "XL", "9" * 30])
    )
)
def test_no_digit_is_left_and_nothing_raises(bits):
    assert not re.search(r"\d", said("".join(bits)))


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(st.text())
def test_any_text_comes_out_printable_and_without_phoneme_brackets(text):
    assert (spoken := said(text)).isprintable()
    assert "[" not in spoken


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(
    st.lists(st.sampled_from([*"019$%-/:.,'^*#", " pear ", " plum ", "St ", "Dr. ", "No. ", "May ", "call "]))
)
def test_plain_words_are_neither_lost_nor_invented(bits):
    assert re.findall("pear|plum", said(text := "".join(bits))) == re.findall("pear|plum", text)


def test_word_of_any_length_is_read_whole_in_linear_time():
    assert said("$" + "9" * 5000 + ".50").count("nine") == 5000
    assert said("a-" * 25_000).count("a") == 25_000


@pytest.mark.parametrize(
    ("text", "language", "spoken", "strange"),
    [
        ("Hi Привет 你好 😀", "en", "Hi Privet NiHao", "Привет你好😀"),
        ("Hi Привет", "ru", "Hi Привет", ""),
        ("Nguyễn's café", "en", "Nguyen's café", ""),
        ("soft\u00adhyphen\0ﬁne Ｆｕｌｌ cafe\u0301", "en", "softhyphen fine Full café", ""),
    ],
)
def test_letters_that_a_voice_lacks_are_replaced_and_reported(text, language, spoken, strange):
    assert pronounceable(tidy(text), language) == (spoken, strange)
