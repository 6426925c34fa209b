import html

import pytest
from markdown_it import MarkdownIt

from speechfleet.client import render
from speechfleet.contract import Segment, Transcript

TRANSCRIPT = Transcript(
    text="all",
    segments=[
        Segment(start=55.5, end=59.9996, text="<b>R&D</b> --> up\n\nand\tdown"),
        Segment(start=3661.25, end=3662, text='=SUM("A1")'),
    ],
)


@pytest.mark.parametrize(
    ("format", "expected"),
    [
        ("text", "all\n"),
        (
            "srt",
            "1\n00:00:55,500 --> 00:01:00,000\n<b>R&D</b> -> up and down\n\n"
            '2\n01:01:01,250 --> 01:01:02,084\n=SUM("A1")\n\n',
        ),
        (
            "vtt",
            "WEBVTT\n\n00:00:55.500 --> 00:01:00.000\n&lt;b&gt;R&amp;D&lt;/b&gt; --&gt; up and down\n\n"
            '01:01:01.250 --> 01:01:02.084\n=SUM("A1")\n\n',
        ),
        (
            "tsv",
            'start\tend\ttext\n55.500\t60.000\t<b>R&D</b> --> up and down\n3661.250\t3662.000\t"\'=SUM(""A1"")"\n',
        ),
    ],
)
def test_text_stays_text_in_each_format(format, expected):
    assert render(TRANSCRIPT, format) == expected


def test_json_reads_back_the_same():
    assert Transcript.model_validate_json(render(TRANSCRIPT, "json")) == TRANSCRIPT


def said(start, end, text, speaker=None):
    return Segment(start=start, end=end, text=text, speaker=speaker)


CALL = Transcript(
    text="Hello. Is that Bo? It is, yes. Good.",
    segments=[
        said(0, 1, "Hello.", "SPEAKER_00"),
        said(1.2, 2, "Is that Bo?", "SPEAKER_00"),
        said(2, 3, "It is,", "Lee"),
        said(5, 6, "yes.", "Lee"),
        said(3700, 3701, "Good.", "Lee"),
    ],
)


def test_markdown_has_a_timed_paragraph_at_each_pause_and_change_of_speaker():
    assert render(CALL, "md") == (
        "**[00:00:00] SPEAKER_00:** Hello. Is that Bo?\n\n"
        "**[00:00:02] Lee:** It is, yes.\n\n"
        "**[01:01:40] Lee:** Good.\n"
    )


def test_speech_with_no_pause_still_gets_paragraphs():
    segments = [said(start, start + 10, "And so on.") for start in range(0, 180, 10)]
    paragraphs = render(Transcript(text="", segments=segments), "md").split("\n\n")
    assert [each[:14] for each in paragraphs] == ["**[00:00:00]**", "**[00:01:00]**", "**[00:02:00]**"]


@pytest.mark.parametrize(
    "text",
    [
        "# *a* _b_ __c__ `d` ~~e~~ snake_case",
        "<script>x</script> <http://a.b> &amp; &#35; R&D",
        "[a](http://b.c) ![d](e) [NAME] [f][g] \\",
        "1. one | two --- ***",
    ],
)
def test_text_and_names_stay_text_in_markdown(text):
    written = render(Transcript(text="", segments=[said(0, 1, text, text)]), "md")
    shown = html.escape(text)
    reader = MarkdownIt().enable(["strikethrough", "table"])
    assert reader.render(written) == f"<p><strong>[00:00:00] {shown}:</strong> {shown}</p>\n"


@pytest.mark.parametrize("format", ["text", "md", "srt", "vtt", "tsv"])
def test_speakers_labels_can_be_left_out(format):
    assert "Lee" in render(CALL, format)
    unlabelled = render(CALL, format, speaker_labels=False)
    assert "Lee" not in unlabelled
    assert "Good." in unlabelled
