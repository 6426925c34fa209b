"""Recognisers that have a `generate` method.

A model's transformers processor builds its prompt and decodes its output.
"""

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
from speechfleet.worker.models.transformers_asr.adapter import RecognizedText, RecognizerOptions

#: Model types that take `prompt` as context, such as names. Other models get no prompt, since it would replace their
#: instruction to transcribe.
_CONTEXT_TYPES = ("fun_asr_nano", "qwen3_asr", "vibevoice_asr")
#: A window's token limit is a base, plus an allowance for each second of audio.
_BASE_TOKENS, _TOKENS_PER_SECOND = 32, 16


class GenerativeRecognizer:
    def __init__(self, folder: Path, config: Any, device: str) -> None:
        if type(config) in transformers.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING:
            loader = transformers.AutoModelForSpeechSeq2Seq
        else:
            loader = getattr(transformers, config.architectures[0])
        network = loader.from_pretrained(folder, dtype=half_precision(device, config.dtype))
        self._network = network.eval().to(device)
        self._folder = folder
        self._type = config.model_type
        processor = transformers.AutoProcessor.from_pretrained(folder)
        if isinstance(processor, transformers.ProcessorMixin):
            extractor = processor.feature_extractor
            self._tokenizer = processor.tokenizer
            self._decode = processor.decode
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
        self.supported_options: list[str] = []
        if self._language_key or self._lists_languages:
            self.supported_options.append("language")
        if self._type in _CONTEXT_TYPES:
            self.supported_options += ["prompt", "keywords"]
        # A transducer gets no token limit, since it stops at the end of its audio. transformers would then warn at each
        # call that it uses a default limit, so that warning is silenced.
        warnings.filterwarnings("ignore", "Using the model-agnostic default")
        self._needs_limit = not hasattr(config, "blank_token_id")
        generation = self._network.generation_config
        if generation.eos_token_id is None and not self._needs_limit:
            # Use the pad token as the end token, since with none a batch's finished rows would go on generating.
            generation.eos_token_id = generation.pad_token_id
        self.max_seconds = extractor.chunk_length if self._type == "whisper" else math.inf
        hides_padding = self._has_template or self._type == "whisper" or extractor.return_attention_mask
        self.batching = Batching(
            self._network.device, extractor.sampling_rate, is_on=hides_padding, padding=0.5
        )

    def __call__(self, windows: Sequence[Samples], options: RecognizerOptions) -> list[RecognizedText]:
        return self.batching.run(partial(self._generate, options=options), windows)

    @inference()
    def _generate(self, windows: Sequence[Samples], options: RecognizerOptions) -> list[RecognizedText]:
        network = self._network
        config = self._network.generation_config
        inputs = self._inputs(windows, options).to(network.device, network.dtype)
        inputs.pop("audio_chunk_index", None)
        max_tokens = _BASE_TOKENS + math.ceil(
            _TOKENS_PER_SECOND * max(map(len, windows)) / self.batching.rate
        )
        max_tokens = min(max_tokens, getattr(network.config, "max_target_positions", 2 * max_tokens) - 8)
        settings: dict[str, Any] = (
            {"max_new_tokens": max_tokens, "do_sample": False} if self._needs_limit else {}
        )
        if self._lists_languages and options.language:
            settings["language"] = options.language
        generated = network.generate(**inputs, **settings)
        rows = generated if isinstance(generated, torch.Tensor) else generated.sequences
        if "input_ids" in inputs and not network.config.is_encoder_decoder:
            rows = rows[:, inputs["input_ids"].shape[1] :]
        ends = {config.pad_token_id, *torch.tensor(config.eos_token_id or []).flatten().tolist()}
        return [
            self._read(
                tokens, is_cut=self._needs_limit and len(tokens) >= max_tokens and tokens[-1] not in ends
            )
            for tokens in rows.tolist()
        ]

    def _inputs(self, windows: Sequence[Samples], options: RecognizerOptions) -> Any:
        rate = self.batching.rate
        keywords = list(map(self._strip_control_tokens, options.keywords))
        offered = {
            "model_id": str(self._folder),
            "sampling_rate": rate,
            "format": "wav",
            "keywords": keywords,
        }
        given = {key: value for key, value in offered.items() if key in self._accepted and value}
        listed_keywords = "" if "keywords" in given else ", ".join(keywords)
        if context := " ".join(filter(None, [options.prompt, listed_keywords])):
            given["prompt"] = self._strip_control_tokens(context)
        if key := self._language_key:
            is_required = self._accepted[key].default is inspect.Parameter.empty
            if options.language or is_required:
                given[key] = options.language
        if not self._has_template:
            given |= {"sampling_rate": rate, "return_tensors": "pt", "return_attention_mask": True}
            given["padding"] = "max_length" if self._type == "whisper" else True
        try:
            if isinstance(self._prepare, transformers.FeatureExtractionMixin):
                return self._prepare(list(windows), **given)
            return self._prepare(audio=list(windows), **given)
        except ValueError as error:
            if "language" not in str(error).lower():
                raise
            raise FleetError(
                "invalid_request", f"The model refused the `language` {options.language!r}: {error}"
            ) from None

    def _read(self, tokens: list[int], *, is_cut: bool) -> RecognizedText:
        if self._type == "qwen3_asr":
            parsed = self._decode(tokens, return_format="parsed")
            language = None
            with suppress(ValueError):
                language = language_code(parsed["language"] or "")
            return RecognizedText(parsed["transcription"], language, is_cut=is_cut)
        offered = {"return_format": "transcription_only", "strip_prefix": True}
        accepted = inspect.signature(self._decode).parameters
        given = {key: value for key, value in offered.items() if key in accepted}
        return RecognizedText(self._decode(tokens, skip_special_tokens=True, **given), is_cut=is_cut)

    def _strip_control_tokens(self, text: str) -> str:
        """Remove the model's control tokens from a user's text, repeating in case a removal forms a new token."""
        control_tokens = re.compile("|".join(map(re.escape, self._tokenizer.get_added_vocab())) or "$^")
        while control_tokens.search(text):
            text = control_tokens.sub(" ", text)
        return text
