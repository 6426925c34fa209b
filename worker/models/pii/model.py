"""The model half of the `pii` kind: from a window of tokens to each token's probability of being each kind of data."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from speechfleet.contract.kinds import PiiSettings
from speechfleet.worker.models.base import LoadContext, Model
from speechfleet.worker.models.pii.labels import read_labels
from speechfleet.worker.models.pii.processor import MAX_WINDOW_TOKENS, PiiProcessor, Probabilities, Tokens
from speechfleet.worker.models.runtime.budget import group_by_length
from speechfleet.worker.models.runtime.grouping import run_in_groups
from speechfleet.worker.models.runtime.pretrained import begin_loading, fast_precision

#: The tokens in a batch. A CPU's is small, so that a more urgent job waits for a few seconds at most.
_HOST_BATCH_TOKENS = 2048
_GPU_BATCH_TOKENS = 32_768
_MAX_PADDING = 0.25


class PiiModel(Model[Tokens, Probabilities]):
    piece_weight = MAX_WINDOW_TOKENS // 2

    def __init__(self, settings: PiiSettings, context: LoadContext) -> None:
        folder = begin_loading(settings, context)
        config = transformers.AutoConfig.from_pretrained(folder)
        labels = read_labels(settings, config)
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        self._network = _load_network(folder, config, context.device)
        self._pad_token = tokenizer.pad_token_id or 0
        #: A matrix that sums the probabilities of each kind's labels.
        self._kinds = torch.zeros(config.num_labels, len(labels), device=context.device)
        for column, ids in enumerate(labels.values()):
            self._kinds[ids, column] = 1
        self.batch_size = _GPU_BATCH_TOKENS if context.device.startswith("cuda") else _HOST_BATCH_TOKENS
        window = min(MAX_WINDOW_TOKENS, tokenizer.model_max_length)
        window = min(window, getattr(config, "max_position_embeddings", window))
        super().__init__(
            partial(PiiProcessor, settings.model, tokenizer.backend_tokenizer.to_str(), window, list(labels))
        )
        # Warm up now, so that a missing library or a full device fails the load and not the first job.
        self.run([np.array(tokenizer("Hello.")["input_ids"])])

    def run(self, inputs: Sequence[Tokens]) -> list[Probabilities]:
        groups = group_by_length(list(map(len, inputs)), self.batch_size, _MAX_PADDING)
        with torch.inference_mode():
            return run_in_groups(groups, lambda group: self._classify([inputs[at] for at in group]))

    def _classify(self, windows: Sequence[Tokens]) -> list[Probabilities]:
        pad = partial(torch.nn.utils.rnn.pad_sequence, batch_first=True)
        rows = [torch.tensor(window, dtype=torch.long) for window in windows]
        tokens = pad(rows, padding_value=self._pad_token).to(self._kinds.device)
        mask = pad(list(map(torch.ones_like, rows))).to(self._kinds.device)
        logits = self._network(input_ids=tokens, attention_mask=mask).logits
        probabilities = (logits.float().softmax(-1) @ self._kinds).cpu().numpy()
        if not np.isfinite(probabilities).all():
            raise FloatingPointError(
                "The model's scores are not finite"
            )  # They would read as "no personal data".
        return [row[: len(window)] for row, window in zip(probabilities, windows, strict=True)]


def _load_network(folder: Path, config: Any, device: str) -> Any:
    load = partial(transformers.AutoModelForTokenClassification.from_pretrained, folder)
    dtype = fast_precision(device, config.dtype)
    if config.model_type != "openai_privacy_filter":
        return load(dtype=dtype).eval().to(device)
    if dtype == torch.bfloat16:
        return load(dtype=dtype, experts_implementation="grouped_mm").eval().to(device)
    # The experts are nine tenths of this model, and their eager form widens each one as it is used. So they stay in
    # bfloat16, which nearly halves the memory.
    network = load(dtype=torch.bfloat16, experts_implementation="eager")
    for name, parameter in network.named_parameters():
        if ".experts." not in name:
            parameter.data = parameter.data.float()
    return network.eval().to(device)
