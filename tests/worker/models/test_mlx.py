"""The MLX engines with real weights, on MLX's build for the CPU. Other files run them on random weights."""

import mlx.core as mx
import numpy as np
import pytest

from rig import CACHE, media, words
from rig.parakeet import REAL, tiny_parakeet
from rig.units import load, transcribe
from speechfleet.contract.kinds import read_unit
from speechfleet.worker.device.placement import choice as placement
from speechfleet.worker.models.parakeet import mlx_engine as parakeet
from speechfleet.worker.models.parakeet.engine import read_tokens
from speechfleet.worker.models.whisper import mlx_engine as whisper
from speechfleet.worker.residency.faults import is_out_of_memory
from speechfleet.worker.residency.probes import release_caches

TINY = "openai/whisper-tiny"


def timed(result):
    return [word for segment in result.segments for word in segment.words]


def test_whisper_writes_the_tokens_of_torch_and_finds_its_language_and_words(tmp_path):
    found, clip = {}, media.save(tmp_path / "clip.wav", media.sentence(media.FIRST))
    for name in ("torch", "mlx"):
        engine, vocabulary = (unit := load(TINY, engine=name)).engine, unit.processor.vocabulary
        clips = [media.sentence(media.FIRST)[:30_000], media.sentence(media.SECOND)]
        windows = engine.encode(list(map(engine.features, clips)), short=True)
        hypotheses = engine.generate(windows, [vocabulary.prompt([5, 6], "en", translate=False)] * 2, 0)
        found[name] = [each.tokens for each in hypotheses], transcribe(unit, clip, words=True)
    (tokens, ours), (theirs, expected) = found["mlx"], found["torch"]
    assert (tokens, ours.text, ours.language) == (theirs, expected.text, "en")
    assert [each.start for each in timed(ours)] == pytest.approx(
        [each.start for each in timed(expected)], abs=0.03
    )


@pytest.mark.slow
def test_parakeet_writes_the_tokens_of_torch_and_gives_all_its_memory_back(tmp_path):
    release_caches()
    before, found = mx.get_active_memory(), {}
    # MLX's build for Linux takes ten seconds for each second of audio.
    clip = media.save(tmp_path / "clip.wav", samples := media.sentence(media.FIRST)[:30_000])
    for name in ("torch", "mlx"):
        unit = load(REAL, "parakeet", engine=name)
        (tokens,) = unit.engine.search(unit.engine.encode([samples]))
        found[name] = [(each.id, each.frame, each.duration) for each in read_tokens(tokens)]
    result = transcribe(unit, clip, words=True, keywords=["weather"])
    assert (found["mlx"], result.language) == (found["torch"], "en")
    assert words(" ".join(each.word for each in timed(result)))[:4] == words(media.FIRST)[:4]
    assert mx.get_active_memory() > before + 2e9
    del unit
    release_caches()
    assert (mx.get_active_memory() - before < 2**16, mx.get_cache_memory()) == (True, 0)


def test_half_precision_of_the_gpu_stays_near_float32(tmp_path, monkeypatch):
    tiny_parakeet(tmp_path)
    samples = media.sentence(media.FIRST)[:12_000]

    def encoded():
        engine = load(TINY, engine="mlx").engine
        (window,) = engine.encode([engine.features(samples)], short=True)
        logits = engine._batch([window]).decode_step([[engine._vocabulary.start]])
        return logits, *load(tmp_path, "parakeet", cache=tmp_path / "cache", engine="mlx").engine.encode(
            [samples]
        )

    exact = encoded()
    for module in (whisper, parakeet):
        monkeypatch.setattr(module, "precision_on", lambda _, own=module.precision_on: own("mps"))
    for half, whole in zip(encoded(), exact, strict=True):
        assert 0 < np.linalg.norm(half - whole) / np.linalg.norm(whole) < 0.06


def test_auto_takes_mlx_on_apple_silicon_and_else_torch_with_the_reason(monkeypatch):
    monkeypatch.setattr(placement, "gpus", list)
    with monkeypatch.context() as mac:
        mac.setattr("sys.platform", "darwin"), mac.setattr("platform.machine", lambda: "arm64")
        device = placement.machine_device("auto")
    units = [read_unit({"kind": kind, "model": "m"}) for kind in ("whisper", "parakeet")]
    real = placement.find_obstacle
    monkeypatch.setattr(placement, "find_obstacle", lambda *_: None)
    assert [placement.place_on(unit, device, CACHE)[:2] for unit in units] == [("mps", "mlx")] * 2
    monkeypatch.setattr(
        placement, "find_obstacle", lambda engine, *given: real(engine, *given) if engine == "mlx" else None
    )
    if not mx.metal.is_available():
        placed = placement.place_on(units[0], device, CACHE)
        assert (placed.engine, placed.passed_over.startswith("MLX can't use mps")) == ("torch", True)


@pytest.mark.parametrize(
    "text",
    [
        "[metal::malloc] Resource limit (499000) exceeded.",
        "[malloc] Unable to allocate 4096 bytes.",
        "[METAL] Command buffer execution failed: (kIOGPUCommandBufferCallbackErrorOutOfMemory)",
    ],
)
def test_errors_of_a_full_apple_gpu_are_out_of_memory(text):
    assert is_out_of_memory(RuntimeError(text))
