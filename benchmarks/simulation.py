"""1,000 workers and 50 units under skewed, bursty demand: the queue arbiter against first-come-first-served.

The simulated fleet's load on Redis is estimated from costs that are measured on a real Redis.

make bench-simulation
"""

import random
import statistics
from collections.abc import Iterator

from harness.redis_costs import Cost, measure_costs
from harness.simulated_fleet import Arbitrated, FirstComeFirstServed, Job

WORKERS = 1000
UNITS = 50
UNITS_A_WORKER = 2
MAX_WAIT_SECONDS = 30
DEMAND_SECONDS = 300
#: The share of the fleet's time that the jobs would take with no loads, on average.
UTILISATIONS = (0.25, 0.7)
#: How many times as fast a unit's jobs arrive during a burst.
BURST_FACTOR = 5
#: The mean length of a burst, and of the calm between two.
BURST_SECONDS, CALM_SECONDS = 20, 140


def make_demand(utilisation: float) -> tuple[dict[str, float], list[Job]]:
    """Make the units' load times and the jobs. Popularity follows Zipf's law, and each unit has its own bursts."""
    rng = random.Random(0)
    loads = {f"u{number}": rng.uniform(2, 15) for number in range(UNITS)}
    weights = [1 / (number + 1) for number in range(UNITS)]
    mean_factor = (BURST_FACTOR * BURST_SECONDS + CALM_SECONDS) / (BURST_SECONDS + CALM_SECONDS)

    def arrivals(rate: float) -> Iterator[float]:
        time, bursting = 0.0, False
        while time < DEMAND_SECONDS:
            mean_seconds = BURST_SECONDS if bursting else CALM_SECONDS
            end = min(DEMAND_SECONDS, time + rng.expovariate(1 / mean_seconds))
            current_rate = rate * BURST_FACTOR if bursting else rate
            time += rng.expovariate(current_rate)
            while time < end:
                yield time
                time += rng.expovariate(current_rate)
            time, bursting = end, not bursting

    jobs = []
    for unit, weight in zip(loads, weights, strict=True):
        seconds = rng.uniform(1, 5)
        rate = utilisation * WORKERS * weight / sum(weights) / seconds / mean_factor
        for time in arrivals(rate):
            (rank,) = rng.choices(range(3), (1, 7, 2))
            jobs.append(Job(unit, rank, time, seconds * rng.uniform(0.5, 1.5)))
    return loads, jobs


def format_waits(jobs: list[Job]) -> str:
    seconds = [job.started - job.sent for job in jobs]
    cuts = statistics.quantiles(seconds, n=100)
    return f"{cuts[49]:.1f} / {cuts[98]:.1f} / {max(seconds):.0f}"


def main() -> None:
    print("| Demand | Policy | Jobs | Loads | Wait, s: median / 99% / max | `high` alone |\n|" + "---|" * 6)
    for utilisation in UTILISATIONS:
        for name in ("first come", "arbiter"):
            loads, jobs = make_demand(utilisation)
            if name == "arbiter":
                fleet = Arbitrated(WORKERS, UNITS_A_WORKER, loads, MAX_WAIT_SECONDS)
            else:
                fleet = FirstComeFirstServed(WORKERS, UNITS_A_WORKER, loads)
            fleet.run(jobs, until=100 * DEMAND_SECONDS)
            high = [job for job in jobs if job.rank == 0]
            cells = (f"{len(jobs):,}", f"{fleet.counts['loads']:,}", format_waits(jobs), format_waits(high))
            print(f"| {utilisation:.0%} | {name} | {' | '.join(cells)} |", flush=True)
    costs = measure_costs(WORKERS, UNITS)
    counts = fleet.counts
    amounts = {name: counts[name] for name in ("fetched jobs", "riders", "demand updates")}
    amounts["worker-seconds"] = round(WORKERS * fleet.now)
    print("\n| What | In the last run | Commands each | Redis's CPU time, µs each |\n|---|---|---|---|")
    for name, amount in amounts.items():
        print(f"| {name} | {amount:,} | {costs[name].commands:.1f} | {1e6 * costs[name].seconds:.0f} |")
    total = {name: Cost(*(amount * each for each in costs[name])) for name, amount in amounts.items()}
    per_job = (total["fetched jobs"].commands + total["riders"].commands) / counts["jobs"]
    busy = sum(each.seconds for each in total.values()) / fleet.now
    print(
        f"\n{per_job:.1f} commands a job. At {counts['jobs'] / fleet.now:.0f} jobs a second, Redis is {busy:.0%} busy."
    )


if __name__ == "__main__":
    main()
