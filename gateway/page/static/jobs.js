// The Jobs view: lists and filters jobs, and opens, cancels or retries one.
import { formValues, onClick, onSubmit } from "./controls.js";
import { unitOptions } from "./descriptions.js";
import { byId, make, tableRow } from "./dom.js";
import { dateTime } from "./formatting.js";
import { cancelButton, hasFreshNote, noteLine, openButton, retryButton, slots } from "./job_actions.js";
import { JobCard } from "./job_card.js";
import { JobFeed } from "./job_feed.js";
import { fileName, shortId, stateLine, taskName, timeTaken } from "./job_state.js";
import { SteadyList } from "./steady_list.js";

const form = byId("filters");
let card, feed, list;

export function start() {
  card = new JobCard(byId("job"), () => {
    draw();
    // The rows are laid out anew in the space beside the card.
    byId("jobs").querySelector("[aria-current]")?.scrollIntoView({ block: "nearest" });
  });
  feed = new JobFeed({ filters: () => formValues(form), shownIds: () => list.keys, onChange: draw });
  list = new SteadyList(byId("jobs"), byId("new-jobs"), {
    wantedKeys: () => feed.ids,
    rowOf: (id) => jobRow(feed.get(id)),
    mustStay: hasFreshNote,
    emptyText: () => (feed.hasListed ? "None" : "Loading…"),
  });
  byId("job-unit").append(new Option("Any", ""), ...unitOptions());
  form.addEventListener("change", ({ target }) => target.name && feed.listFirstPage());
  onClick(byId("more"), () => feed.listMore());
  onSubmit(form, async () => {
    const id = byId("job-id").value.trim();
    if (id) await card.open(id);
  });
  draw();
}

export const open = () => feed.relist();
export const refresh = () => Promise.all([feed.refresh(), card.refresh()]);

function draw(how) {
  byId("more").hidden = !feed.hasMore;
  list.draw(how);
}

function jobRow(job) {
  const about = make("div.faint", make("code.id", shortId(job)), job.owner && ` · ${job.owner}`);
  const name = make("div", make("strong", fileName(job) ?? taskName(job)), about);
  const state = make("div", stateLine(job), noteLine(job));
  const opening = openButton(job, "Open", () => card.open(job.id));
  const buttons = slots(cancelButton(job), retryButton(job), opening);
  const row = tableRow(byId("jobs"), name, dateTime(job.created), job.unit, state, timeTaken(job), buttons);
  row.ariaCurrent = job.id === card.id ? "true" : null;
  return row;
}
