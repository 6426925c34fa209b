"""Dictate through the gateway, from 16-bit mono samples at 16 kHz on stdin, or from a WAV file sent in real time.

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


def read_in_real_time(file: wave.Wave_read) -> Iterator[bytes]:
    while chunk := file.readframes(file.getframerate() // 10):
        yield chunk
        time.sleep(0.1)


def send_audio(socket: ClientConnection, chunks: Iterator[bytes]) -> None:
    with suppress(ConnectionClosed):
        for chunk in chunks:
            socket.send(chunk)
        socket.send(json.dumps({"type": "end"}))


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("wav", nargs="?", type=wave.open)
parser.add_argument("--url", default="ws://127.0.0.1:8470/v1/audio/stream")
options = parser.parse_args()
if options.wav and (options.wav.getnchannels(), options.wav.getsampwidth()) != (1, 2):
    parser.error("the WAV file must be mono, with 16 bits")
if options.wav:
    rate = options.wav.getframerate()
    chunks = read_in_real_time(options.wav)
else:
    rate = 16_000
    chunks = iter(partial(os.read, sys.stdin.fileno(), 3200), b"")
separator = "&" if "?" in options.url else "?"
url = f"{options.url}{separator}sample_rate={rate}"
key = os.environ.get("API_KEY", "none")

with connect(url, additional_headers={"Authorization": f"Bearer {key}"}) as socket:
    threading.Thread(target=send_audio, args=(socket, chunks), daemon=True).start()
    # On a terminal, each text overwrites the partial text before it.
    clear = "\r\x1b[K" if sys.stdout.isatty() else ""
    for message in map(json.loads, socket):
        if message["type"] == "error":
            sys.exit(message["error"]["message"])
        if message["type"] == "final":
            print(clear + message["text"], flush=True)
        elif message["type"] == "partial" and clear:
            print(clear + message["text"][-70:], end="", flush=True)
