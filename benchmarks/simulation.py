"""1,000 workers and 50 units under skewed, bursty demand: the queue arbiter against first-come-first-served.

What the run would ask of Redis is priced on a real one.
"""

import random
import statistics
from collections.abc import Iterator

from harness.redis_costs import Cost, measure_costs
from harness.simulated_fleet import Arbitrated, FirstComeFirstServed, Job

WORKERS, UNITS, SLOTS = 1000, 50, 2
SECONDS = 300
#: The share of the fleet's time that the jobs would take with no loads, on average.
UTILISATIONS = (0.25, 0.7)
BURST_FACTOR, BURST_SECONDS, CALM_SECONDS = 5, 20, 140


def demand(utilisation: float) -> tuple[dict[str, float], list[Job]]:
    """Each unit's load time, and the jobs. Popularity follows Zipf's law, and each unit has its own bursts."""
    probability = random.Random(0)
    loads = {f"u{number}": probability.uniform(2, 15) for number in range(UNITS)}
    weights = [1 / (number + 1) for number in range(UNITS)]
    mean_factor = (BURST_FACTOR * BURST_SECONDS + CALM_SECONDS) / (BURST_SECONDS + CALM_SECONDS)

    def arrivals(rate: float) -> Iterator[float]:
        time, bursting = 0.0, False
        while time < SECONDS:
            end = min(
                SECONDS, time + probability.expovariate(1 / (BURST_SECONDS if bursting else CALM_SECONDS))
            )
            while (time := time + probability.expovariate(rate * (BURST_FACTOR if bursting else 1))) < end:
                yield time
            time, bursting = end, not bursting

    jobs = []
    for unit, weight in zip(loads, weights, strict=True):
        seconds = probability.uniform(1, 5)
        rate = utilisation * WORKERS * weight / sum(weights) / seconds / mean_factor
        for time in arrivals(rate):
            (rank,) = probability.choices(range(3), (1, 7, 2))
            jobs.append(Job(unit, rank, time, seconds * probability.uniform(0.5, 1.5)))
    return loads, jobs


def waits(jobs: list[Job]) -> str:
    seconds = [job.started - job.sent for job in jobs]
    cuts = statistics.quantiles(seconds, n=100)
    return f"{cuts[49]:.1f} / {cuts[98]:.1f} / {max(seconds):.0f}"


def main() -> None:
    print("| Demand | Policy | Jobs | Loads | Wait, s: median / 99% / most | `high` alone |\n|" + "---|" * 6)
    for utilisation in UTILISATIONS:
        for name in ("first come", "arbiter"):
            loads, jobs = demand(utilisation)
            fleet = (
                Arbitrated(WORKERS, SLOTS, loads, 30)
                if name == "arbiter"
                else FirstComeFirstServed(WORKERS, SLOTS, loads)
            )
            fleet.run(jobs, until=100 * SECONDS)
            high = [job for job in jobs if job.rank == 0]
            cells = (f"{len(jobs):,}", f"{fleet.counts['loads']:,}", waits(jobs), waits(high))
            print(f"| {utilisation:.0%} | {name} | {' | '.join(cells)} |", flush=True)
    costs, counts = measure_costs(WORKERS, UNITS), fleet.counts
    amounts = {name: counts[name] for name in ("leads", "riders", "drawings")}
    amounts["worker-seconds"] = round(WORKERS * fleet.now)
    print("\n| What | In the last run | Commands each | Redis's processor, µs each |\n|---|---|---|---|")
    for name, amount in amounts.items():
        print(f"| {name} | {amount:,} | {costs[name].commands:.1f} | {1e6 * costs[name].seconds:.0f} |")
    total = {name: Cost(*(amount * each for each in costs[name])) for name, amount in amounts.items()}
    per_job = (total["leads"].commands + total["riders"].commands) / counts["jobs"]
    busy = sum(each.seconds for each in total.values()) / fleet.now
    print(
        f"\n{per_job:.1f} commands a job. At {counts['jobs'] / fleet.now:.0f} jobs a second, Redis is {busy:.0%} busy."
    )


if __name__ == "__main__":
    main()
