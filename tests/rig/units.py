"""Units loaded in the test's own process, and tiny models that need no download."""

import csv
import itertools
import json
from dataclasses import replace
from functools import partial
from pathlib import Path

from rig import CACHE
from speechfleet.contract.kinds import read_unit
from speechfleet.contract.requests import SpeakRequest, TranscribeRequest
from speechfleet.contract.settings import ArbiterSettings
from speechfleet.scheduler.batching import BatchSize
from speechfleet.worker import runner
from speechfleet.worker.audio.source import Source
from speechfleet.worker.devices.obstacles import find_obstacle
from speechfleet.worker.devices.placement import place_on
from speechfleet.worker.runner.work import Work
from speechfleet.worker.units import load_unit
from speechfleet.worker.units.base import LoadContext


def load(model, kind="whisper", device="cpu", cache=CACHE / "models", **settings):
    unit = read_unit({"kind": kind, **settings} | ({"model": str(model)} if model else {}))
    placed = place_on(unit, device, CACHE / "models")
    assert not placed.obstacle, placed.obstacle

    def can_use(engine):
        return not find_obstacle(engine, device, CACHE / "models")

    return load_unit(unit, LoadContext(device, placed.engine, 2, cache, lambda *_: None, can_use=can_use))


def source(path):
    return Source(Path(path).name, lambda: Path(path).open("rb"))


def works(path, kind=TranscribeRequest, channels=None, voices=(), speakers=None, **fields):
    """A job's parts, each made when the one before has been read."""
    from speechfleet.worker.audio.length import measure
    from speechfleet.worker.audio.parts import AudioPart, PartReader

    reader = PartReader(replace(source(path), seconds=measure(source(path))), channels=channels)
    for number in itertools.count():
        part = AudioPart(reader, number, voices=voices, speakers=speakers)
        yield Work(kind.parse({"audio": str(path), **fields}), part)
        if part.place != "middle":
            return


def work(path, **fields):
    return next(works(path, **fields))


class FakeSource:
    """A job source for the stage runner, with its riders in a list."""

    def __init__(self, riders=()):
        self.riders, self.outcomes, self.shown = list(riders), {}, []
        self.batch_size = BatchSize(pace=0)

    def take(self, ahead):
        return [self.riders.pop(0)].pop if self.riders else None

    def report(self, work, outputs, last):
        return {}

    def wants_device(self, unfinished):
        return False

    def is_closing(self):
        return False

    def put_back_many(self, works):
        self.riders[:0] = works

    def gather(self, work):
        return work.values

    def show(self, stages):
        self.shown.append(stages)

    def end(self, work, outcome, stages):
        assert work not in self.outcomes
        self.outcomes[work] = outcome


def run(unit, first, *riders, table=None, threads=1, **settings):
    table = table or FakeSource()
    table.riders += riders
    runner.run(unit, [first], table, ArbiterSettings(**settings), threads)
    return table.outcomes


def transcribe(unit, path, **fields):
    values = []
    for part in works(path, **fields):
        (table := FakeSource()).gather = lambda _: None  # The result is built below, from all parts.
        if isinstance(outcome := run(unit, part, table=table)[part], Exception):
            raise outcome
        values += part.values
    return unit.finalize(part.request, part.part, values)


class OutputFolder:
    """A speech job's files, in the current folder."""

    def __init__(self):
        from speechfleet.store.files.outputs import Outputs

        outputs = Outputs(None, "job", f"{Path.cwd()}/")
        self.save, self.join = outputs.save, outputs.join


def text_part(request, number=0, voice="en_US-ljspeech-medium", **more):
    from speechfleet.worker.text.parts import TextPart, script_of

    others = {name: name for name in request.named_voices if name}
    return TextPart(script_of(request), number, OutputFolder(), voice, others, **more)


def speak(unit, text, voice="en_US-ljspeech-medium", **fields):
    """The result, and each sentence's value."""
    from speechfleet.worker.text.sentences import count_parts

    request, values = SpeakRequest.parse({"text": text, **fields}), []
    for number in range(count_parts(text_part(request).text)):
        part = text_part(request, number, voice)
        values += [each().value for line in unit.prepare(request, part, []) for each in unit.decode([line])]
    result = unit.finalize(request, part, values)
    return result() if callable(result) else result, values


def references(folder):
    with (folder / "refs.tsv").open(encoding="utf-8") as file:
        return list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))


def tiny_whisper(folder, decoder_layers=2, shape=None, forced_tokens=0, **saving):
    """A Whisper with random weights and a vocabulary of the real size, as transformers saves it.

    With `forced_tokens`, any engine that is given no prompt writes one timestamp, that many words, and the end.
    """
    import tokenizers
    import torch
    import transformers

    from speechfleet.contract.kinds import WHISPER_LANGUAGES

    languages = [f"<|{code}|>" for code in WHISPER_LANGUAGES if code != "yue"]
    tasks = ["translate", "transcribe", "startoflm", "startofprev", "nospeech", "notimestamps"]
    special = ["<|endoftext|>", "<|startoftranscript|>", *languages, *(f"<|{name}|>" for name in tasks)]
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    plain = letters + [f"Ġw{number}" for number in range(50_256 - len(letters))] + [""]
    vocabulary = {token: number for number, token in enumerate(plain + special)}
    tokenizer = transformers.WhisperTokenizer(vocab=vocabulary, merges=[], extra_special_tokens=special[1:])
    tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"d_model": 64, "encoder_layers": 2, "encoder_attention_heads": 2, "decoder_attention_heads": 2}
    sizes |= {"encoder_ffn_dim": 128, "decoder_ffn_dim": 128, "init_std": 0.1}
    config = transformers.WhisperConfig(decoder_layers=decoder_layers, **sizes | (shape or {}))
    model = transformers.WhisperForConditionalGeneration(config).eval()
    if forced_tokens:
        # Each position's embedding drowns all else, and is that of the token to write there.
        script = [vocabulary[each] for each in ("<|en|>", "<|transcribe|>")] + [len(vocabulary)]
        script += [*range(1000, 1000 + forced_tokens), *[vocabulary["<|endoftext|>"]] * 448]
        decoder = model.model.decoder
        decoder.embed_tokens.weight.data[config.pad_token_id].normal_(0, config.init_std)
        decoder.embed_positions.weight.data = (
            decoder.embed_tokens.weight.data[script[:448]] * 20 / config.init_std
        )
        decoder.layer_norm.weight.data *= 4
    model.to(saving.pop("dtype", torch.float32)).save_pretrained(folder, **saving)
    generation = {"lang_to_id": {token: vocabulary[token] for token in languages}, "suppress_tokens": [1]}
    (folder / "generation_config.json").write_text(
        json.dumps(generation | {"begin_suppress_tokens": [50_257]})
    )
    return model.float()


def steady_voices():
    """A folder of two Piper voices with their noise turned off, so that Whisper hears the same on every run."""
    from filelock import FileLock

    from speechfleet.worker.units.hub import model_file

    (folder := CACHE / "voices").mkdir(parents=True, exist_ok=True)
    with FileLock(CACHE / "voices.lock"):
        for speaker in ("ljspeech", "john"):
            name = f"en/en_US/{speaker}/medium/en_US-{speaker}-medium.onnx"
            if not (weights := folder / Path(name).name).exists():
                fetch = partial(model_file, "rhasspy/piper-voices", revision=None, announce=lambda *_: None)
                described = json.loads(fetch(f"{name}.json").read_bytes())
                described["inference"] |= {"noise_scale": 0, "noise_w": 0}
                Path(f"{weights}.json").write_text(json.dumps(described))
                weights.unlink(missing_ok=True)
                weights.symlink_to(fetch(name))
    return folder
