"""Transcribes 16 kHz PCM from stdin with one of LiveKit's plugins, and prints each event as a line of JSON.

livekit_agent.py deepgram URL stream|recognize
livekit_agent.py openai URL MODEL
"""

import asyncio
import json
import sys

from livekit import rtc
from livekit.agents.utils import http_context
from livekit.plugins import deepgram, openai

RATE = 16_000
FRAME_SECONDS = 0.05
FRAME_BYTES = round(2 * RATE * FRAME_SECONDS)


def frame(pcm):
    return rtc.AudioFrame(pcm, RATE, 1, len(pcm) // 2)


def show(event):
    text = event.alternatives[0].text if event.alternatives else ""
    print(json.dumps({"type": event.type.value, "text": text}))
    return text


async def speak(stream, pcm):
    """The audio goes at its own pace, since a plugin's own VAD commits whatever has been sent by then."""
    for at in range(0, len(pcm), FRAME_BYTES):
        stream.push_frame(frame(pcm[at : at + FRAME_BYTES]))
        await asyncio.sleep(FRAME_SECONDS)


async def with_deepgram(url, mode, pcm):
    service = deepgram.STT(api_key="any", base_url=url, keyterm=["market"])
    if mode == "recognize":
        show(await service.recognize(frame(pcm)))
        return
    async with service.stream() as stream:
        stream.push_frame(frame(pcm))
        stream.end_input()
        async for event in stream:
            show(event)


async def with_openai(url, model, pcm):
    service = openai.STT(api_key="any", base_url=url, model=model, use_realtime=True)
    async with service.stream() as stream:
        await speak(stream, pcm)
        # This plugin's stream has no end. The recording's last word is "station", and its usage comes after it.
        text = ""
        async for event in stream:
            if event.type.value == "final_transcript":
                text = show(event)
            elif not show(event) and event.type.value == "recognition_usage" and "station" in text:
                break
    await service.aclose()


async def main(plugin, url, option):
    async with http_context.open():
        await {"deepgram": with_deepgram, "openai": with_openai}[plugin](url, option, sys.stdin.buffer.read())


asyncio.run(main(*sys.argv[1:]))
