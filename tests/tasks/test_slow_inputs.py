"""An input that doesn't come holds up only its own job."""

import http.server
import threading
from contextlib import ExitStack, suppress

import pytest

from rig import media, until, words
from rig.site import UNITS, Site
from speechfleet.store import keys


class SlowServer(http.server.ThreadingHTTPServer):
    """An HTTP server that holds each request until `may_answer` is set, and then sends the sample."""

    def __init__(self, sample):
        asked, may_answer = [], threading.Event()

        class Handler(http.server.BaseHTTPRequestHandler):
            def do_GET(self):
                asked.append(self.path)
                may_answer.wait()
                with suppress(ConnectionError):
                    self.send_response(200)
                    self.end_headers()
                    self.wfile.write(sample.read_bytes())

        self.request_queue_size = 100
        super().__init__(("127.0.0.1", 0), Handler)
        self.asked, self.may_answer = asked, may_answer
        self.host = f"127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.01,)).start()

    def close(self):
        self.may_answer.set()
        self.shutdown()
        self.server_close()


@pytest.fixture
def make(tmp_path, sample):
    def make(**env):
        site = stack.enter_context(Site(tmp_path, tables=UNITS))
        site.slow = site.closing(SlowServer(sample))
        site.process = site.worker(env={"SPEECHFLEET_INPUT_ROOTS": f'["http://{site.slow.host}/"]', **env})
        return site

    with ExitStack() as stack:
        yield make


def send_slow(site, count=1):
    app = site.producer()
    fields = {"audio": f"http://{site.slow.host}/a.wav?secret", "language": "en"}
    ids = [
        app.send_task("speechfleet.transcribe", kwargs=fields, queue="unit.asr.low").id for _ in range(count)
    ]
    until(lambda: all(site.redis.exists(keys.record(each)) for each in ids))
    return list(map(site.fleet.job, ids))


def test_other_jobs_run_meanwhile_and_a_cancel_frees_the_lease_at_once(make, sample):
    site = make()
    (slow,) = send_slow(site)
    until(lambda: slow.info().activity == f"waiting for its audio from {site.slow.host}")
    for priority in ("high", "low"):
        assert site.fleet.call("echo", 1, priority=priority).result(20).value == 1
    assert words(site.fleet.transcribe(sample, language="en").result(50).text) == words(media.TEXT)
    assert slow.state == "running"
    assert len(site.slow.asked) == 1
    slow.cancel()
    until(lambda: site.redis.exists(keys.result(slow.id)) and not site.redis.exists(keys.LEASES), 10)


def test_audio_that_comes_late_is_run_without_a_second_download_also_past_a_backlog(make):
    site = make()
    (slow,) = send_slow(site)
    until(lambda: slow.info().activity)
    backlog = [site.fleet.call("echo", {"sleep": 0.1}) for _ in range(2000)]
    backlog[0].result(30)
    site.slow.may_answer.set()
    assert words(slow.result(120).text) == words(media.TEXT)
    assert len(site.slow.asked) == 1
    assert slow.info().tries == 1
    assert backlog[-1].state == "queued"


def test_input_that_passes_its_time_limit_fails_alone_and_kills_nothing(make):
    site = make(SPEECHFLEET_UNITS__ASR__LOAD_LIMIT_SECONDS="3")
    child = site.fleet.call("echo", {"about": 1}).result(30).value["pid"]
    (slow,) = send_slow(site)
    until(lambda: slow.state == "failed")
    assert slow.info().error.code == "timeout"
    assert site.fleet.call("echo", {"about": 1}).result(30).value["pid"] == child


def test_worker_that_shuts_down_puts_the_waiting_job_back(make):
    site = make()
    (slow,) = send_slow(site)
    until(lambda: slow.info().activity)
    site.process.terminate()
    assert site.process.wait(30) == 0
    assert slow.state == "queued"
    assert site.redis.exists(keys.LEASES) == 0


@pytest.mark.slow
def test_jobs_of_one_slow_server_do_not_pile_up_in_the_worker(make):
    site = make()
    jobs = send_slow(site, 20)
    until(lambda: all(job.info().activity for job in jobs[16:]))
    assert len(site.slow.asked) == 16
    assert site.fleet.call("echo", 1).result(20).value == 1
