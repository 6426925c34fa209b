"""Transcribes 16 kHz PCM from stdin with one of Pipecat's services, and prints the transcript.

voice_agent.py openai|deepgram URL local|server    The last argument says whose VAD ends the turn.
"""

import asyncio
import sys

from pipecat.frames.frames import (
    EndFrame,
    InputAudioRawFrame,
    TranscriptionFrame,
    VADUserStoppedSpeakingFrame,
)
from pipecat.pipeline.pipeline import Pipeline
from pipecat.pipeline.runner import PipelineRunner
from pipecat.pipeline.task import PipelineParams, PipelineTask
from pipecat.processors.frame_processor import FrameProcessor
from pipecat.services.deepgram.stt import DeepgramSTTService
from pipecat.services.openai.stt import OpenAIRealtimeSTTService


class Printer(FrameProcessor):
    async def process_frame(self, frame, direction):
        await super().process_frame(frame, direction)
        if isinstance(frame, TranscriptionFrame):
            print(frame.text)
            await self.task.queue_frame(EndFrame())
        await self.push_frame(frame, direction)


def openai_service(url, vad):
    service = OpenAIRealtimeSTTService(
        api_key="any", base_url=url, turn_detection=None if vad == "server" else False
    )
    return service, lambda: service._session_ready


def deepgram_service(url, vad):
    service = DeepgramSTTService(api_key="any", base_url=url)
    # If Pipecat can't use a base URL, it falls back to Deepgram's own host.
    assert service._client._client_wrapper.get_environment().production == url
    return service, lambda: service._connection


async def main(protocol, url, vad):
    service, is_ready = {"openai": openai_service, "deepgram": deepgram_service}[protocol](url, vad)
    printer = Printer()
    pcm = sys.stdin.buffer.read()
    task = printer.task = PipelineTask(
        Pipeline([service, printer]), params=PipelineParams(audio_in_sample_rate=16_000)
    )
    running = asyncio.create_task(PipelineRunner(handle_sigint=False).run(task))
    while not (is_ready() or running.done()):
        await asyncio.sleep(0.05)
    await task.queue_frames(
        [InputAudioRawFrame(pcm[at : at + 640], 16_000, 1) for at in range(0, len(pcm), 640)]
    )
    if vad == "local":
        await task.queue_frames([VADUserStoppedSpeakingFrame()])
    await running


asyncio.run(main(*sys.argv[1:]))
