"""Running a batch's sentences through the vocoder, a tile at a time, and as CUDA graphs where there are any."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from speechfleet.worker.audio.samples import Samples
from speechfleet.worker.models.kokoro.frames import FRAME, Frames
from speechfleet.worker.models.kokoro.snake import Cores
from speechfleet.worker.models.kokoro.tiles import lay_out, pack, spans_of
from speechfleet.worker.models.kokoro.transfers import finish_copies, start_copy_to_host
from speechfleet.worker.models.kokoro.vocoder import Vocoder
from speechfleet.worker.models.runtime.cuda_graphs import CudaGraphs

#: The lengths of the tiles that have a CUDA graph, in frames. The longest, of 51 s, decides what the graphs hold.
TILE_FRAMES = (128, 256, 512, 1024, 2048)


class VocoderGraphs:
    """The vocoder's CUDA graphs, with the fixed tensors that they read and write."""

    def __init__(self, vocoder: Vocoder, graphs: CudaGraphs, example: Frames) -> None:
        self._vocoder, self._graphs = vocoder, graphs
        self._tile = lay_out([example], TILE_FRAMES[-1])
        self._audio = example.features.new_zeros(TILE_FRAMES[-1], FRAME)
        self.renew()

    def renew(self) -> None:
        """Drop any graphs, and record the longest tile's. Shorter tiles reuse its memory."""
        self._graphs.clear()
        self._graphs.verify(self._run, TILE_FRAMES[-1:], self._audio.zero_, [self._audio])

    def fits(self, length: int) -> bool:
        return self._graphs.is_on and length <= len(self._audio)

    def __call__(self, sentences: Sequence[Frames], length: int) -> Tensor:
        """The tile's audio, which the next call overwrites."""
        length = self._graphs.bucket(length, TILE_FRAMES)
        for fixed, new in zip(self._tile.head(length), lay_out(sentences, length), strict=True):
            fixed.copy_(new)
        self._graphs.run(self._run, length)
        return self._audio[:length]

    def _run(self, length: int) -> None:
        self._audio[:length] = self._vocoder(self._tile.head(length), Cores())


class TiledVocoder:
    def __init__(self, vocoder: Vocoder, device: torch.device, threads: int) -> None:
        self._vocoder, self._device = vocoder, device
        self._pool = ThreadPoolExecutor(threads, initializer=_use_one_core)
        self._graphs: VocoderGraphs | None = None

    def record_graphs(self, example: Frames) -> None:
        """Use CUDA graphs from now on, if the device has them and they give the example's eager audio."""
        graphs = CudaGraphs(self._device, "Kokoro's vocoder")
        if graphs.is_on:
            self._graphs = VocoderGraphs(self._vocoder, graphs, example)

    def __call__(self, sentences: Sequence[Frames]) -> list[Samples]:
        """Each sentence's samples, as [frames, FRAME]. The host queues every tile before it waits for any."""
        if self._vocoder.adopt_builds() and self._graphs:
            self._graphs.renew()
        audio: dict[int, Samples] = {}
        for indices in pack([len(each.pitch) for each in sentences], TILE_FRAMES[-1]):
            members = [sentences[index] for index in indices]
            spans = spans_of(members)
            samples = start_copy_to_host(self._vocode(members, spans[-1].stop)).numpy()
            audio |= {index: samples[span] for index, span in zip(indices, spans, strict=True)}
        finish_copies(self._device)
        # A NaN spreads to a tile's other sentences. After an error the batcher runs each job alone, so only one fails.
        if not all(np.isfinite(samples[:, 0]).all() for samples in audio.values()):
            raise FloatingPointError("Kokoro's vocoder overflowed. Set the unit's precision to float32.")
        return [audio[index] for index in range(len(sentences))]

    def _vocode(self, sentences: Sequence[Frames], length: int) -> Tensor:
        if self._graphs and self._graphs.fits(length):
            return self._graphs(sentences, length)
        threads = torch.get_num_threads() if self._device.type == "cpu" else 1
        cores = Cores(threads, self._pool.map) if threads > 1 else Cores()
        return self._vocoder(lay_out(sentences, length), cores)


def _use_one_core() -> None:
    # A thread's first call to torch resets its thread count to the process's. Make that call now, so that it can't undo
    # the next line.
    torch.get_num_threads()
    torch.set_num_threads(1)
