// Keeping what the page shows up to date: the refresh loop, and each request that it repeats.
import { config } from "./config.js";

const TICK_MS = 1000;
const INTERVAL_MS = 2000;
const QUOTA_INTERVAL_MS = 15_000;
let isWanted = false;
let wake = () => {};

// Calls `refresh` every second, and one call at a time, until it returns false.
export async function refreshForever(refresh) {
  document.addEventListener("visibilitychange", refreshNow);
  while (true) {
    isWanted = false;
    if ((await refresh()) === false) return;
    await new Promise((resolve) => {
      wake = resolve;
      setTimeout(resolve, isWanted ? 0 : TICK_MS);
    });
  }
}

export function refreshNow() {
  isWanted = true;
  wake();
}

// A request that is repeated. It counts toward a key's requests a minute, so a key with that quota makes it less often.
export class Poll {
  #fetch;
  #show;
  #quotaIntervalMs;
  #dueAt = 0;
  #answeredAt = null;
  #generation = 0;

  constructor({ fetch, show, quotaIntervalMs = QUOTA_INTERVAL_MS }) {
    this.#fetch = fetch;
    this.#show = show;
    this.#quotaIntervalMs = quotaIntervalMs;
  }

  // Has the request made again at once. An answer that is on its way is dropped, since it may be for other filters.
  expire() {
    this.#dueAt = 0;
    this.#generation++;
    refreshNow();
  }

  // A request that fails stays due, so every refresh fails until the data is current again.
  async refresh() {
    const askedAt = Date.now();
    if (askedAt < this.#dueAt) return;
    const generation = this.#generation;
    const answer = await this.#fetch().catch((error) => {
      throw Object.assign(error, { answeredAt: this.#answeredAt });
    });
    if (generation !== this.#generation) return;
    this.#answeredAt = Date.now();
    // A slow request, such as a listing of thousands of jobs, is made less often.
    const interval = Math.max(INTERVAL_MS, 5 * (this.#answeredAt - askedAt));
    this.#dueAt =
      askedAt + (config.requests_per_minute ? this.#quotaIntervalMs : Math.min(interval, QUOTA_INTERVAL_MS));
    this.#show(answer, askedAt);
  }
}
