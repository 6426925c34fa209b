"""The model itself: loading it, setting it up for an answer, and measuring its memory."""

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
from speechfleet.worker.models.llm.decoder import Row
from speechfleet.worker.models.llm.packing import pack_weights
from speechfleet.worker.models.runtime.torch_layers import inference

#: Below this, dividing by it overflows, and the likeliest token would win anyway.
_MIN_TEMPERATURE = 1e-4
#: What a model's generation_config.json may not decide: sampling, which only a request may ask for, a cache of a
#: fixed size, an end that would pass for the model's own, and any way to make several tokens in a step.
_OVERRULED = (
    *("do_sample", "temperature", "top_k", "top_p", "min_p", "penalty_alpha", "dola_layers"),
    *("cache_implementation", "max_length", "max_time", "stop_strings", "forced_eos_token_id"),
    *("num_return_sequences", "prompt_lookup_num_tokens", "assistant_early_exit", "use_mtp"),
)


def is_greedy(request: GenerateRequest) -> bool:
    return (request.temperature or 0) < _MIN_TEMPERATURE


def context_limit(config: Any) -> int | None:
    """The most tokens that a model takes, if its configuration says."""
    limits = (
        getattr(config.get_text_config(), name, None) for name in ("max_position_embeddings", "n_positions")
    )
    return next(filter(None, limits), None)


def _can_share_cache(model: Any) -> bool:
    """Not with recurrent state, nor where positions are scaled by the longest row in the batch."""
    rope = str(getattr(model.config.get_text_config(), "rope_parameters", ""))
    return (
        {"position_ids", "logits_to_keep", "cache"} <= inspect.signature(model.forward).parameters.keys()
        and not ("dynamic" in rope or "longrope" in rope)
        and {type(each) for each in DynamicCache(config=model.config).layers}
        <= {DynamicLayer, DynamicSlidingWindowLayer}
    )


class Network:
    def __init__(self, folder: Path, device: str, dtype: str, end_token: int | None) -> None:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        self.continues = not config.is_encoder_decoder
        kind = transformers.AutoModelForCausalLM if self.continues else transformers.AutoModelForSeq2SeqLM
        # With 16 bits, rounding alone makes greedy text differ with and without the cache.
        is_widened = (dtype, device) == ("auto", "cpu")
        model = kind.from_pretrained(
            folder, dtype="float32" if is_widened else dtype, trust_remote_code=False
        )
        self.model = model.to(device).eval()
        if is_widened and config.dtype in (torch.bfloat16, torch.float16):
            pack_weights(self.model)
        own = self.model.generation_config
        self._sampling = {name: getattr(own, name) for name in ("top_k", "top_p", "min_p")}
        for name in _OVERRULED:
            setattr(own, name, None)
        if own.decoder_start_token_id is None:
            own.decoder_start_token_id = own.bos_token_id
        ends = own.eos_token_id if isinstance(own.eos_token_id, list) else [own.eos_token_id]
        self.ends: list[int] = [each for each in (*ends, end_token) if each is not None]
        self.shares_cache = self.continues and _can_share_cache(self.model)
        self._device, self._process, self._peak = torch.device(device), psutil.Process(), 0

    def warm_up(self, prompt: Sequence[int]) -> None:
        inputs = torch.tensor([prompt], device=self._device)
        with inference():
            self.model(inputs, use_cache=False, **{} if self.continues else {"decoder_input_ids": inputs})

    @inference()
    def begin(
        self,
        request: GenerateRequest,
        prompt: Sequence[int],
        so_far: Sequence[int],
        count: int,
        use_cache: bool,
    ) -> Row:
        """A row for up to `count` more tokens. transformers sets it up, by the model's own settings and the request."""
        options: dict[str, Any] = {"repetition_penalty": request.repetition_penalty}
        if not is_greedy(request):
            options |= self._sampling | {"temperature": request.temperature}
            options["top_p"] = request.top_p or options["top_p"]
        if not self.continues:
            first = self.model.generation_config.decoder_start_token_id
            options["decoder_input_ids"] = torch.tensor([[first, *so_far]], device=self._device)
        inputs = torch.tensor([[*prompt, *so_far] if self.continues else prompt], device=self._device)

        def as_row(
            model: Any,
            input_ids: Any,
            logits_processor: Any,
            stopping_criteria: Any,
            generation_config: Any,
            **given: Any,
        ) -> Row:
            own = None if use_cache and self.shares_cache else given
            return Row(input_ids, logits_processor, not is_greedy(request), own)

        row: Row = self.model.generate(
            input_ids=inputs,
            attention_mask=torch.ones_like(inputs),
            max_new_tokens=count,
            use_cache=use_cache,
            do_sample=not is_greedy(request),
            num_beams=1,
            eos_token_id=self.ends or None,
            pad_token_id=self.ends[0] if self.ends else None,
            custom_generate=as_row,
            **{name: value for name, value in options.items() if value is not None},
        )
        return row

    def reset_peak(self) -> None:
        self._peak = 0
        if self._device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(self._device)

    def memory(self) -> MemoryUse:
        """Only CUDA keeps a peak. Elsewhere it is the most that any of these calls has seen."""
        if (device := self._device).type == "cuda":
            now = torch.cuda.memory_allocated(device), torch.cuda.memory_reserved(device)
            self._peak = torch.cuda.max_memory_allocated(device)
        elif device.type == "mps":
            now = torch.mps.current_allocated_memory(), torch.mps.driver_allocated_memory()
        else:
            now = (resident := self._process.memory_info().rss), resident
        self._peak = max(self._peak, now[0])
        return MemoryUse(allocated=now[0], reserved=now[1], peak=self._peak)
