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


def test_damaged_text_is_refused_with_the_place_and_the_cure():
    with pytest.raises(ValueError, match="near byte 7. Save it as UTF-8"):
        decode_text("é  é é".encode()[:-1])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
@pytest.mark.parametrize("text", ["Zoë", "€", "“Müller” – José\n", "a" * 300_000 + "é\n"], ids=len)
def test_short_text_and_late_accents_are_read(text, encoding):
    assert decode_text(text.encode(encoding)) == text


def test_terminal_colours_are_still_text():
    assert decode_text("\x1b[31mrouge foncé\x1b[0m".encode()) == "\x1b[31mrouge foncé\x1b[0m"


def test_text_that_is_surely_too_long_is_not_read_to_its_end():
    with pytest.raises(FleetError, match="too_large: a.txt is over the limit of 1,000,000"):
        read_job_text(file := io.BytesIO(b"a" * 5_000_000), "a.txt")
    assert file.read()
