"""Speech jobs on real workers."""

import io
import os
import signal
from pathlib import Path

import jiwer
import pytest

from rig import media, until, words
from rig.site import SPEECHFLEET, Site
from rig.units import steady_voices
from speechfleet.contract import FleetError, JobCancelled, JobRefused
from speechfleet.contract.limits import MAX_TEXT_CHARACTERS
from speechfleet.store import keys

COLOURS = ["red", "green", "blue", "yellow", "black", "white", "orange", "purple"]
#: A text of three parts. The order of the colours shows whether its sentences are in order.
BOOK = " ".join(f"Today the door of the house is {colour}.{' ' * 160}" for colour in COLOURS * 2)


def colours(site, audio):
    return [word for word in words(site.fleet.transcribe(audio).result(120).text) if word in COLOURS]


def is_close(text, transcript):
    return jiwer.wer(" ".join(words(text)), " ".join(words(transcript))) < 0.2


def files(site):
    return [path for path in (site.data / "storage").rglob("*") if path.is_file()]


@pytest.mark.slow
def test_command_speaks_and_whisper_transcribes_it(served):
    (served.folder / "text.txt").write_text(f"“{media.FIRST}”\r\n{media.SECOND}", "utf-16")
    done = served.run("speak", "--text-file", "text.txt", "--out", "new/Hello.MP3")
    assert done.returncode == 0
    assert done.stdout == ""
    assert "of mp3 at 22050 Hz" in done.stderr
    assert is_close(media.TEXT, served.run("transcribe", "new/Hello.MP3").stdout)


def test_detached_job_is_saved_later_and_a_text_may_begin_with_a_minus(served):
    job_id = served.run("speak", "-7°C is the high", "--out", "x.flac", "--detach").stdout.strip()
    assert served.run("jobs", "wait", job_id, "--out", "later.flac").returncode == 0
    assert (served.folder / "later.flac").read_bytes()[:4] == b"fLaC"


def test_command_streams_to_stdout(served):
    (served.folder / "t").write_text(media.TEXT, "utf-16")
    piped = served.spawn(
        "sh", "-c", '"$0" speak - --out - --format opus <t >piped.opus', SPEECHFLEET, log="p"
    )
    assert piped.wait(60) == 0
    assert is_close(media.TEXT, served.fleet.transcribe(served.folder / "piped.opus").result(60).text)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["", "--out", "a.wav"], "nothing to say"),
        (["... ?!", "--out", "a.wav"], "nothing to say"),
        (["Hi", "--out", "a.wav", "--voice", "en_US-jon-medium"], "did you mean 'en_US-john-medium'"),
        (["Hi", "--out", "a.wav", "--unit", "clone"], "Name an enrolled voice"),
        (["Hi", "--out", "a.wav", "--unit", "asr"], "needs a piper or kokoro or clone unit"),
        (["Hi", "--out", "a.wav", "--speed", "nan"], "speed"),
        (["Hi", "--out", "a.txt"], "names no format"),
        (["Hi", "--out", "inputs", "--format", "wav"], "takes a file's name"),
        (["Hi", "--out", "speechfleet.toml/a.wav"], "takes a file's name"),
        (["--text-file", "speechfleet.toml", "--out", "speechfleet.toml", "--format", "wav"], "own file"),
        (["--text-file", "absent.txt", "--out", "a.wav"], "Can't read"),
        (["--out", "a.wav"], "either a TEXT"),
        (["--sped", "--out", "a.wav"], "no such option"),
        (["Hi"], "--out FILE"),
    ],
)
@pytest.mark.slow
def test_bad_usage_is_reported_before_any_work(served, args, message):
    done = served.run("speak", *args)
    assert done.returncode == 2, done.stderr
    assert message in done.stderr
    assert not (served.folder / "a.wav").exists()


def test_text_past_the_limit_is_refused(served):
    with pytest.raises(JobRefused, match="too_large: text has 1,000,001 characters"):
        served.fleet.speak("a" * (MAX_TEXT_CHARACTERS + 1))
    assert "too_large" in served.run("speak", "--text-file", "/dev/zero", "--out", "a.wav").stderr


@pytest.mark.parametrize("format", ["wav", "mp3", "opus", "flac"])
@pytest.mark.slow
def test_stream_begins_before_the_job_ends_and_adds_up_to_its_file(served, format):
    job = served.fleet.speak(" ".join([media.TEXT] * 3), format=format)
    stream = job.stream(60)
    first = next(stream)
    state = job.state
    rest = list(stream)
    whole = Path(job.result().audio).read_bytes()
    assert state == "running"
    assert len(rest) >= 5
    # The stream differs from the file only in its header, which is sent before the length is known.
    assert b"".join([first, *rest])[44:] == whole[44:]
    streamed_samples, _ = media.decode(io.BytesIO(b"".join([first, *rest])))
    assert len(streamed_samples) == len(media.decode(io.BytesIO(whole))[0])
    assert b"".join(job.stream()) == whole


@pytest.mark.parametrize("format", ["pcm", "opus"])
@pytest.mark.slow
def test_slow_listener_goes_on_after_the_sentences_files_are_gone(served, format):
    job = served.fleet.speak(f"{media.TEXT} {media.TEXT}", format=format)
    stream = job.stream(60)
    first = next(stream)
    audio = Path(job.result(60).audio)
    until(lambda: list(audio.parent.iterdir()) == [audio])
    assert first + b"".join(stream) == audio.read_bytes()


def test_bare_producer_chains_speech_and_transcription(served):
    app = served.producer()
    speak = app.signature("speechfleet.speak", kwargs={"format": "mp3"}, queue="unit.tts")
    transcribe = app.signature("speechfleet.transcribe", queue="unit.asr")
    last = (
        speak.clone(kwargs={"text": media.SECOND}).set(task_id="../..") | transcribe | speak | transcribe
    ).apply_async()
    until(last.ready, 120)
    assert is_close(media.SECOND, last.result["text"])
    assert media.SECOND[:20] not in served.log("w1")
    unknown = speak.apply_async(kwargs={"text": "Hi", "voice": "nobody"})
    until(unknown.ready)
    assert unknown.result.args[0] == "unknown_voice"


def test_file_that_was_cut_in_storage_is_no_success(served):
    job = served.fleet.speak("Hello.")
    audio = Path(job.result(60).audio)
    audio.write_bytes(audio.read_bytes()[:100])
    for read in (lambda: job.save("cut.wav"), lambda: list(job.stream())):
        with pytest.raises(FleetError, match="storage_failed: .* is damaged"):
            read()
    assert not Path("cut.wav").exists()


def test_only_speech_can_be_saved(served):
    with pytest.raises(FleetError, match="has no audio"):
        served.fleet.call("echo", 1).save("a.wav")


@pytest.mark.slow
def test_book_is_shared_survives_a_frozen_worker_and_comes_in_order(site):
    env = {"SPEECHFLEET_THREADS": "1", "SPEECHFLEET_UNITS__TTS__MODEL": str(steady_voices())}
    workers = {name: site.worker(name, env=env) for name in ("w1", "w2")}
    job = site.fleet.speak(BOOK, format="mp3")
    stream = job.stream(120)
    chunks = [next(stream)]
    record = site.redis.hgetall(keys.record(job.id))
    assert record["expected"] == "3"
    holder = next(each for each in site.fleet.status().workers if any(unit.busy for unit in each.resident))
    os.killpg(workers[holder.name].pid, signal.SIGSTOP)
    chunks += stream
    audio = Path(job.result().audio)
    os.killpg(workers[holder.name].pid, signal.SIGCONT)
    assert len(chunks) == 16
    assert colours(site, audio) == COLOURS * 2
    until(lambda: (worker := site.status_of(holder.name)) and not any(unit.busy for unit in worker.resident))
    until(lambda: files(site) == [audio])
    assert b"".join(chunks) == audio.read_bytes()


@pytest.mark.slow
def test_cancelled_book_keeps_its_sentences_for_a_retry_and_a_deleted_one_leaves_nothing(site):
    site.worker()
    job = site.fleet.speak(BOOK, format="pcm")
    first = next(job.stream(60))
    job.cancel()
    with pytest.raises(JobCancelled):
        list(job.stream())
    until(lambda: site.redis.hget(keys.record(job.id), "published"))
    job.retry()
    assert Path(job.result(120).audio).read_bytes().startswith(first)
    assert len(list(job.stream())) == 16
    until(lambda: site.redis.zscore(keys.UPLOADS, f"{Path(job.result().audio).parent}/"))
    running = site.fleet.speak(BOOK)
    next(running.stream(60))
    for each in (job, running):
        each.delete()
    site.fleet.call("echo").result(30)
    until(lambda: not site.leftovers(job.id, running.id) and not site.redis.zcard(keys.UPLOADS))


@pytest.mark.slow
def test_retention_takes_the_audio_and_leaves_the_voices(tmp_path, sample):
    with Site(tmp_path, tables="[retention]\njob_days = 0.00002", durable=True) as site:
        site.fleet.voices.add("Ann", sample)
        site.worker()
        audio = Path(site.fleet.speak("Hello.").result(60).audio)
        until(lambda: not audio.parent.exists())
        site.server.terminate()
        site.server.wait()
        site.start_redis()
        assert site.fleet.voices.list()[-1].name == "Ann"
        assert [each.name for each in files(site)] == ["reference.wav"]


@pytest.mark.slow
def test_four_workers_extract_a_new_voice_once_and_follow_its_changes(tmp_path, pocket, sample):
    with Site(tmp_path, tables=f'[units.clone]\nmodel = "{pocket}"\nmin_warm = 4') as site:
        fleet = site.fleet
        names = ["w1", "w2", "w3", "w4"]
        for name in names:
            site.worker(name, "--units", "clone", env={"SPEECHFLEET_THREADS": "1"})
        site.beat()
        until(lambda: all(site.resident(name) for name in names), 200)
        fleet.voices.add("Ann", sample)
        with site.redis.monitor() as monitor:
            jobs = [fleet.speak("Hello there. " * 20, voice=" ANN") for _ in range(12)]
            outputs = {Path(job.result(120).audio).read_bytes() for job in jobs}
            site.redis.echo("end")
            commands = list(iter(lambda: monitor.next_command()["command"], "ECHO end"))
        tokens = {each.split()[2] for each in commands if each.startswith(f"SET {keys.PREFIX}extraction")}
        (entry,) = fleet.voices.list()[-1].derived
        assert len(tokens) == 1
        assert len(outputs) == 1
        assert entry.holders == names
        caches = [worker.speaker_cache for worker in fleet.status().workers]
        assert [(each.entries, each.misses) for each in caches] == [(1, 1)] * 4
        assert sum(each.hits for each in caches) == 8

        long = fleet.speak("Hello there. " * 100, voice="ann")
        next(long.stream(60))
        long.cancel()
        fleet.voices.add("ann", media.save(tmp_path / "other.wav", media.sentence(media.SECOND)))
        long.retry()
        later = [fleet.speak("Hello there. " * 20, voice="ann") for _ in range(4)]
        assert len(outputs | {Path(job.result(120).audio).read_bytes() for job in later}) == 2
        assert {each.code for each in long.result(200).warnings} == {"voice_changed"}

        fleet.voices.remove("ann")
        until(lambda: not any(worker.speaker_cache.entries for worker in fleet.status().workers))
        assert [path for path in files(site) if "outputs" not in path.parts] == []
        with pytest.raises(JobRefused, match="unknown_voice"):
            fleet.speak("Hi", voice="ann", unit="clone")
