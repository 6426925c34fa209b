"""Failures that only the HTTP transport meets: lost responses, gateway restarts, and options that need Redis."""

import asyncio
import io
import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest

from rig import media, until, words
from rig.site import Site, free_port
from speechfleet.client import AsyncFleet, Fleet
from speechfleet.contract import FleetError, FleetUnreachable, JobRefused, SettingsError


class Lossy:
    """A proxy that delivers every request, and lets only every `period`-th response through whole."""

    def __init__(self, port, period=2):
        self._port, self._period, self.answers = port, period, 0
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._serve, daemon=True).start()

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _serve(self):
        with suppress(OSError):
            while True:
                threading.Thread(target=self._relay, args=self._listener.accept()[:1], daemon=True).start()

    def _relay(self, near):
        def forward():
            with suppress(OSError):
                while data := near.recv(2**16):
                    far.sendall(data)
                far.shutdown(socket.SHUT_RDWR)

        with near, socket.create_connection(("127.0.0.1", self._port)) as far, suppress(OSError):
            threading.Thread(target=forward, daemon=True).start()
            room = float("inf")
            while data := far.recv(2**16):
                if data.startswith(b"HTTP/1.1 "):
                    self.answers += 1
                    # An audio download is cut after 9,000 bytes, so that the client has to resume it.
                    cut = 9000 if b"content-type: audio/" in data else 0
                    room = cut if self.answers % self._period else float("inf")
                near.sendall(data[: min(room, len(data))])
                if (room := room - len(data)) < 0:
                    near.shutdown(socket.SHUT_RDWR)
                    return


@pytest.fixture(scope="module")
def lossy(served):
    served.gateway()
    return served.closing(Fleet(gateway_url=served.closing(Lossy(served.port)).url))


def test_lost_answers_double_no_job_and_lose_none(served, lossy, sample):
    before = len(served.fleet.jobs())
    jobs = [lossy.call("echo", {"note": "once", "line": number}) for number in range(5)]
    with sample.open("rb") as file:
        pipe = io.BufferedReader(
            type(
                "Pipe",
                (io.RawIOBase,),
                {"readinto": lambda _, to: file.readinto(to), "readable": lambda _: True},
            )()
        )
        transcription = lossy.transcribe(pipe)
    assert [job.result(60).value["line"] for job in jobs] == list(range(5))
    assert words(" ".join(each.text for each in transcription.stream(120))) == words(media.TEXT)
    assert (served.lines("once"), len(served.fleet.jobs()) - before) == (list("01234"), 6)
    until(lambda: not list(served.data.glob("storage/inputs/*")))


def test_lost_answers_repeat_no_change(served, lossy, sample):
    failed = lossy.call("echo", {"note": "retried", "raise": "no"})
    until(lambda: failed.state == "failed")
    failed.retry()
    until(lambda: failed.state == "failed")
    waiting = lossy.call("echo", {"until": str(served.folder / "go")})
    assert (waiting.cancel(), len(served.lines("retried"))) == (True, 2)
    (served.folder / "go").touch()
    failed.delete()
    assert lossy.voices.add("a/../b?", sample).generation == 1
    lossy.voices.remove("a/../b?")
    assert [each.name for each in served.fleet.voices.list() if each.generation] == []


def test_speech_comes_whole_through_broken_downloads(served, lossy):
    job = lossy.speak(media.TEXT, format="mp3")
    streamed = b"".join(job.stream(120))
    job.save("a.mp3")
    assert (
        streamed == Path("a.mp3").read_bytes() == Path(served.fleet.job(job.id).result().audio).read_bytes()
    )


@pytest.mark.slow
def test_waits_sends_and_a_batch_go_on_through_a_restart_of_the_gateway(site):
    site.worker()
    process = site.gateway()
    Path("list.csv").write_text(
        "payload\n"
        + "".join(f'"{{""note"": ""ran"", ""line"": {n}, ""sleep"": 0.02}}"\n' for n in range(200))
    )
    with Fleet(gateway_url=f"{site.base}/v1/") as fleet, ThreadPoolExecutor() as pool:
        batch = pool.submit(fleet.batch, "list.csv", "out", unit="echo", in_flight=10)
        for stop in (site.kill, lambda process: (process.terminate(), process.wait())):
            count = len(site.lines("ran"))
            until(lambda: len(site.lines("ran")) > count + 5)  # noqa: B023
            stop(process)
            sent = pool.submit(lambda: fleet.call("echo", {"note": "sent"}).result(60))
            process = site.start("gateway", "--port", str(site.port), log="gateway")
            sent.result(90)
        assert (batch.result(120).succeeded, len(site.lines("sent"))) == (200, 2)
    assert sorted(map(int, site.lines("ran"))) == list(range(200))


def test_many_async_waits_take_no_threads(site):
    site.gateway()

    async def work():
        async with AsyncFleet(gateway_url=site.base) as fleet:
            jobs = [await fleet.call("echo", number) for number in range(100)]
            waits = asyncio.gather(*(job.result(120) for job in jobs))
            await asyncio.to_thread(until, lambda: site.redis.info("clients")["blocked_clients"] > 70)
            await asyncio.to_thread(site.worker)
            assert [each.value for each in await waits] == list(range(100))

    asyncio.run(work())


def test_what_cannot_cross_or_is_set_wrongly_is_refused_clearly(tmp_path):
    with Site(tmp_path, tables='[gateway.keys.team]\nkey = "secret"') as site:
        site.gateway()
        with Fleet(gateway_url=site.base, api_key="secret") as fleet:
            with pytest.raises(JobRefused, match="link and link_error .* need redis_url"):
                fleet.speak("Hi", link={"task": "mine.done"})
            with pytest.raises(FleetError, match="forbidden.*admin"):
                fleet.status()
        env = {"SPEECHFLEET_GATEWAY_URL": site.base, "SPEECHFLEET_API_KEY": "wrong"}
        run = site.run("jobs", "list", env=env)
        assert (run.returncode, "invalid_api_key" in run.stderr) == (2, True)
        found = json.loads(site.run("doctor", "--json", env=env | {"SPEECHFLEET_API_KEY": "secret"}).stdout)
        assert [(each["level"], "team" in each["message"]) for each in found] == [
            ("ok", True),
            ("note", True),
        ]
    with (
        Fleet(gateway_url=f"http://127.0.0.1:{free_port()}") as fleet,
        pytest.raises(FleetUnreachable, match="gateway"),
    ):
        fleet.call("echo")
    for wrong in ({"gateway_url": "speech.example"}, {"gateway_url": "http://a:b@c"}, {"api_key": "k"}):
        with pytest.raises(SettingsError):
            Fleet(**wrong)
