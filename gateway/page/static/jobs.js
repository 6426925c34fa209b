// The list of jobs: filtering it, opening one, cancelling and retrying.
import { ask } from "./api.js";
import { button, fill, filled, make, offerUnits, onSubmit, part, reporting, row } from "./dom.js";
import { controls, stateLine } from "./job.js";
import { ResultCard } from "./result.js";
import { duration, isOpen, moment } from "./wording.js";

const PAGE = 50, MOST_GLANCED = 100;
// Each listing counts against a team's requests a minute. Following its jobs doesn't.
const ADMIN_LIST_MS = 1000, TEAM_LIST_MS = 15_000;
const result = new ResultCard(part("job"));
let jobs = [], limit = PAGE, listEvery, listedAt = 0, listings = 0;

export function start(config) {
  listEvery = config.is_admin ? ADMIN_LIST_MS : TEAM_LIST_MS;
  part("job-unit").append(new Option("Any", ""));
  offerUnits(part("job-unit"), config);
  part("filters").addEventListener("change", (event) => event.target.name && relist(PAGE));
  part("more").addEventListener("click", () => relist(2 * limit));
  onSubmit(part("filters"), () => part("job-id").value.trim() && show(part("job-id").value.trim()));
}

export const open = () => relist(limit);

export async function refresh() {
  await (Date.now() > listedAt + listEvery ? list() : glance());
  await result.refresh();
}

function relist(count) {
  limit = Math.min(count, 10_000);
  return reporting(part("job-list"), list);
}

async function list() {
  const number = ++listings;
  listedAt = Date.now();
  const page = await ask(`v1/jobs?${new URLSearchParams({ ...filled(part("filters")), limit })}`);
  if (number !== listings) return; // The filters have changed since.
  jobs = page.jobs;
  part("more").hidden = !page.has_more;
  draw();
}

async function glance() {
  const open = jobs.filter(isOpen).slice(0, MOST_GLANCED);
  if (!open.length) return;
  const found = await ask(`v1/progress?${new URLSearchParams(open.map((job) => ["id", job.id]))}`);
  open.forEach((job, at) => found.jobs[at].state && Object.assign(job, found.jobs[at]));
  draw();
}

async function show(id) {
  await result.show(id);
  result.card.scrollIntoView();
}

function draw() {
  fill(part("jobs"), jobs.map((job) => [job.id, jobRow(job)]), "None");
}

function jobRow(job) {
  // The commands take the start of an id, but only of one that the fleet made.
  const id = /^[0-9a-f]{8}-[0-9a-f-]{27}$/.test(job.id) ? job.id.slice(0, 8) : job.id;
  const name = make("div", "", make("code", "id", id), job.owner && make("div", "faint", job.owner));
  const took = job.ended ? duration(job.ended - job.created) : "";
  const actions = make("div", "actions", controls(job, list), button("Open", () => show(job.id)));
  return row(part("jobs"), name, moment(job.created), job.unit, stateLine(job), took, actions);
}
