import pytest

from speechfleet.client import render
from speechfleet.contract import Segment, Transcript

TRANSCRIPT = Transcript(
    text="all",
    segments=[
        Segment(start=0.5, end=59.9996, text="<b>R&D</b> --> up\n\nand\tdown"),
        Segment(start=3661.25, end=3662, text='=SUM("A1")'),
    ],
)


@pytest.mark.parametrize(
    ("format", "expected"),
    [
        ("text", "all\n"),
        (
            "srt",
            "1\n00:00:00,500 --> 00:01:00,000\n<b>R&D</b> -> up and down\n\n"
            '2\n01:01:01,250 --> 01:01:02,000\n=SUM("A1")\n\n',
        ),
        (
            "vtt",
            "WEBVTT\n\n00:00:00.500 --> 00:01:00.000\n&lt;b&gt;R&amp;D&lt;/b&gt; --&gt; up and down\n\n"
            '01:01:01.250 --> 01:01:02.000\n=SUM("A1")\n\n',
        ),
        (
            "tsv",
            'start\tend\ttext\n0.500\t60.000\t<b>R&D</b> --> up and down\n3661.250\t3662.000\t"\'=SUM(""A1"")"\n',
        ),
    ],
)
def test_text_stays_text_in_each_format(format, expected):
    assert render(TRANSCRIPT, format) == expected


def test_json_reads_back_the_same():
    assert Transcript.model_validate_json(render(TRANSCRIPT, "json")) == TRANSCRIPT
