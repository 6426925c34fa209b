"""Markup, captions and Kokoro's voices, through a fleet."""

import re
import statistics

import pytest

from rig import media, talk, until, words
from rig.kokoro import kokoro_voices
from rig.site import UNITS, Site
from rig.timing import all_words, boundary_errors, is_in_order
from rig.units import steady_voices
from speechfleet.contract import JobRefused
from speechfleet.contract.voices import OPENAI_VOICES
from speechfleet.gateway.aliases import voice_for

DIALOGUE = """<speak><voice name="{}">Where is the station?</voice><break time="1500ms"/>
<voice name="{}">It is <say-as interpret-as="digits">42</say-as> Mill Street.</voice></speak>"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    tables = f"""{UNITS}
        [residency]
        max_units = 0
        [gateway]
        voice_aliases = {{ onyx = "{talk.MAN}", Narrator = "bf_emma" }}
        [units.tts]
        model = "{steady_voices()}"
        [units.tts-kokoro]
        voices_dir = "{kokoro_voices()}"
    """
    with Site(tmp_path_factory.mktemp("narrating"), tables=tables) as site:
        site.worker()
        site.gateway()
        yield site


def transcribed_words(site, audio):
    return words(site.fleet.transcribe(audio, language="en").result(120).text)


@pytest.mark.slow
@pytest.mark.parametrize("voices", [(talk.WOMAN, talk.MAN), ("af_heart+af_sky", "bm_george")])
def test_dialogue_is_one_file_with_its_speakers_and_its_break(site, voices):
    job = site.fleet.speak(DIALOGUE.format(*voices), markup="ssml", words=True)
    speech = job.result(200)
    first, second = speech.segments
    assert [(each.text, each.speaker) for each in speech.segments] == [
        ("Where is the station?", voices[0]),
        ("It is 42 Mill Street.", voices[1]),
    ]
    assert 1.5 <= second.start - first.end < 2.1
    assert is_in_order(all_words(speech.segments), speech.duration)
    assert {"station", "street"} <= set(transcribed_words(site, speech.audio))
    assert f"{voices[1]}: It is 42" in site.http.get(f"/v1/jobs/{job.id}?format=srt").text


@pytest.mark.slow
@pytest.mark.parametrize(("voice", "speed"), [(talk.WOMAN, 1.25), ("af_heart", 1)])
def test_words_are_within_50_ms_of_the_aligners(site, voice, speed):
    text = f"{media.FIRST} Dr. Reed paid $12 for 3 tickets — in the end."
    speech = site.fleet.speak(text, voice=voice, words=True, speed=speed).result(200)
    own = all_words(speech.segments)
    aligned = all_words(site.fleet.align(speech.audio, text).result(200).segments)
    assert " ".join(each.word for each in own) == text
    assert (
        statistics.median(boundary_errors([(each.word, each.start, each.end) for each in aligned], own))
        < 0.05
    )


def test_command_reads_a_markdown_file_and_writes_captions(site):
    (site.folder / "a.MD").write_text(
        "---\nid: 7\n---\n# News\n\nSee [the Qvx](https://a.example).\n\n```\ncode\n```\n"
    )
    (site.folder / "names.csv").write_text("Qvx;garden;\r\n\r\n", "utf-8-sig")
    options = ("--text-file", "a.MD", "--out", "a.wav", "--pronunciations", "names.csv")
    assert site.run("speak", *options, "--captions", "a.vtt").returncode == 0
    assert re.findall(r"--> .*\n(.*)", (site.folder / "a.vtt").read_text()) == ["News", "See the Qvx."]
    assert transcribed_words(site, site.folder / "a.wav")[-3:] == ["see", "the", "garden"]
    (site.folder / "wide.csv").write_text("Qvx,garden\nZvx,gate,checked")
    assert "Line 2 of wide.csv" in site.run("speak", *options, "--pronunciations", "wide.csv").stderr
    assert site.run("speak", *options, "--captions", "a.txt").returncode == 2


def test_batch_and_bare_celery_take_the_same_fields(site, tmp_path):
    (tmp_path / "a.md").write_text("# Hello\n\n![x](y.png)")
    (tmp_path / "list.csv").write_text('text_file,pronunciations\na.md,"{""hello"": ""hi""}"\n')
    assert site.fleet.batch("list.csv", "out", formats=["mp3", "srt", "json"]).succeeded == 1
    assert (tmp_path / "out/a.srt").read_text().splitlines()[2] == "Hello"
    assert (
        site.run("render", tmp_path / "out/a.json", "--format", "srt").stdout
        == (tmp_path / "out/a.srt").read_text()
    )
    assert site.run("export", tmp_path / "out", "--out", tmp_path / "all.csv").returncode == 0
    assert (tmp_path / "all.csv").read_text().splitlines()[1].endswith(f"{talk.WOMAN},Hello")
    fields = {"text": "<s>Hi <x/></s>", "markup": "ssml", "words": True, "pronunciations": {"hi": "ho"}}
    bare = site.producer().send_task("speechfleet.speak", kwargs=fields, queue="unit.tts")
    until(bare.ready, 120)
    assert bare.result["segments"][0]["text"] == "Hi"
    assert bare.result["warnings"][0]["code"] == "markup_ignored"


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("Guten Morgen. Wie geht es dir heute?", "German.*de_DE-thorsten-medium"),
        (
            "Good morning, and welcome to all of our listeners.\n\nHoy hace muy buen tiempo en la ciudad.",
            "ef_dora",
        ),
        ("Maria Gonzalez met Giuseppe Verdi for pasta alla carbonara.", None),
    ],
)
def test_text_in_another_language_gets_a_warning_that_names_a_voice(site, text, named):
    warnings = site.fleet.speak(text).result(120).warnings
    assert [each.code for each in warnings] == (["other_language"] if named else [])
    if named:
        assert re.search(named, warnings[0].message)


@pytest.mark.parametrize(
    "fields",
    [
        {"voice": "jf_alpha"},
        {"voice": "af_heart+nobody"},
        {"voice": "af_heart(0)"},
        {"voice": f"{talk.MAN}+{talk.WOMAN}"},
        {"text": DIALOGUE.format("af_heart", talk.MAN), "markup": "ssml"},
    ],
)
def test_voice_that_the_unit_lacks_is_refused_before_it_is_sent(site, fields):
    with pytest.raises(JobRefused, match="unknown_voice"):
        site.fleet.speak(**{"text": "Hi"} | fields)


def test_blend_goes_through_the_speaker_cache(site):
    before = site.status_of("w1").speaker_cache
    results = [
        site.fleet.speak("Hi.", voice=each).result(120) for each in ("af_sky+af_nova", "AF_Sky + af_nova")
    ]
    assert {each.voice for each in results} == {"af_sky+af_nova"}
    until(lambda: site.status_of("w1").speaker_cache.hits > before.hits)
    until(lambda: site.status_of("w1").speaker_cache.entries > before.entries)


@pytest.mark.parametrize(
    ("model", "voice", "expected"),
    [
        ("tts-1", "alloy", talk.WOMAN),
        ("tts-1", "onyx", talk.MAN),
        ("tts-1", "narrator", "bf_emma"),
        ("tts-kokoro", "onyx", "am_onyx"),
    ],
)
def test_openais_names_and_the_aliases_pick_a_voice(site, model, voice, expected):
    reply = site.http.post("/v1/audio/speech", json=({"model": model, "voice": voice, "input": "Hi."}))
    assert site.fleet.job(reply.raise_for_status().headers["x-request-id"]).result(60).voice == expected


def test_each_of_openais_names_is_another_voice_on_kokoro(site):
    voices = site.fleet.voices.list()
    assert len({voice_for(name, "tts-kokoro", {}, voices) for name in OPENAI_VOICES} - {None}) == 13
