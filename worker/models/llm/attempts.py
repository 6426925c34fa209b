"""The attempts that a cache policy allows."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Plan:
    use_cache: bool
    max_new_tokens: int
    is_last_resort: bool = False


def plan_attempts(policy: str, prefer_cache: bool, max_new_tokens: int, oom_retry_tokens: int) -> list[Plan]:
    if policy != "adaptive":
        return [Plan(policy == "on", max_new_tokens)]
    plans = [Plan(prefer_cache, max_new_tokens), Plan(not prefer_cache, max_new_tokens)]
    if oom_retry_tokens:
        plans.append(Plan(False, min(oom_retry_tokens, max_new_tokens), is_last_resort=True))
    return plans
