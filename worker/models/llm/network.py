"""A chat model in transformers: loading it, setting up a row for each answer, and measuring its memory."""

import inspect
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import psutil
import torch
import transformers
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from speechfleet.contract.requests import GenerateRequest
from speechfleet.contract.results import MemoryUse
from speechfleet.worker.models.llm.decoder import DecodeRow
from speechfleet.worker.models.llm.packing import pack_weights
from speechfleet.worker.models.runtime.torch_layers import inference

#: A lower temperature is treated as greedy, since dividing the logits by it would overflow.
_MIN_TEMPERATURE = 1e-4
#: The settings of a model's generation_config.json that are ignored. In order: sampling, which only a request may ask
#: for; a static KV cache; limits whose cut-off would be mistaken for a natural end; and ways to make several tokens per
#: decode step.
_IGNORED_GENERATION_SETTINGS = (
    *("do_sample", "temperature", "top_k", "top_p", "min_p", "penalty_alpha", "dola_layers"),
    *("cache_implementation", "max_length", "max_time", "stop_strings", "forced_eos_token_id"),
    *("num_return_sequences", "prompt_lookup_num_tokens", "assistant_early_exit", "use_mtp"),
)


def is_greedy(request: GenerateRequest) -> bool:
    return (request.temperature or 0) < _MIN_TEMPERATURE


def context_limit(config: Any) -> int | None:
    """The model's context length in tokens, if its config gives one."""
    limits = (
        getattr(config.get_text_config(), name, None) for name in ("max_position_embeddings", "n_positions")
    )
    return next(filter(None, limits), None)


def _needs_float32(device: str, stored: Any) -> bool:
    """Whether a model whose weights are stored in the type `stored` must compute in float32 on the device."""
    if device == "cpu":
        return True  # 16-bit rounding makes greedy text differ with and without the KV cache.
    # GPUs before Ampere only emulate bfloat16. float16 is no substitute, since some models' activations overflow it.
    return (
        device.startswith("cuda")
        and stored == torch.bfloat16
        and torch.cuda.get_device_capability(device)[0] < 8
    )


def _can_share_cache(model: Any) -> bool:
    """Whether answers can be batched in one KV cache.

    They can't if the model has recurrent state, or if its RoPE scaling depends on the batch's longest row.
    """
    rope = str(getattr(model.config.get_text_config(), "rope_parameters", ""))
    parameters = inspect.signature(model.forward).parameters.keys()
    if (
        not {"position_ids", "logits_to_keep", "cache"} <= parameters
        or "dynamic" in rope
        or "longrope" in rope
    ):
        return False
    layers = {type(each) for each in DynamicCache(config=model.config).layers}
    return layers <= {DynamicLayer, DynamicSlidingWindowLayer}


class LlmNetwork:
    def __init__(self, folder: Path, device: str, dtype: str, end_token: int | None) -> None:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        self.is_causal = not config.is_encoder_decoder
        loader = transformers.AutoModelForCausalLM if self.is_causal else transformers.AutoModelForSeq2SeqLM
        is_widened = dtype == "auto" and _needs_float32(device, config.dtype)
        model = loader.from_pretrained(
            folder, dtype="float32" if is_widened else dtype, trust_remote_code=False
        )
        self.model = model.to(device).eval()
        if is_widened and device == "cpu" and config.dtype in (torch.bfloat16, torch.float16):
            pack_weights(self.model)
        generation_config = self.model.generation_config
        self._sampling = {name: getattr(generation_config, name) for name in ("top_k", "top_p", "min_p")}
        for name in _IGNORED_GENERATION_SETTINGS:
            setattr(generation_config, name, None)
        if generation_config.decoder_start_token_id is None:
            generation_config.decoder_start_token_id = generation_config.bos_token_id
        ends = generation_config.eos_token_id
        if not isinstance(ends, list):
            ends = [ends]
        self.end_tokens: list[int] = [each for each in (*ends, end_token) if each is not None]
        self.shares_cache = self.is_causal and _can_share_cache(self.model)
        self._device = torch.device(device)
        self._process = psutil.Process()
        self._peak = 0

    def warm_up(self, prompt: Sequence[int]) -> None:
        inputs = torch.tensor([prompt], device=self._device)
        decoder_inputs = {} if self.is_causal else {"decoder_input_ids": inputs}
        with inference():
            self.model(inputs, use_cache=False, **decoder_inputs)

    @inference()
    def begin(
        self,
        request: GenerateRequest,
        prompt: Sequence[int],
        generated: Sequence[int],
        count: int,
        use_cache: bool,
    ) -> DecodeRow:
        """The decoding state for up to `count` more tokens of an answer.

        transformers' `generate` builds it from the model's and the request's settings, but decodes nothing.
        """
        options: dict[str, Any] = {"repetition_penalty": request.repetition_penalty}
        if not is_greedy(request):
            options |= self._sampling | {"temperature": request.temperature}
            options["top_p"] = request.top_p or options["top_p"]
        if not self.is_causal:
            first = self.model.generation_config.decoder_start_token_id
            options["decoder_input_ids"] = torch.tensor([[first, *generated]], device=self._device)
        inputs = torch.tensor([[*prompt, *generated] if self.is_causal else prompt], device=self._device)

        def as_row(
            model: Any,
            input_ids: Any,
            logits_processor: Any,
            stopping_criteria: Any,
            generation_config: Any,
            **model_inputs: Any,
        ) -> DecodeRow:
            is_shared = use_cache and self.shares_cache
            return DecodeRow(
                input_ids, logits_processor, not is_greedy(request), None if is_shared else model_inputs
            )

        row: DecodeRow = self.model.generate(
            input_ids=inputs,
            attention_mask=torch.ones_like(inputs),
            max_new_tokens=count,
            use_cache=use_cache,
            do_sample=not is_greedy(request),
            num_beams=1,
            eos_token_id=self.end_tokens or None,
            pad_token_id=self.end_tokens[0] if self.end_tokens else None,
            custom_generate=as_row,
            **{name: value for name, value in options.items() if value is not None},
        )
        return row

    def reset_peak(self) -> None:
        self._peak = 0
        if self._device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(self._device)

    def memory(self) -> MemoryUse:
        """The memory in use. Only CUDA tracks its peak, so elsewhere the peak is the max over calls of this method."""
        if self._device.type == "cuda":
            allocated = torch.cuda.memory_allocated(self._device)
            reserved = torch.cuda.memory_reserved(self._device)
            self._peak = torch.cuda.max_memory_allocated(self._device)
        elif self._device.type == "mps":
            allocated = torch.mps.current_allocated_memory()
            reserved = torch.mps.driver_allocated_memory()
        else:
            allocated = reserved = self._process.memory_info().rss
        self._peak = max(self._peak, allocated)
        return MemoryUse(allocated=allocated, reserved=reserved, peak=self._peak)
