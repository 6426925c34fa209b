"""The `clone` kind's model: Pocket TTS in transformers."""

import hashlib
import json
import math
import re
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from speechfleet.contract.errors import FleetError
from speechfleet.contract.kinds import CloneSettings
from speechfleet.worker.audio.reference import reference_speech
from speechfleet.worker.audio.samples import Samples
from speechfleet.worker.audio.source import Source
from speechfleet.worker.audio.speaker import Arrays, Speaker
from speechfleet.worker.models.base import LoadContext, Model
from speechfleet.worker.models.clone.files import CODEC_FILE, PROCESSOR_FILE, codec_folder
from speechfleet.worker.models.clone.processor import CloneProcessor
from speechfleet.worker.models.runtime.pretrained import begin_loading
from speechfleet.worker.models.runtime.weights import SavedModel
from speechfleet.worker.models.synthesis.utterances import TtsAudio, TtsInput

_MAX_REFERENCE_SECONDS = 30
#: Part of the speaker cache's keys. Raise it when `extract` changes, so that old entries miss.
_EXTRACTION_VERSION = 1


class CloneModel(Model[TtsInput | Speaker, list[TtsAudio] | Arrays]):
    def __init__(self, settings: CloneSettings, context: LoadContext) -> None:
        self._device = context.device
        self._derive = context.derive
        folder = begin_loading(settings, context)
        model_type = transformers.AutoConfig.from_pretrained(folder).model_type
        if model_type != "pocket_tts":
            raise FleetError(
                "load_failed", f"A clone unit runs Pocket TTS, and {settings.model} is a {model_type} model."
            )
        self._processor = _open_processor(folder, codec_folder(folder, settings, context))
        self._network = transformers.PocketTTSForConditionalGeneration.from_pretrained(folder).eval()
        self._rate: int = self._processor.feature_extractor.sampling_rate
        super().__init__(partial(CloneProcessor, settings, self._rate))
        #: The model's name in the speaker cache's keys.
        self.identity = f"pocket_tts-{self._digest()}"
        for module in (self._network, self._processor.audio_tokenizer):
            module.to(context.device)
        # Warm up now, so that a missing library or a full device fails the load and not the first job.
        self._generate(
            self._encode(np.ones(self._rate // 4, np.float32)), self._apply_template("Hi."), frames=2
        )

    def run(self, inputs: Sequence[TtsInput | Speaker]) -> list[list[TtsAudio] | Arrays]:
        """Synthesise each `TtsInput`, and encode each `Speaker` into the audio prompt that its utterances will use."""
        return [
            self._derive(each, self.identity, self.extract)
            if isinstance(each, Speaker)
            else [self._synthesize(each.voice, chunk) for chunk in each.chunks]
            for each in inputs
        ]

    def extract(self, reference: Source) -> Arrays:
        samples = reference_speech(reference, self._rate, _MAX_REFERENCE_SECONDS)
        return self._encode(samples * np.float32(0.9 / max(np.abs(samples).max(), 1e-4)))

    def _apply_template(self, words: str) -> str:
        """Normalise text by the model's template, and strip special tokens so that a text can't steer the model."""
        processor = self._processor
        text = processor.apply_chat_template([{"role": "user", "content": [{"type": "text", "text": words}]}])
        special = "|".join(
            map(re.escape, processor.tokenizer.all_special_tokens + processor.placeholder_tokens)
        )
        while re.search(special, text):
            text = re.sub(special, "", text)
        return str(text)

    def _synthesize(self, prompt: Arrays, letters: Sequence[str]) -> TtsAudio:
        text = self._apply_template("".join(letters))
        # Compute transformers' default length limit here, so that speech that reaches it is reported as incomplete.
        count = len(self._processor.tokenizer.encode(text, add_special_tokens=False))
        frames = math.ceil((count / 3 + 2) * self._network.config.frame_rate)
        samples, used = self._generate(prompt, text, frames)
        return TtsAudio(samples, is_complete=used < frames)

    def _encode(self, samples: Samples) -> Arrays:
        codec = self._processor.audio_tokenizer
        features = self._processor.feature_extractor([samples], sampling_rate=self._rate).to(self._device)
        with torch.inference_mode():
            encoded = codec.encode(features["input_values"].to(codec.dtype), features["padding_mask"])
        return {"latents": encoded.latents[0][encoded.latents_mask[0].bool()].float().cpu().numpy()}

    def _generate(self, prompt: Arrays, text: str, frames: int) -> tuple[Samples, int]:
        processor = self._processor
        text = f"{processor.audio_prompt_bos_token or ''}{processor.audio_token}{text}{processor.audio_bos_token}"
        latents = torch.tensor(prompt["latents"], dtype=self._network.dtype)
        inputs = processor(text=text, audio_prompt_latents=[latents], return_tensors="pt").to(self._device)
        with torch.inference_mode():
            (generated,) = self._network.generate(
                **inputs, max_new_tokens=frames, return_dict_in_generate=False
            )
            return processor.decode(generated).numpy(), len(generated)

    def _digest(self) -> str:
        """Hash the weights themselves, since a model's files can change while its name stays the same."""
        digest = hashlib.sha256(
            f"{_EXTRACTION_VERSION} {self._processor.feature_extractor.to_json_string()}".encode()
        )
        for module in (self._network, self._processor.audio_tokenizer):
            digest.update(module.config.to_json_string().encode())
            for name, tensor in sorted(module.state_dict().items()):
                digest.update(name.encode())
                digest.update(tensor.contiguous().reshape(-1).view(torch.uint8).numpy())
        return digest.hexdigest()[:32]


def _open_processor(folder: Path, codec: Path) -> Any:
    """Load transformers' processor from a copy of its config that points to the local `codec` folder.

    With the original config, transformers would download the codec's latest revision.
    """
    config = SavedModel(folder).json(PROCESSOR_FILE)
    config["audio_tokenizer"] = {
        "audio_tokenizer_class": "PocketTTSAudioTokenizerModel",
        "audio_tokenizer_name_or_path": str(codec.resolve()),
    }
    with tempfile.TemporaryDirectory() as copy:
        for path in folder.iterdir():
            if path.name not in (PROCESSOR_FILE, CODEC_FILE):
                Path(copy, path.name).symlink_to(path.resolve())
        Path(copy, PROCESSOR_FILE).write_text(json.dumps(config))
        return transformers.PocketTTSProcessor.from_pretrained(copy)
