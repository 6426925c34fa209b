"""A chat model's tokens a second through the fleet, with one job and with eight, beside transformers' `generate`.

make bench-chat
"""

import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from harness.report import describe_cpu, print_table
from harness.testbed import open_testbed
from rig.chat import SMOL
from speechfleet.client import Fleet

_ROUNDS = 3
_NEW_TOKENS = 128
_TOPICS = (
    "a ferry",
    "an old map",
    "a bakery",
    "two foxes",
    "a lighthouse",
    "a night train",
    "a garden",
    "a lost key",
)
_PROMPTS = [f"Write a long story about {topic}." for topic in _TOPICS]


def tokens_a_second(generate: Callable[[], int]) -> float:
    start = time.perf_counter()
    return generate() / (time.perf_counter() - start)


def through_fleet(fleet: Fleet, prompts: Sequence[str]) -> int:
    jobs = [fleet.generate(prompt, max_new_tokens=_NEW_TOKENS) for prompt in prompts]
    return sum(job.result().new_tokens for job in jobs)


def peer(dtype: torch.dtype) -> Callable[[Sequence[str]], int]:
    tokenizer = AutoTokenizer.from_pretrained(SMOL, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(SMOL, dtype=dtype)

    def generate(prompts: Sequence[str]) -> int:
        conversations = [[{"role": "user", "content": prompt}] for prompt in prompts]
        inputs = tokenizer.apply_chat_template(
            conversations, add_generation_prompt=True, padding=True, return_tensors="pt"
        )
        model.generate(**inputs, min_new_tokens=_NEW_TOKENS, max_new_tokens=_NEW_TOKENS)
        return _NEW_TOKENS * len(prompts)

    return generate


def main() -> None:
    with open_testbed(units=()) as testbed:
        testbed.worker(units__llm__model=SMOL)
        generators = {
            "speechfleet": partial(through_fleet, testbed.fleet),
            "transformers, float32": peer(torch.float32),
            "transformers, bfloat16": peer(torch.bfloat16),
        }
        rates: dict[tuple[str, int], list[float]] = {
            (name, count): [] for name in generators for count in (1, 8)
        }
        testbed.fleet.generate("Hello", max_new_tokens=2).result()
        for _ in range(_ROUNDS):
            for (name, count), measured in rates.items():
                measured.append(tokens_a_second(partial(generators[name], _PROMPTS[:count])))
    print(f"{describe_cpu()}\n")
    medians = [(name, *(statistics.median(rates[name, count]) for count in (1, 8))) for name in generators]
    print_table(
        ("Tokens a second", "One job", "Eight at once", "Ratio"),
        [[name, f"{one:.0f}", f"{eight:.0f}", f"{eight / one:.1f}"] for name, one, eight in medians],
    )


if __name__ == "__main__":
    main()
