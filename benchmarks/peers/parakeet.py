"""The other ways to run Parakeet's weights: transformers itself, and onnx-asr on graphs that are exported here."""

import copy
import itertools
import json
import tempfile
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import onnx_asr
import onnxruntime
import torch
import transformers
from onnxruntime.quantization import quantize_dynamic

from harness.corpus import RATE, Clip, Transcriber, read_samples
from speechfleet.host.cpus import usable_cores
from speechfleet.worker.audio.samples import Samples
from speechfleet.worker.models.runtime.int8 import weight_limit

_BATCH_CLIPS = 8

#: Takes a batch of recordings, and returns their transcripts.
Recogniser = Callable[[Sequence[Samples]], list[str]]


def transformers_settings(folder: Path) -> dict[str, Transcriber]:
    warnings.filterwarnings("ignore", "Using the model-agnostic default")
    processor = transformers.AutoProcessor.from_pretrained(folder)
    cores = usable_cores()

    def recognize(model: Any, threads: int, recordings: Sequence[Samples]) -> list[str]:
        torch.set_num_threads(threads)
        inputs = processor(list(recordings), sampling_rate=RATE, return_tensors="pt").to(model.dtype)
        # `generate` keeps state on the model, so each call gets a shallow copy that shares the weights.
        generated = copy.copy(model).generate(**inputs, return_dict_in_generate=True)
        return list(processor.batch_decode(generated.sequences, skip_special_tokens=True))

    settings = {}
    dtypes = ["float32"]
    if torch.cpu._is_avx512_bf16_supported():
        dtypes.append("bfloat16")
    for dtype in dtypes:
        model = transformers.AutoModelForTDT.from_pretrained(folder, dtype=dtype)
        ways = _settings(partial(recognize, model, cores), partial(recognize, model, 1))
        settings |= {f"{dtype}, {name}": way for name, way in ways.items()}
    return settings


def onnx_asr_settings(folder: Path, graphs: Path) -> dict[str, Transcriber]:
    if not (graphs / "config.json").exists():
        _export(folder, graphs)

    def load(threads: int) -> Recogniser:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        model = onnx_asr.load_model("nemo-conformer-tdt", graphs, quantization="int8", sess_options=options)
        return lambda recordings: model.recognize(list(recordings))

    return {f"int8, {name}": way for name, way in _settings(load(usable_cores()), load(1)).items()}


def _settings(on_all_cores: Recogniser, on_one_core: Recogniser) -> dict[str, Transcriber]:
    def run(
        recognize: Recogniser,
        size: int,
        threads: int,
        clips: list[Clip],
        _: object,
    ) -> list[str]:
        ranked = sorted(clips, key=lambda clip: -clip.seconds)
        batches = [ranked[start : start + size] for start in range(0, len(ranked), size)]
        with ThreadPoolExecutor(threads) as pool:
            transcripts = pool.map(
                lambda batch: recognize([read_samples(each.path) for each in batch]), batches
            )
            texts = dict(zip(ranked, itertools.chain(*transcripts), strict=True))
        return [texts[clip] for clip in clips]

    return {
        "one at a time": partial(run, on_all_cores, 1, 1),
        "batched by length": partial(run, on_all_cores, _BATCH_CLIPS, 1),
        "a replica per core": partial(run, on_one_core, 1, usable_cores()),
    }


class _Pointwise(torch.nn.Module):
    """A pointwise convolution as a matrix product, for which ONNX Runtime has a fast int8 kernel."""

    def __init__(self, convolution: torch.nn.Conv1d) -> None:
        super().__init__()
        self.weight, self.bias = torch.nn.Parameter(convolution.weight[:, :, 0]), convolution.bias

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.linear(x.transpose(1, 2), self.weight, self.bias).transpose(1, 2)


class _Encoder(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        for layer in model.encoder.layers:
            for name in ("pointwise_conv1", "pointwise_conv2"):
                setattr(layer.conv, name, _Pointwise(getattr(layer.conv, name)))

    def forward(self, features: torch.Tensor, lengths: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        mask = torch.arange(features.shape[2]) < lengths[:, None]
        encoded = self.model.get_audio_features(features.transpose(1, 2), mask)
        return encoded.pooler_output.transpose(1, 2), encoded.attention_mask.long().sum(1)


class _DecodeStep(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.decoder, self.joint = model.decoder, model.joint

    def forward(
        self, frame: torch.Tensor, token: torch.Tensor, count: torch.Tensor, *state: torch.Tensor
    ) -> Any:
        x, state = self.decoder.lstm(self.decoder.embedding(token.long()), state)
        return self.joint(self.decoder.decoder_projector(x), frame.transpose(1, 2)), count + 0, *state


def _export(folder: Path, graphs: Path) -> None:
    """Export ONNX graphs with NeMo's names, which onnx-asr expects, and quantise them for this CPU."""
    model = transformers.AutoModelForTDT.from_pretrained(folder, attn_implementation="eager")
    config = model.config
    one = torch.ones(1, dtype=torch.int32)
    state = torch.zeros(config.num_decoder_layers, 1, config.decoder_hidden_size)
    exports = {
        "encoder": (
            _Encoder(model),
            {
                "audio_signal": torch.zeros(1, config.encoder_config.num_mel_bins, 99),
                "length": torch.tensor([99]),
            },
            ["outputs", "encoded_lengths"],
            {"audio_signal": [0, 2], "length": [0]},
        ),
        "decoder_joint": (
            _DecodeStep(model),
            {"encoder_outputs": state[0, :, :, None], "targets": one[None], "target_length": one}
            | {"input_states_1": state, "input_states_2": state.clone()},
            ["outputs", "lengths", "output_states_1", "output_states_2"],
            {},
        ),
    }
    graphs.mkdir(parents=True, exist_ok=True)
    for name, (module, inputs, outputs, axes) in exports.items():
        with (
            tempfile.TemporaryDirectory() as scratch,
            warnings.catch_warnings(action="ignore"),
            torch.no_grad(),
        ):
            path = f"{scratch}/model.onnx"
            names = {"input_names": list(inputs), "output_names": outputs}
            torch.onnx.export(
                module.eval(), tuple(inputs.values()), path, dynamo=False, dynamic_axes=axes, **names
            )
            quantize_dynamic(
                path,
                graphs / f"{name}-model.int8.onnx",
                op_types_to_quantize=["MatMul", "LSTM"],
                per_channel=True,
                reduce_range=weight_limit(folder, graphs) < 127,
            )
    tokens = transformers.AutoTokenizer.from_pretrained(folder).convert_ids_to_tokens(
        range(config.vocab_size - 1)
    )
    lines = (f"{token} {number}\n" for number, token in enumerate([*tokens, "<blk>"]))
    (graphs / "vocab.txt").write_text("".join(lines), encoding="utf-8")
    (graphs / "config.json").write_text(json.dumps({"features_size": config.encoder_config.num_mel_bins}))
