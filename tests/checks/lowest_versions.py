"""`make lowest-check`: short jobs through a gateway, on the lowest version of each direct dependency.

The jobs are chosen to use many of the dependencies. `make test` doesn't collect this file.
"""

import importlib
import json

import pyarrow.parquet
import pytest
from websockets.sync.client import connect

from rig import FOLDERS, ROOT, media, until, words
from rig.chat import tiny_chat
from rig.kokoro import kokoro_voices
from rig.receiver import Receiver
from rig.site import Site
from rig.units import steady_voices

TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    tables = f"""
        [units]
        asr.model = "openai/whisper-base"
        tts.model = "{steady_voices()}"
        tts-kokoro.voices_dir = "{kokoro_voices()}"
        llm.model = "{tiny_chat(tmp_path_factory.mktemp("chat"), template=TEMPLATE)}"
    """
    with Site(tmp_path_factory.mktemp("lowest"), "job_processes = 1", tables) as site:
        # These versions convert the models themselves, instead of taking those of the other tests.
        (site.data / "models").unlink()
        site.receiver = site.closing(Receiver())
        site.worker()
        site.beat()
        site.gateway(env=site.receiver.env)
        site.client_config = site.folder / "client.toml"
        site.client_config.write_text(f'gateway_url = "{site.base}"')
        yield site


def output(site, *args):
    finished = site.run(*args)
    assert finished.returncode == 0, finished.stderr + site.log("w1")
    return finished.stdout


def test_every_module_imports():
    """This finds the names that an old version lacks, also where no job below goes."""
    paths = [path for folder in FOLDERS for path in (ROOT / folder).rglob("*.py") if path.stem != "__main__"]
    for path in paths:
        name = ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
        try:
            importlib.import_module(f"speechfleet.{name}")
        except ModuleNotFoundError as error:
            if error.name not in ("mlx", "parakeet_mlx"):  # Only a Mac's `all` has these.
                raise


@pytest.mark.parametrize("unit", ["tts", "tts-kokoro"])
def test_spoken_markdown_is_transcribed(site, unit):
    text = "The **weather** is lovely this morning, and the tickets cost $45."
    output(site, "speak", text, "--markup", "markdown", "--unit", unit, "--out", "spoken.mp3")
    assert "weather is lovely this morning" in output(site, "transcribe", "spoken.mp3").lower()


def test_number_is_redacted_and_the_speaker_found(site):
    output(site, "speak", "Please call me on 555-010-4567 tomorrow.", "--out", "number.wav")
    options = ["--redact", "phone,digits", "--diarize", "--format", "json"]
    transcript = json.loads(output(site, "transcribe", "number.wav", *options))
    assert "[PHONE]" in transcript["text"]
    assert transcript["segments"][0]["speaker"]


def test_openai_route_gives_subtitles_and_calls_a_webhook(site, sample):
    fields = {"response_format": "srt", "webhook": site.receiver.url}
    response = site.http.post("/v1/audio/transcriptions", data=fields, files={"file": sample.read_bytes()})
    assert "weather is lovely" in response.text
    assert until(lambda: site.receiver.events)[0]["type"] == "job.succeeded"


def test_live_audio_is_transcribed(site):
    samples = media.resample(media.sentence(media.FIRST), media.RATE, 16_000)
    with connect(f"ws://127.0.0.1:{site.port}/v1/audio/stream?language=en") as socket:
        socket.send((samples * 32_767).astype("<i2").tobytes())
        socket.send(json.dumps({"type": "end"}))
        finals = [message["text"] for message in map(json.loads, socket) if message["type"] == "final"]
    assert words(" ".join(finals)) == words(media.FIRST)


def test_chat_follows_a_schema(site):
    schema = {"type": "object", "properties": {"sure": {"type": "boolean"}}, "required": ["sure"]}
    schema |= {"additionalProperties": False}
    answer = output(site, "generate", "Is it raining?", "--json-schema", json.dumps(schema))
    assert json.loads(answer).keys() == {"sure"}


def test_batch_is_scored_and_exported(site, sample):
    (site.folder / "references.csv").write_text(f'audio,text\n{sample},"{media.TEXT}"\n')
    scores = json.loads(output(site, "evaluate", "references.csv", "--unit", "asr", "--json"))
    assert scores[0]["wer"] == 0
    output(site, "batch", sample.parent, "--out", "results")
    output(site, "export", "results", "--out", "table.parquet", "--by", "recording")
    assert pyarrow.parquet.read_table(site.folder / "table.parquet").num_rows == 1


def test_operators_routes_answer(site):
    assert "speechfleet_redis_up 1" in site.http.get("/metrics").text
    assert "/v1/audio/speech" in site.http.get("/openapi.json").json()["paths"]
    assert site.http.get("/").status_code == 200
