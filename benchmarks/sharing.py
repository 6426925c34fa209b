"""What one team's load costs another: a server's memory, a webhook's delay, and a job's wait. For Linux.

make bench-sharing
"""

import json
import socket
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import psutil
from websockets.sync.client import connect
from wyoming.audio import AudioChunk, AudioStop
from wyoming.event import read_event, write_event

from harness.report import print_table
from rig import media, until
from rig.receiver import Receiver
from rig.site import UNITS, Site, free_port
from speechfleet.client import Fleet

WARM_SESSIONS, SESSIONS = 200, 5_000
HANGING_WEBHOOKS = 1_000
SILENCE = bytes(3_200)


def dictation(port: int) -> None:
    with connect(f"ws://127.0.0.1:{port}/v1/audio/stream?api_key=a") as session:
        session.send(SILENCE)
        session.send('{"type": "end"}')
        session.recv()


def realtime(port: int) -> None:
    with connect(f"ws://127.0.0.1:{port}/v1/realtime?api_key=a") as session:
        session.send(json.dumps({"type": "input_audio_buffer.append", "audio": "AAAA" * len(SILENCE)}))
        session.send('{"type": "input_audio_buffer.clear"}')
        while json.loads(session.recv())["type"] != "input_audio_buffer.cleared":
            continue


def wyoming(port: int) -> None:
    with socket.create_connection(("127.0.0.1", port)) as connection, connection.makefile("rwb") as stream:
        for event in (AudioChunk(16_000, 2, 1, SILENCE), AudioStop()):
            write_event(event.event(), stream)
        read_event(stream)


def sessions(site: Site) -> None:
    def resident_after(count: int, session: Callable[[int], None], port: int, pid: int) -> str:
        for _ in range(count):
            session(port)
        return f"{psutil.Process(pid).memory_info().rss / 2**20:.0f} MiB"

    port = free_port()
    servers = {wyoming: (port, site.start("wyoming", "--port", str(port), log="wyoming").pid)}
    until(lambda: "Wyoming is at" in site.log("wyoming"))
    for session in (dictation, realtime):
        pid = site.gateway().pid
        servers[session] = site.port, pid
    rows = [
        [session.__name__, *(resident_after(count, session, *server) for count in (WARM_SESSIONS, SESSIONS))]
        for session, server in servers.items()
    ]
    print_table(("Protocol", f"After {WARM_SESSIONS} sessions", f"After {SESSIONS:,} more"), rows)


def webhooks(site: Site, receivers: dict[str, Receiver]) -> None:
    woken = threading.Event()
    receivers["a"].on_event = lambda _: woken.wait()
    for key, count in (("a", HANGING_WEBHOOKS), ("b", 1)):
        job = {"task": "call", "unit": "echo", "webhook": receivers[key].url}
        for _ in range(count):
            site.http.post("/v1/jobs", json=job, headers={"X-API-Key": key}).raise_for_status()
    for key in "ab":
        start = time.monotonic()
        site.http.post("/v1/jobs/cancel", headers={"X-API-Key": key})
    until(lambda: receivers["b"].events)
    print(
        f"Behind {HANGING_WEBHOOKS:,} webhooks that hang, another key's took {time.monotonic() - start:.2f} s."
    )
    woken.set()


def turns(site: Site) -> None:
    long = media.save(site.folder / "long.wav", np.tile(media.speech(), 300))
    short = media.save(site.folder / "short.wav", media.speech())
    with Fleet(gateway_url=site.base, api_key="a") as one, Fleet(gateway_url=site.base, api_key="b") as other:
        recording = one.transcribe(long, language="en")
        until(lambda: recording.info().progress > 0.05, 120)
        start = time.monotonic()
        other.transcribe(short, language="en").result()
        waited = time.monotonic() - start
        minutes = recording.result().duration / 60
    rest = time.monotonic() - start
    print(
        f"A clip took {waited:.1f} s beside another key's {minutes:.0f} minutes, whose rest took {rest:.0f} s."
    )


def main() -> None:
    receivers = {key: Receiver() for key in "ab"}
    keys = (
        f'[gateway.keys.{key}]\nkey = "{key}"\nwebhook_prefixes = ["{receiver.url}"]\nwebhook_secret = "{key}"\n'
        for key, receiver in receivers.items()
    )
    with tempfile.TemporaryDirectory() as folder, Site(Path(folder), tables=UNITS + "".join(keys)) as site:
        site.gateway()
        webhooks(site, receivers)
        site.worker()
        turns(site)
        sessions(site)


if __name__ == "__main__":
    main()
