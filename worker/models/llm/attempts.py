"""The attempts to generate an answer that each KV cache policy allows. Out-of-memory moves on to the next."""

from dataclasses import dataclass


@dataclass(frozen=True)
class AttemptPlan:
    use_cache: bool
    max_new_tokens: int
    is_last_resort: bool = False


def plan_attempts(
    policy: str, prefer_cache: bool, max_new_tokens: int, oom_retry_tokens: int
) -> list[AttemptPlan]:
    if policy != "adaptive":
        return [AttemptPlan(policy == "on", max_new_tokens)]
    plans = [AttemptPlan(prefer_cache, max_new_tokens), AttemptPlan(not prefer_cache, max_new_tokens)]
    if oom_retry_tokens:
        plans.append(AttemptPlan(False, min(oom_retry_tokens, max_new_tokens), is_last_resort=True))
    return plans
