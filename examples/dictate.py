"""Dictate through the gateway. It reads 16-bit mono samples at 16 kHz from stdin, or plays a WAV file in real time.

    pip install websockets
    sox -q -d -t raw -r 16000 -c 1 -b 16 -e signed - | python dictate.py
    python dictate.py note.wav --url "ws://127.0.0.1:8470/v1/audio/stream?model=asr-fast"

Set API_KEY if the gateway has keys.
"""

import argparse
import json
import os
import sys
import threading
import time
import wave
from collections.abc import Iterator
from contextlib import suppress
from functools import partial

from websockets.exceptions import ConnectionClosed
from websockets.sync.client import ClientConnection, connect


def play(file: wave.Wave_read) -> Iterator[bytes]:
    while run := file.readframes(file.getframerate() // 10):
        yield run
        time.sleep(0.1)


def speak(socket: ClientConnection, runs: Iterator[bytes]) -> None:
    with suppress(ConnectionClosed):
        for run in runs:
            socket.send(run)
        socket.send(json.dumps({"type": "end"}))


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("wav", nargs="?", type=wave.open)
parser.add_argument("--url", default="ws://127.0.0.1:8470/v1/audio/stream")
options = parser.parse_args()
if options.wav and (options.wav.getnchannels(), options.wav.getsampwidth()) != (1, 2):
    parser.error("the WAV file must be mono, with 16 bits")
rate = options.wav.getframerate() if options.wav else 16_000
url = f"{options.url}{'&' if '?' in options.url else '?'}sample_rate={rate}"
runs = play(options.wav) if options.wav else iter(partial(os.read, 0, 3200), b"")

with connect(
    url, additional_headers={"Authorization": f"Bearer {os.environ.get('API_KEY', 'none')}"}
) as socket:
    threading.Thread(target=speak, args=(socket, runs), daemon=True).start()
    clear = "\r\x1b[K" if sys.stdout.isatty() else ""
    for message in map(json.loads, socket):
        if message["type"] == "error":
            sys.exit(message["error"]["message"])
        if message["type"] == "final":
            print(clear + message["text"], flush=True)
        elif message["type"] == "partial" and clear:
            print(clear + message["text"][-70:], end="", flush=True)
