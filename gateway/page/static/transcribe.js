// The Transcribe view: takes recordings, lists those that the key has sent, and opens their transcripts.
import { config } from "./config.js";
import { button, onClick } from "./controls.js";
import { byId, make } from "./dom.js";
import { dateTime, percent } from "./formatting.js";
import { cancelButton, deleteButton, hasFreshNote, noteLine, openButton, retryButton, slots } from "./job_actions.js";
import { JobCard } from "./job_card.js";
import { JobFeed } from "./job_feed.js";
import { canRetry, fileName, stateLine, taskName } from "./job_state.js";
import { SteadyList } from "./steady_list.js";
import { recall, remember } from "./tab_storage.js";
import * as options from "./transcribe_options.js";
import { Uploads } from "./uploads.js";

// This view stays open while people work, so its listing leaves most of a key's quota for their uploads.
const QUOTA_INTERVAL_MS = 60_000;
let card, feed, list, uploads;
// The ids of this tab's jobs whose transcripts open as soon as they are ready.
let awaited;

// An admin's listing has every key's jobs.
const isOwnRecording = (job) => taskName(job) === "transcribe" && fileName(job) && job.owner === config.key;

export function start() {
  awaited = recall("awaited") ?? [];
  card = new JobCard(byId("transcript"), draw);
  uploads = new Uploads({ onChange: draw, onAccepted });
  feed = new JobFeed({
    accepts: isOwnRecording,
    shownIds: () => list.keys,
    onChange: draw,
    quotaIntervalMs: QUOTA_INTERVAL_MS,
  });
  list = new SteadyList(byId("recordings"), byId("new-recordings"), {
    wantedKeys: () => [...[...uploads.pending.keys()].reverse(), ...feed.ids],
    rowOf: (key) => (uploads.pending.has(key) ? uploadRow(uploads.pending.get(key)) : recordingRow(feed.get(key))),
    mustStay: hasFreshNote,
    emptyText,
  });
  // Someone who has turned to the open transcript since sending a recording keeps it when that one is ready.
  for (const name of ["pointerdown", "wheel", "keydown"]) {
    byId("transcript").addEventListener(name, () => card.id && setAwaited([]), { passive: true });
  }
  options.start();
  onClick(byId("older-recordings"), () => feed.listMore());
  byId("files").addEventListener("change", ({ target }) => {
    takeFiles(target.files);
    target.value = ""; // Without a reset, choosing the same file again would fire no event.
  });
  draw();
}

export function open() {
  feed.relist();
  options.open();
}

export async function refresh() {
  await Promise.all([feed.refresh(), card.refresh(), options.refresh()]);
  openFinished();
}

export function takeFiles(files) {
  const fields = options.jobFields();
  for (const file of files) uploads.add(file, fields);
  list.draw({ mayMove: true });
}

function setAwaited(ids) {
  awaited = ids;
  remember("awaited", ids);
}

function onAccepted(upload, job) {
  feed.add(job);
  list.replaceKey(upload.id, job.id);
  setAwaited([...awaited, job.id]);
}

function openFinished() {
  const finished = awaited.filter((id) => feed.get(id)?.state === "succeeded");
  if (!finished.length || card.isInUse) return;
  setAwaited(awaited.filter((id) => !finished.includes(id)));
  card.show(feed.get(finished.at(-1)));
}

async function read(job) {
  setAwaited([]);
  await card.open(job.id);
}

function emptyText() {
  if (!feed.hasListed) return "Loading…";
  return feed.hasMore ? "None among the latest jobs" : "None yet";
}

function uploadRow(upload) {
  const sendAgain = () => {
    uploads.send(upload, options.jobFields());
    draw();
  };
  const dismiss = () => {
    uploads.dismiss(upload);
    list.draw({ mayMove: true });
  };
  const name = make("strong", upload.file.name);
  if (upload.problem) {
    const buttons = slots(false, button("Send again", sendAgain));
    return make(
      "li",
      buttons,
      name,
      make("p.failed", `not sent: ${upload.problem}`),
      button("Dismiss", dismiss, { className: "link" }),
    );
  }
  const sending = upload.sent < 1 ? `sending, ${percent(upload.sent)}` : "waiting for the fleet to take it";
  const buttons = slots(
    button("Stop", () => upload.stopping.abort()),
    false,
  );
  return make("li", buttons, name, make("p.faint", upload.sent ? sending : "waiting to be sent"));
}

function recordingRow(job) {
  const label = job.state === "succeeded" ? "Read" : "Open";
  const main = retryButton(job) || openButton(job, label, () => read(job));
  const isShown = job.id === card.id;
  return make(
    "li",
    { ariaCurrent: isShown ? "true" : null },
    slots(cancelButton(job), main),
    make("strong", fileName(job)),
    stateLine(job),
    make(
      "p.faint.about",
      `${dateTime(job.created)} `,
      isShown && make("span.badge", "open"),
      canRetry(job) && deleteButton(job),
    ),
    noteLine(job),
  );
}

function draw(how) {
  byId("older-recordings").hidden = !feed.hasMore;
  list.draw(how);
}
