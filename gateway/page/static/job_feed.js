// The records behind a list of jobs: listed from time to time, and with their states followed in between.
import { fetchJson, fetchRecord } from "./api.js";
import { onJobAction } from "./job_actions.js";
import { asDeleted, canRetry, isOpen } from "./job_state.js";
import { Poll } from "./polling.js";

const PAGE_SIZE = 50;
const MAX_LISTED_JOBS = 10_000;
// While few of the listed jobs are wanted, the listing grows by itself, up to this size.
const MAX_SEARCHED_JOBS = 800;
const FEW_JOBS = 10;
const MAX_FOLLOWED_JOBS = 100;
// A listing may lack what a job is waiting for, so this many running jobs, and as many queued ones, are fetched singly.
const MAX_DETAILED_JOBS = 3;

export class JobFeed {
  // The ids of the listed jobs, newest first.
  ids = [];
  hasMore = false;
  hasListed = false;
  // Each job's record, with the time at which it was asked for. A slow answer must not replace a newer one.
  #entries = new Map();
  #detailedIds = new Set();
  // The jobs that `add` was given, newest first. A listing that was asked for before then can't have them.
  #added = [];
  #limit = PAGE_SIZE;
  // Whether the user has asked for the next listing, which may then move the rows.
  #isAskedFor = false;
  #options;
  #listing;

  // `filters()` gives the listing's query, and `accepts(job)` filters further. `shownIds()` gives the jobs to follow.
  constructor({ filters = () => ({}), accepts = () => true, shownIds, onChange, quotaIntervalMs }) {
    this.#options = { filters, accepts, shownIds, onChange };
    this.#listing = new Poll({
      fetch: () => fetchJson(`v1/jobs?${new URLSearchParams({ ...filters(), limit: this.#limit })}`),
      show: (page, askedAt) => this.#takeListing(page, askedAt),
      quotaIntervalMs,
    });
    onJobAction((job) => {
      if (this.#entries.has(job?.id)) this.#store(job, Date.now());
      if (job?.state === "deleted") this.ids = this.ids.filter((id) => id !== job.id);
      onChange();
    });
  }

  get(id) {
    return this.#entries.get(id)?.job;
  }

  // Lists a job that the page has just sent, ahead of the next listing.
  add(job) {
    this.#store(job, Date.now());
    this.#added.unshift({ id: job.id, time: Date.now() });
    if (!this.ids.includes(job.id)) this.ids.unshift(job.id);
  }

  relist(limit = this.#limit) {
    this.#limit = Math.min(limit, MAX_LISTED_JOBS);
    this.#isAskedFor = true;
    this.#listing.expire();
  }

  listFirstPage() {
    this.relist(PAGE_SIZE);
  }

  listMore() {
    this.relist(2 * this.#limit);
  }

  async refresh() {
    await Promise.all([this.#listing.refresh(), this.#followStates()]);
  }

  #store(job, askedAt) {
    if (!(this.#entries.get(job.id)?.askedAt > askedAt)) this.#entries.set(job.id, { job, askedAt });
  }

  #takeListing(page, askedAt) {
    const { accepts, shownIds, onChange } = this.#options;
    const jobs = page.jobs.filter(accepts);
    for (const job of jobs) if (!(this.#detailedIds.has(job.id) && this.get(job.id))) this.#store(job, askedAt);
    const listed = new Set(jobs.map((job) => job.id));
    this.#added = this.#added.filter(({ id, time }) => time >= askedAt && !listed.has(id));
    this.ids = [...this.#added.map(({ id }) => id), ...listed];
    this.hasMore = page.has_more && this.#limit < MAX_LISTED_JOBS;
    this.hasListed = true;
    const needed = new Set([...this.ids, ...shownIds()]);
    for (const id of this.#entries.keys()) if (!needed.has(id)) this.#entries.delete(id);
    onChange({ mayMove: this.#isAskedFor });
    this.#isAskedFor = false;
    if (this.hasMore && jobs.length < FEW_JOBS && this.#limit < MAX_SEARCHED_JOBS) {
      this.#limit *= 4;
      this.#listing.expire();
    }
  }

  // None of these requests counts toward a key's quota.
  async #followStates() {
    const shown = this.#options.shownIds().map((id) => this.get(id));
    const unsettled = shown.filter((job) => job && (isOpen(job) || canRetry(job)));
    // The oldest open jobs come first, since they are the next to run.
    const byUrgency = [...unsettled.filter(isOpen).reverse(), ...unsettled.filter(canRetry)];
    const jobs = byUrgency.slice(0, MAX_FOLLOWED_JOBS);
    const detailed = ["running", "queued"].flatMap((state) =>
      unsettled.filter((job) => job.state === state).slice(0, MAX_DETAILED_JOBS),
    );
    this.#detailedIds = new Set(detailed.map((job) => job.id));
    if (!jobs.length) return;
    const askedAt = Date.now();
    const updates = (await fetchJson(`v1/progress?${new URLSearchParams(jobs.map((job) => ["id", job.id]))}`)).jobs;
    // A job whose state has changed needs its record, which has its times and any failure's reason.
    const needingRecords = new Set(detailed);
    for (const [index, job] of jobs.entries()) {
      if (updates[index].state !== job.state) needingRecords.add(job);
      else if (isOpen(job)) this.#store({ ...job, progress: updates[index].progress }, askedAt);
    }
    await Promise.all([...needingRecords].map(async (job) => this.#store(await fetchNewRecord(job), askedAt)));
    this.#options.onChange();
  }
}

// The job's record as it is now, even if the job has been deleted or has expired.
export const fetchNewRecord = (job) =>
  fetchRecord(job.id).catch((error) => {
    if (error.status === 404) return asDeleted(job);
    throw error;
  });
