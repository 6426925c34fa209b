import io
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from speechfleet.contract import FleetError
from speechfleet.host.text_files import decode_text, read_job_text

QUICK = settings(derandomize=True, database=None, deadline=None, max_examples=200)
LINES = st.lists(st.text(st.characters(exclude_categories=["Cc", "Cs", "Cf"])), max_size=3)


@QUICK
@given(
    LINES, st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]), st.sampled_from(["\n", "\r\n", "\r"])
)
def test_any_text_is_read_back_as_it_was_saved(lines, encoding, end):
    assert decode_text(end.join(lines).encode(encoding)) == "\n".join(lines)


@QUICK
@given(st.sampled_from([b"", b"\xff\xfe", b"\xef\xbb\xbf", b"a\0"]), st.binary())
def test_any_bytes_are_whole_text_or_refused(head, rest):
    with suppress(ValueError):
        text = decode_text(head + rest)
        assert not any(each in "\0\r" or "\ud800" <= each <= "\udfff" for each in text)


@pytest.mark.parametrize(
    "data",
    [
        "one\né  é é".encode()[:-1],
        "Grüße\nSchöne Tage".encode() + b" \x92 ok",
        "Grüße\n".encode("utf-8-sig") + b"\xff",
        "one\ntwo".encode("utf-16")[:-1],
        "one\nПривет, как дела?".encode("cp1251"),
        "one\nDzień dobry".encode("cp1250"),
        "one\nMuñoz".encode("cp1252"),
        "one\nこんにちは".encode("cp932"),
    ],
)
def test_damaged_text_or_a_code_page_is_refused_with_the_line_and_the_remedy(data):
    with pytest.raises(ValueError, match="line 2 is damaged, .* Save the file as UTF-8"):
        decode_text(data)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("text", ["Zoë", "€", "“Müller” – José\n", "a" * 300_000 + "é\n"], ids=len)
def test_short_text_and_late_accents_are_read(text, encoding):
    assert decode_text(text.encode(encoding)) == text


def test_terminal_colours_are_still_text():
    assert decode_text("\x1b[31mrouge foncé\x1b[0m".encode()) == "\x1b[31mrouge foncé\x1b[0m"


def test_text_that_is_surely_too_long_is_not_read_to_its_end():
    with pytest.raises(FleetError, match="too_large: a.txt is over the limit of 1,000,000"):
        read_job_text(file := io.BytesIO(b"a" * 5_000_000), "a.txt")
    assert file.read()
