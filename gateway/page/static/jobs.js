// The Jobs view: lists and filters jobs, and opens, cancels or retries one.
import { fetchJson } from "./api.js";
import { addUnitOptions, button, byId, formValues, make, onSubmit, showingErrors, syncList, tableRow } from "./dom.js";
import { cancelOrRetry, stateLine } from "./job_state.js";
import { ResultCard } from "./result.js";
import { dateTime, duration, isOpen } from "./formatting.js";

const PAGE_SIZE = 50;
const MAX_LISTED_JOBS = 10_000;
const MAX_PROGRESS_IDS = 100;
// Listing jobs counts against a team's rate limit and polling their progress doesn't, so a team's page lists less often.
const ADMIN_LIST_INTERVAL_MS = 1000;
const TEAM_LIST_INTERVAL_MS = 15_000;
const result = new ResultCard(byId("job"));
let jobs = [];
let limit = PAGE_SIZE;
let listIntervalMs;
let listedAt = 0;
let latestListing = 0;

export function start(config) {
  listIntervalMs = config.is_admin ? ADMIN_LIST_INTERVAL_MS : TEAM_LIST_INTERVAL_MS;
  byId("job-unit").append(new Option("Any", ""));
  addUnitOptions(byId("job-unit"), config);
  byId("filters").addEventListener("change", (event) => {
    if (event.target.name) relist(PAGE_SIZE);
  });
  byId("more").addEventListener("click", () => relist(2 * limit));
  onSubmit(byId("filters"), async () => {
    const id = byId("job-id").value.trim();
    if (id) await show(id);
  });
}

export const open = () => relist(limit);

export async function refresh() {
  await (Date.now() > listedAt + listIntervalMs ? list() : updateProgress());
  await result.refresh();
}

function relist(count) {
  limit = Math.min(count, MAX_LISTED_JOBS);
  return showingErrors(byId("job-list"), list);
}

async function list() {
  const listing = ++latestListing;
  listedAt = Date.now();
  const page = await fetchJson(`v1/jobs?${new URLSearchParams({ ...formValues(byId("filters")), limit })}`);
  if (listing !== latestListing) return; // A newer request, perhaps with other filters, has replaced this one.
  jobs = page.jobs;
  byId("more").hidden = !page.has_more;
  draw();
}

async function updateProgress() {
  const open = jobs.filter(isOpen).slice(0, MAX_PROGRESS_IDS);
  if (!open.length) return;
  const found = await fetchJson(`v1/progress?${new URLSearchParams(open.map((job) => ["id", job.id]))}`);
  for (const [index, update] of found.jobs.entries()) {
    if (update.state) Object.assign(open[index], update);
  }
  draw();
}

async function show(id) {
  await result.show(id);
  result.card.scrollIntoView();
}

function draw() {
  syncList(byId("jobs"), jobs.map((job) => [job.id, jobRow(job)]), "None");
}

function jobRow(job) {
  // A UUID is shortened, since the commands accept its prefix. A producer's own id must be shown in full.
  const id = /^[0-9a-f]{8}-[0-9a-f-]{27}$/.test(job.id) ? job.id.slice(0, 8) : job.id;
  const name = make("div", "", make("code", "id", id), job.owner && make("div", "faint", job.owner));
  const took = job.ended ? duration(job.ended - job.created) : "";
  const actions = make("div", "actions", cancelOrRetry(job, list), button("Open", () => show(job.id)));
  return tableRow(byId("jobs"), name, dateTime(job.created), job.unit, stateLine(job), took, actions);
}
