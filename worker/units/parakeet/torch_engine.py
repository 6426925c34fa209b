"""Parakeet on torch, the engine for CUDA and for Apple's GPU. The network is transformers' own."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import transformers

from speechfleet.worker.audio.samples import RATE, Samples
from speechfleet.worker.units.budget import seconds_that_fit
from speechfleet.worker.units.parakeet.checkpoint import DEVIATION_GUARD, LOG_GUARD, Checkpoint
from speechfleet.worker.units.parakeet.engine import Token, like_lengths

#: The audio in a batch: where the device's memory is the host's, and at most on a card.
_HOST_SECONDS, _MOST_SECONDS = 160, 2400
#: The share of an encoder's batch that may be padding. A card gains more from a large batch than it loses to that.
_HOST_PADDING, _CARD_PADDING = 0.05, 0.25
#: Asking whether all windows are finished waits for the device, so it is asked only after this many steps.
_STEPS_A_CHECK = 16


@dataclass(frozen=True)
class _Search:
    """A row for each window. A step changes these in place, and their shapes never."""

    encoded: torch.Tensor
    lengths: torch.Tensor
    frames: torch.Tensor
    #: The tokens written at this frame so far.
    symbols: torch.Tensor
    last: torch.Tensor
    states: torch.Tensor


class TorchEngine:
    def __init__(self, checkpoint: Checkpoint, device: str, threads: int) -> None:
        torch.set_num_threads(threads)
        transformers.logging.disable_progress_bar()
        self._checkpoint, self._shape, self._device = checkpoint, checkpoint.shape, torch.device(device)
        is_card = self._device.type == "cuda"
        self._network = transformers.ParakeetForTDT.from_pretrained(
            checkpoint.folder, dtype=torch.float32
        ).eval()
        # The activations are too large for float16. The search is a small share of the work, and stays exact.
        is_half = is_card and torch.cuda.get_device_capability(self._device)[0] >= 8
        self._precision = torch.bfloat16 if is_half else torch.float32
        for module in (self._network.encoder.subsampling, self._network.encoder.layers):
            module.to(self._precision)
        self._network.to(self._device)
        self._filters, self._taper, self._durations = (
            torch.tensor(each, device=self._device)
            for each in (checkpoint.mel_filters(), checkpoint.taper(), self._shape.durations)
        )
        self._padding = _CARD_PADDING if is_card else _HOST_PADDING
        self.batch_seconds = _HOST_SECONDS
        if is_card:
            self.batch_seconds = seconds_that_fit(device, self._bytes_a_second(), _MOST_SECONDS)

    def encode(self, windows: Sequence[Samples]) -> list[torch.Tensor]:
        encoded = {}
        for group in like_lengths(list(map(len, windows)), self.batch_seconds * RATE, self._padding):
            with torch.inference_mode():
                features, mask = self._features([windows[index] for index in group])
                heard = self._network.encoder(features.to(self._precision), mask).last_hidden_state
                projected = self._network.encoder_projector(heard.float())
            for index, rows in zip(group, projected, strict=True):
                encoded[index] = rows[: self._checkpoint.frames_in(len(windows[index]))]
        return [encoded[index] for index in range(len(windows))]

    def search(self, windows: Sequence[torch.Tensor]) -> list[list[Token]]:
        with torch.inference_mode():
            lengths = torch.tensor([len(window) for window in windows], device=self._device)
            search = _Search(
                torch.nn.utils.rnn.pad_sequence(list(windows), batch_first=True),
                lengths,
                torch.zeros_like(lengths),
                torch.zeros_like(lengths),
                torch.full_like(lengths, self._shape.blank_token_id),
                torch.zeros(len(windows), self._shape.state_size, device=self._device),
            )
            steps: list[torch.Tensor] = []
            while (search.frames < lengths).any():
                steps += [self._advance(search) for _ in range(_STEPS_A_CHECK)]
            by_window = torch.stack(steps, dim=1).cpu().numpy()
        written = (rows[rows[:, 0] != self._shape.blank_token_id].tolist() for rows in by_window)
        return [[Token(int(id), int(at), int(move), sure) for id, at, move, sure in rows] for rows in written]

    def step(
        self, frames: Sequence[torch.Tensor], tokens: Sequence[int], states: Samples
    ) -> tuple[Samples, Samples]:
        with torch.inference_mode():
            given = (torch.tensor(each, device=self._device) for each in (tokens, states))
            logits, after = self._joint(torch.stack(list(frames)), *given)
            return logits.cpu().numpy(), after.cpu().numpy()

    def _advance(self, search: _Search) -> torch.Tensor:
        """One step, which never waits for the device. Gives each row's token, frame, duration and probability."""
        shape = self._shape
        at = search.frames.clamp(max=search.encoded.shape[1] - 1)
        frames = torch.take_along_dim(search.encoded, at[:, None, None], dim=1)[:, 0]
        logits, after = self._joint(frames, search.last, search.states)
        probabilities, tokens = logits[:, : shape.vocab_size].softmax(dim=1).max(dim=1)
        moves = self._durations[logits[:, shape.vocab_size :].argmax(dim=1)]
        tokens = tokens.masked_fill(search.frames >= search.lengths, shape.blank_token_id)
        is_blank = tokens == shape.blank_token_id
        written = torch.stack([tokens.float(), at.float(), moves.float(), probabilities], dim=1)
        search.last.copy_(torch.where(is_blank, search.last, tokens))
        search.states.copy_(torch.where(is_blank[:, None], search.states, after))
        moves = torch.maximum(moves, (is_blank | (search.symbols + 1 >= shape.max_symbols_per_step)).long())
        search.frames.add_(moves)
        search.symbols.add_(1).mul_(moves == 0)
        return written

    def _joint(
        self, frames: torch.Tensor, tokens: torch.Tensor, states: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        decoder = self._network.decoder
        before, after = states.chunk(2 * self._shape.num_decoder_layers, dim=1), []
        x = decoder.embedding(tokens)
        for layer, weights in enumerate(decoder.lstm.all_weights):
            x, cell = torch.lstm_cell(x, before[2 * layer : 2 * layer + 2], *weights)
            after += [x, cell]
        return self._network.joint(decoder.decoder_projector(x), frames), torch.cat(after, dim=1)

    def _features(self, windows: Sequence[Samples]) -> tuple[torch.Tensor, torch.Tensor]:
        """Windows by frames by bands, and which frames are no padding."""
        shape = self._checkpoint.features
        sound = torch.nn.utils.rnn.pad_sequence(
            [torch.from_numpy(each) for each in windows], batch_first=True
        )
        sound, lengths = (
            sound.to(self._device),
            torch.tensor(list(map(len, windows)), device=self._device)[:, None],
        )
        sound = sound - (shape.preemphasis or 0) * torch.nn.functional.pad(sound[:, :-1], (1, 0))
        sound *= torch.arange(sound.shape[1], device=self._device) < lengths
        spectrum = torch.stft(
            sound, shape.n_fft, shape.hop_length, window=self._taper, pad_mode="constant", return_complex=True
        )
        logs = torch.log(self._filters @ (spectrum.real**2 + spectrum.imag**2) + LOG_GUARD).mT
        mask = torch.arange(logs.shape[1], device=self._device) < lengths // shape.hop_length
        kept, counts = mask[:, :, None], mask.sum(dim=1)[:, None, None]
        centred = (logs - (logs * kept).sum(dim=1, keepdim=True) / counts) * kept
        deviation = (centred.square().sum(dim=1, keepdim=True) / (counts - 1)).sqrt()
        return centred / (deviation + DEVIATION_GUARD), mask

    def _bytes_a_second(self) -> int:
        """The first convolution's output is by far the largest, and three copies of it live at once."""
        shape, frames = self._shape.encoder, RATE // self._checkpoint.features.hop_length
        values = (
            shape.subsampling_conv_channels * frames * shape.num_mel_bins // shape.subsampling_conv_stride**2
        )
        return int(3 * values * self._precision.itemsize)
