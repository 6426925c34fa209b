"""Alignment, diarization, and the job that needs two units, on real workers."""

import json
import os
import signal
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from rig import media, talk, until, words
from rig.site import UNITS, Site
from rig.timing import all_words
from speechfleet.contract import JobRefused, WaitTimeout
from speechfleet.store import keys

TURNS = ["SPEAKER_00", "SPEAKER_01"] * 2
KEY_WORDS = ["morning", "station", "coffee", "shop"]


@pytest.fixture(scope="module")
def dialogue(tmp_path_factory):
    path = tmp_path_factory.mktemp("talk") / "a talk.wav"
    talk.dialogue(path)
    return path


@pytest.fixture(scope="module")
def long_dialogue(tmp_path_factory):
    path = tmp_path_factory.mktemp("talk") / "long.wav"
    talk.dialogue(path, times=3, gap=9)
    return path


def reference(folder, voice):
    return media.save(folder / f"{voice}.wav", talk.line(voice, media.TEXT))


def alternate_channels(lines):
    """Two channels, with the even lines on the first and the odd ones on the second."""
    channels = [], []
    for at, line in enumerate(lines):
        channels[at % 2].append(line)
        channels[1 - at % 2].append(np.zeros_like(line))
    return map(np.concatenate, channels)


def speakers_of(segments):
    """The speaker of each of the `KEY_WORDS`, of which every line of the dialogue has one."""
    assert all({word.speaker for word in each.words} == {each.speaker} for each in segments)
    return [word.speaker for word in all_words(segments) if set(words(word.word)) & set(KEY_WORDS)]


@pytest.mark.slow
def test_commands_give_rttm_named_subtitles_and_aligned_words(served, dialogue, tmp_path):
    rows = [line.split() for line in served.run("diarize", dialogue).stdout.splitlines()]
    assert [(len(row), row[1], row[7]) for row in rows] == [(10, "a_talk", name) for name in TURNS]
    saved = served.run("diarize", dialogue, "--format", "json").stdout
    assert served.run("render", "-", "--format", "rttm", stdin=saved).stdout.split()[7::10] == TURNS
    assert served.run("voices", "add", "John Doe", reference(tmp_path, talk.MAN)).returncode == 0
    srt = ["--format", "srt", "--max-line-chars", 30, "--max-lines", 1]
    options = [*srt, "--format", "json", "--out", "out"]
    assert served.run("transcribe", dialogue, "--voice", "john doe", *options).returncode == 0
    subtitles = served.lines("out/a talk.srt")
    assert [line.split(":")[0] for line in subtitles[2::4] if ":" in line] == ["SPEAKER_00", "John Doe"] * 2
    assert max(map(len, subtitles)) <= 30
    assert served.run("render", "out/a talk.json", *srt).stdout.splitlines() == subtitles
    text = "\r\n".join(text for _, text in talk.LINES)
    (served.folder / "said.txt").write_text(text, "utf-16")
    aligned = json.loads(served.run("align", dialogue, "--text-file", "said.txt").stdout)
    assert [word["word"] for each in aligned["segments"] for word in each["words"]] == text.split()
    assert served.run("align", dialogue, "--text-file", "said.txt", "--language", "de").returncode == 1


def test_bad_requests_are_refused_before_they_are_accepted(served, dialogue):
    for fields, code in (
        ({"voices": ["nobody"]}, "unknown_voice"),
        ({"diarize": True, "split_channels": True}, "invalid"),
    ):
        with pytest.raises(JobRefused, match=code):
            served.fleet.transcribe(dialogue, **fields)


def test_bare_producer_gets_speakers_and_chains_an_alignment(served, dialogue):
    app = served.producer()
    audio = served.inputs / "a.wav"
    audio.write_bytes(dialogue.read_bytes())
    transcribe = app.signature(
        "speechfleet.transcribe", kwargs={"audio": str(audio), "diarize": True}, queue="unit.asr"
    )
    last = (
        transcribe | app.signature("speechfleet.align", kwargs={"audio": str(audio)}, queue="unit.align")
    ).apply_async()
    until(last.ready, 120)
    assert speakers_of(served.fleet.job(last.parent.id).result().segments) == TURNS
    assert list(served.fleet.job(last.id).stream()) == served.fleet.job(last.id).result().segments != []
    for unit, code in (("nothing", "unknown_unit"), ("echo", "invalid_request")):
        wrong = transcribe.apply_async(kwargs={"unit": unit})
        until(wrong.ready)
        assert wrong.result.args[0] == code


def test_bare_jobs_that_ride_with_another_get_their_speakers_too(served, dialogue):
    audio = served.inputs / "b.wav"
    audio.write_bytes(dialogue.read_bytes())
    send = partial(served.producer().send_task, "speechfleet.transcribe", queue="unit.asr")
    sent = [send(kwargs={"audio": str(audio), "diarize": each}) for each in (False, True, "true")]
    until(lambda: all(each.ready() for each in sent), 120)
    assert [speakers_of(served.fleet.job(each.id).result().segments) for each in sent[1:]] == [TURNS] * 2


def test_long_call_streams_its_channels_in_order(served, tmp_path):
    lines = [talk.line(*each) for each in talk.LINES * 2]
    channels = alternate_channels([np.pad(line, (0, 12 * media.RATE - len(line))) for line in lines])
    job = served.fleet.transcribe(media.save(tmp_path / "a.wav", *channels), split_channels=True, words=True)
    segments = list(job.stream(120))
    assert segments == job.result().segments
    assert speakers_of(segments) == ["CHANNEL_1", "CHANNEL_2"] * 4


def test_channels_go_by_their_names_or_by_the_voices_on_them(served, tmp_path):
    channels = alternate_channels([talk.line(*each) for each in talk.LINES])
    call = media.save(tmp_path / "a.wav", *channels)
    named = served.run("transcribe", call, "--channel-names", "Agent,Caller").stdout
    assert [line.split(":")[0] for line in named.splitlines()] == ["Agent", "Caller"] * 2
    served.fleet.voices.add("Jo", reference(tmp_path, talk.MAN))
    job = served.fleet.transcribe(call, split_channels=True, voices=["Jo"], words=True)
    assert speakers_of(job.result(120).segments) == ["CHANNEL_1", "Jo"] * 2


def test_track_reaches_every_unit_that_reads_audio(served, tmp_path):
    tracks = {"ger": media.sentence(media.SECOND), "eng": media.sentence(media.FIRST)}
    video = media.save_tracks(tmp_path / "a.mp4", **tracks)
    result = served.fleet.transcribe(video, language="en", diarize=True).result(120)
    assert words(result.text) == words(media.FIRST)
    assert [each.code for each in result.warnings] == ["tracks_unread"]
    assert served.fleet.align(video, media.FIRST, track=2).result(120).warnings == []
    seconds = [served.fleet.diarize(video, track=each).result(120).duration for each in (1, 2)]
    assert seconds == pytest.approx([len(each) / media.RATE for each in tracks.values()], abs=0.15)


@pytest.mark.slow
def test_one_worker_with_room_for_one_unit_does_both(tmp_path, dialogue):
    with Site(tmp_path, tables=f"{UNITS}[residency]\ncoload = false") as site:
        jobs = [site.fleet.transcribe(dialogue, diarize=True, language="en") for _ in range(3)]
        site.worker()
        assert [speakers_of(job.result(120).segments) for job in jobs] == [TURNS] * 3
        assert site.status_of("w1").loads == 2
        assert jobs[0].info().unit == "asr"
        assert jobs[0].info().tries == 1
        for job in jobs:
            job.delete()
        until(lambda: not site.leftovers(*(job.id for job in jobs)))


@pytest.mark.slow
def test_job_says_which_unit_nobody_serves_and_passes_between_workers_through_a_crash(
    site, long_dialogue, dialogue
):
    asr_worker = site.worker("w1", "--units", "asr")
    job = site.fleet.transcribe(long_dialogue, diarize=True, language="en")
    with pytest.raises(WaitTimeout, match="no worker serves diarize"):
        job.result(1)
    site.start("transcribe", dialogue, "--diarize", log="command")
    until(lambda: "no worker serves diarize" in site.log("command"))
    site.kill(asr_worker)
    first = site.worker("w2", "--units", "diarize")
    until(lambda: job.info().progress > 0, 60)
    site.kill(first)
    site.worker("w3", "--units", "diarize")
    until(lambda: "no worker serves asr" in (job.info().activity or ""), 90)
    assert job.state == "queued"
    assert job.info().progress == 0.25
    job.cancel()
    job.retry()
    site.worker("w4", "--units", "asr")
    segments = list(job.stream(120))
    assert segments == job.result().segments
    assert speakers_of(segments) == TURNS * 3


@pytest.mark.slow
def test_fleet_embeds_a_voice_once_and_follows_its_changes(site, dialogue, tmp_path):
    fleet = site.fleet
    names = ["w1", "w2", "w3", "w4"]

    def named(worker):
        """Diarize on one worker. Each worker has the same models under a unit of its own name."""
        return fleet.diarize(dialogue, voices=["pat"], unit=worker)

    def turns(job):
        return [each.speaker for each in job.result(120).turns]

    def start(name):
        return site.worker(name, "--units", name, env={f"SPEECHFLEET_UNITS__{name}__KIND": "diarize"})

    workers = list(map(start, names))
    fleet.voices.add("Pat", reference(tmp_path, talk.MAN))
    with site.redis.monitor() as monitor:
        assert list(map(turns, list(map(named, names)))) == [["SPEAKER_00", "Pat"] * 2] * 4
        site.redis.echo("end")
        commands = list(iter(lambda: monitor.next_command()["command"], "ECHO end"))
    assert len({each.split()[2] for each in commands if each.startswith(f"SET {keys.PREFIX}extraction")}) == 1
    (entry,) = fleet.voices.list()[-1].derived
    assert entry.holders == names

    Path(entry.url).write_bytes(b"damaged")
    fleet.evict("w1")
    assert turns(named("w1")) == ["SPEAKER_00", "Pat"] * 2
    assert fleet.voices.list()[-1].derived[0].url != entry.url

    os.killpg(workers[1].pid, signal.SIGSTOP)
    fleet.voices.add("Pat", reference(tmp_path, talk.WOMAN))
    os.killpg(workers[1].pid, signal.SIGCONT)
    assert turns(named("w2")) == ["Pat", "SPEAKER_00"] * 2
    fleet.voices.remove("pat")
    until(lambda: not any(worker.speaker_cache.entries for worker in fleet.status().workers))
    until(lambda: not site.leftovers())
