"""Recognisers with a `generate`. Each one's own processor builds its prompt and reads its answer."""

import inspect
import math
import re
import warnings
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

from speechfleet.contract.errors import FleetError
from speechfleet.contract.languages import language_code
from speechfleet.worker.audio.samples import Samples
from speechfleet.worker.models.runtime.pretrained import Batching, half_precision
from speechfleet.worker.models.runtime.torch_layers import inference
from speechfleet.worker.models.transformers_asr.adapter import Heard, Options

#: Their processors' `prompt` is context, such as names. Other models' replaces the instruction to transcribe.
_CONTEXT_TYPES = ("fun_asr_nano", "qwen3_asr", "vibevoice_asr")
#: A window may have this many tokens, and this many more for each second.
_SPARE_TOKENS, _TOKENS_A_SECOND = 32, 16


class GenerativeRecognizer:
    def __init__(self, folder: Path, config: Any, device: str) -> None:
        is_listed = type(config) in transformers.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING
        loader = (
            transformers.AutoModelForSpeechSeq2Seq
            if is_listed
            else getattr(transformers, config.architectures[0])
        )
        self._network = (
            loader.from_pretrained(folder, dtype=half_precision(device, config.dtype)).eval().to(device)
        )
        self._folder, self._type = folder, config.model_type
        processor = transformers.AutoProcessor.from_pretrained(folder)
        if isinstance(processor, transformers.ProcessorMixin):
            extractor, self._tokenizer, self._decode = (
                processor.feature_extractor,
                processor.tokenizer,
                processor.decode,
            )
            self._prepare = getattr(processor, "apply_transcription_request", processor)
        else:
            self._prepare = extractor = transformers.AutoFeatureExtractor.from_pretrained(folder)
            self._tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
            self._decode = self._tokenizer.decode
        self._has_template = hasattr(processor, "apply_transcription_request")
        self._accepted = inspect.signature(self._prepare).parameters
        self._language_key = next(
            (key for key in ("source_language", "language") if key in self._accepted), None
        )
        self._lists_languages = bool(getattr(self._network.generation_config, "lang_to_id", None))
        self.takes = ["language"] if self._language_key or self._lists_languages else []
        self.takes += ["prompt", "keywords"] if self._type in _CONTEXT_TYPES else []
        # A transducer ends with its sound. transformers works that limit out, and then warns of it at each call.
        warnings.filterwarnings("ignore", "Using the model-agnostic default")
        self._needs_limit = not hasattr(config, "blank_token_id")
        if (generation := self._network.generation_config).eos_token_id is None and not self._needs_limit:
            generation.eos_token_id = (
                generation.pad_token_id
            )  # With none, a batch's finished rows go on writing.
        self.max_seconds = extractor.chunk_length if self._type == "whisper" else math.inf
        hides_padding = self._has_template or self._type == "whisper" or extractor.return_attention_mask
        self.batching = Batching(
            self._network.device, extractor.sampling_rate, is_on=hides_padding, padding=0.5
        )

    def __call__(self, sounds: Sequence[Samples], options: Options) -> list[Heard]:
        return self.batching.run(partial(self._generate, options=options), sounds)

    @inference()
    def _generate(self, sounds: Sequence[Samples], options: Options) -> list[Heard]:
        network, config = self._network, self._network.generation_config
        inputs = self._inputs(sounds, options).to(network.device, network.dtype)
        inputs.pop("audio_chunk_index", None)
        most = _SPARE_TOKENS + math.ceil(_TOKENS_A_SECOND * max(map(len, sounds)) / self.batching.rate)
        most = min(most, getattr(network.config, "max_target_positions", 2 * most) - 8)
        settings: dict[str, Any] = {"max_new_tokens": most, "do_sample": False} if self._needs_limit else {}
        if self._lists_languages and options.language:
            settings["language"] = options.language
        made = network.generate(**inputs, **settings)
        rows = made if isinstance(made, torch.Tensor) else made.sequences
        if "input_ids" in inputs and not network.config.is_encoder_decoder:
            rows = rows[:, inputs["input_ids"].shape[1] :]
        ends = {config.pad_token_id, *torch.tensor(config.eos_token_id or []).flatten().tolist()}
        return [
            self._read(tokens, is_cut=self._needs_limit and len(tokens) >= most and tokens[-1] not in ends)
            for tokens in rows.tolist()
        ]

    def _inputs(self, sounds: Sequence[Samples], options: Options) -> Any:
        rate, prompt, keywords = (
            self.batching.rate,
            options.prompt,
            list(map(self._as_text, options.keywords)),
        )
        offered = {
            "model_id": str(self._folder),
            "sampling_rate": rate,
            "format": "wav",
            "keywords": keywords,
        }
        given = {key: value for key, value in offered.items() if key in self._accepted and value}
        if context := " ".join(filter(None, [prompt, "" if "keywords" in given else ", ".join(keywords)])):
            given["prompt"] = self._as_text(context)
        if (key := self._language_key) and (
            options.language or self._accepted[key].default is inspect.Parameter.empty
        ):
            given[key] = options.language
        if not self._has_template:
            given |= {"sampling_rate": rate, "return_tensors": "pt", "return_attention_mask": True}
            given["padding"] = "max_length" if self._type == "whisper" else True
        try:
            if isinstance(self._prepare, transformers.FeatureExtractionMixin):
                return self._prepare(list(sounds), **given)
            return self._prepare(audio=list(sounds), **given)
        except ValueError as error:
            if "language" not in str(error).lower():
                raise
            raise FleetError(
                "invalid_request", f"The model refused the `language` {options.language!r}: {error}"
            ) from None

    def _read(self, tokens: list[int], *, is_cut: bool) -> Heard:
        if self._type == "qwen3_asr":
            parsed, language = self._decode(tokens, return_format="parsed"), None
            with suppress(ValueError):
                language = language_code(parsed["language"] or "")
            return Heard(parsed["transcription"], language, is_cut=is_cut)
        offered = {"return_format": "transcription_only", "strip_prefix": True}
        own = {
            key: value for key, value in offered.items() if key in inspect.signature(self._decode).parameters
        }
        return Heard(self._decode(tokens, skip_special_tokens=True, **own), is_cut=is_cut)

    def _as_text(self, text: str) -> str:
        """With none of the tokens that steer the model."""
        marks = re.compile("|".join(map(re.escape, self._tokenizer.get_added_vocab())) or "$^")
        while marks.search(text):
            text = marks.sub(" ", text)
        return text
