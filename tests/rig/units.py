"""Units loaded in the test's own process, and tiny models that need no download."""

import csv
import itertools
import json
import pickle
import uuid
from collections import defaultdict
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from rig import CACHE
from speechfleet.contract.errors import FleetError
from speechfleet.contract.kinds import read_unit
from speechfleet.contract.requests import SpeakRequest, TranscribeRequest
from speechfleet.scheduler.policy.batch_size import BatchSize
from speechfleet.worker.audio.source import Source
from speechfleet.worker.device.batcher import Batcher
from speechfleet.worker.device.placement.choice import place_on
from speechfleet.worker.device.placement.obstacles import find_obstacle
from speechfleet.worker.device.tracking import QueuedPiece, RunnerHandle, TrackedPart
from speechfleet.worker.jobs.messages import PartInfo, Stop
from speechfleet.worker.models.base import LoadContext
from speechfleet.worker.models.loading import load_unit
from speechfleet.worker.models.pieces import Interim


def load(model, kind="whisper", device="cpu", cache=CACHE / "models", *, awaits_compiling=False, **settings):
    if kind in ("parakeet", "kokoro") and not awaits_compiling:
        settings.setdefault("compile", False)  # On a GPU, a compiler would start behind the test's back.
    unit = read_unit({"kind": kind, **settings} | ({"model": str(model)} if model else {}))
    placed = place_on(unit, device, CACHE / "models")
    assert not placed.obstacle, placed.obstacle

    def can_use(engine):
        return not find_obstacle(engine, device, CACHE / "models")

    def derive(speaker, model, extract):
        """Replaces the speaker cache. In tests, a speaker's `origin` is the path of its reference."""
        derived.append(model)
        return extract(source(speaker.origin))

    derived = []
    context = LoadContext(device, placed.engine, 2, cache, lambda *_: None, derive=derive, can_use=can_use)
    loaded = load_unit(unit, replace(context, awaits_compiling=awaits_compiling))
    loaded.derived = derived
    loaded.new_processor = copied(loaded.new_processor)
    return loaded


def source(path):
    return Source(Path(path).name, lambda: Path(path).open("rb"))


def copied(data):
    """The data after pickling, as another process would get it."""
    return pickle.loads(pickle.dumps(data))


def model_runner(unit):
    return lambda pieces: copied(unit.run([copied(piece.input) for piece in pieces])) if pieces else []


@dataclass(eq=False)
class Work:
    """A job's part for `run` and `decode`, which fill in its values."""

    request: object
    #: Makes the part that the unit's processor is given.
    part_for: Callable = lambda unit: None
    values: list = field(default_factory=list)
    streamed: list = field(default_factory=list)
    part: object = None


def works(path, kind=TranscribeRequest, channels=None, voices=(), speakers=None, **fields):
    """A job's parts, each made when the one before has been read."""
    from speechfleet.worker.audio.decoding.length import measure
    from speechfleet.worker.audio.parts import PartReader
    from speechfleet.worker.models.recognition.audio_part import AudioPart

    measured = replace(source(path), seconds=measure(source(path)))
    job_key = uuid.uuid4().hex
    seams = {}

    def part_for(number, unit):
        with closing(
            PartReader(measured, seams.setdefault, channels, separates=kind is TranscribeRequest)
        ) as reader:
            decoded = reader.read(number, unit.processor.vad)
        return AudioPart(job_key, number, measured, decoded, model_runner(unit), voices, speakers)

    for number in itertools.count():
        last = Work(kind.parse({"audio": str(path), **fields}), partial(part_for, number))
        yield last
        if last.part.place != "middle":
            return


def work(path, **fields):
    return next(works(path, **fields))


def prepare(unit, job):
    """Run the processor's `prepare` on the job's part. Returns its items, each with its piece or None."""
    job.part = job.part_for(unit)
    return list(unit.processor.prepare(job.request, job.part, tuple(job.values)))


def decode(unit, jobs, batcher=None):
    """Add to each job's values, through the real batcher on this thread. Returns the errors of those that failed."""
    batcher = batcher or Batcher(unit, BatchSize(pace=0), 0)
    sent, items, errors = [], {}, {}
    runner = RunnerHandle(lambda *messages: sent.extend(messages))
    for job in jobs:
        try:
            items[job] = prepare(unit, job)
        except FleetError as error:
            errors[job] = error
            continue
        part = TrackedPart(PartInfo(job, "", 1, 1, 0, False), "", runner, False, is_prepared=True)
        pieces = [(number, copied(piece)) for number, (_, piece) in enumerate(items[job]) if piece]
        part.queued = [QueuedPiece(part, number, *piece, False, 0) for number, piece in pieces]
        batcher.update(part)
    while batch := batcher.next_batch():
        try:
            batcher.answer(batch, copied(unit.run([piece.input for piece in batch.pieces])), 0)
        except Exception as error:
            batcher.recover(batch, error, 0)
            for message in sent:
                if isinstance(message, Stop):
                    errors.setdefault(message.token, error)
    if unit.runs_decode_steps:
        unit.run([])
    for job, prepared in items.items():
        if job not in errors:
            _complete(unit, job, prepared, [message for message in sent if message.token is job])
    return errors


def _complete(unit, job, prepared, messages):
    """Give the processor each item's answers from the batcher's messages, and keep its outputs in the job."""
    answers = defaultdict(list)
    for message in messages:
        for number, answer in getattr(message, "answers", ()):
            answers[number].append(answer.answer if isinstance(answer, Interim) else answer)
    for number, (item, piece) in enumerate(prepared):
        for answer in answers[number] if piece else [None]:
            output = unit.processor.complete(item, answer)
            job.values.append(output.value)
            job.streamed += output.streamed


def run(unit, *jobs, batcher=None):
    """Decode and finalize jobs of one part each. Returns a dict from each job to its result or error."""
    errors = decode(unit, jobs, batcher)
    return {
        job: errors.get(job) or unit.processor.finalize(job.request, job.part, job.values) for job in jobs
    }


def whole_job(unit, parts):
    """The result of a job's parts, and their values."""
    values = []
    for part in parts:
        errors = decode(unit, [part])
        if errors:
            raise errors[part]
        values += part.values
    return unit.processor.finalize(part.request, part.part, values), values


def transcribe(unit, path, **fields):
    return whole_job(unit, works(path, **fields))[0]


class OutputFolder:
    """A speech job's files, in the current folder."""

    def __init__(self):
        from speechfleet.store.files.outputs import Outputs

        outputs = Outputs(None, "job", f"{Path.cwd()}/")
        self.save, self.join = outputs.save, outputs.join


def text_part(request, number=0, voice="en_US-ljspeech-medium", **more):
    from speechfleet.worker.models.synthesis.text_part import TextPart, script_of

    others = {name: name for name in request.named_voices if name}
    return TextPart(script_of(request), number, OutputFolder(), voice, others, **more)


def speak(unit, text, voice="en_US-ljspeech-medium", **fields):
    """Run a whole speech job. Returns the result, and each sentence's value."""
    from speechfleet.worker.text.sentences import count_parts

    request = SpeakRequest.parse({"text": text, **fields})
    numbers = range(count_parts(text_part(request).text))
    return whole_job(unit, (speech_work(request, voice, number) for number in numbers))


def speech_work(request, voice="en_US-ljspeech-medium", number=0):
    return Work(request, lambda unit: text_part(request, number, voice, run_model=model_runner(unit)))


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
        # Each position's embedding is that of the token to emit there, scaled up until it outweighs all else.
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
    """A folder of two Piper voices with their noise turned off, so that every run gives the same audio."""
    from filelock import FileLock

    from speechfleet.worker.models.runtime.hub import model_file

    folder = CACHE / "voices"
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(CACHE / "voices.lock"):
        for speaker in ("ljspeech", "john"):
            name = f"en/en_US/{speaker}/medium/en_US-{speaker}-medium.onnx"
            weights = folder / Path(name).name
            if not weights.exists():
                fetch = partial(model_file, "rhasspy/piper-voices", revision=None, announce=lambda *_: None)
                config = json.loads(fetch(f"{name}.json").read_bytes())
                config["inference"] |= {"noise_scale": 0, "noise_w": 0}
                Path(f"{weights}.json").write_text(json.dumps(config))
                weights.unlink(missing_ok=True)
                weights.symlink_to(fetch(name))
    return folder
