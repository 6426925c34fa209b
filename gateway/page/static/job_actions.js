// Cancelling, retrying and deleting a job, and the note beside it that says what came of that.
import { fetchJson, fetchRecord, jobPath } from "./api.js";
import { button } from "./controls.js";
import { make } from "./dom.js";
import { timeNow } from "./formatting.js";
import { asDeleted, canRetry, isOpen, jobName } from "./job_state.js";
import { dropRecording } from "./kept_recordings.js";

const FRESH_NOTE_MS = 10_000;
// The note on the last action on each job, by its id.
const notes = new Map();
const listeners = [];

// `listener` is called when a job's note changes, and gets the job's new record if there is one.
export const onJobAction = (listener) => listeners.push(listener);

export const hasFreshNote = (id) => Date.now() < notes.get(id)?.time + FRESH_NOTE_MS;

export function noteLine(job) {
  const note = notes.get(job.id);
  return make("p.note", { role: "status" }, note && make(note.isProblem ? "span.failed" : "span", note.text));
}

function setNote(job, text, { record, isProblem = false } = {}) {
  notes.set(job.id, { text, isProblem, time: Date.now() });
  for (const listener of listeners) listener(record);
}

function noteFailure(job, verb, error) {
  setNote(job, `Couldn't ${verb} ${jobName(job)} at ${timeNow()}. ${error.message}`, { isProblem: true });
}

// `request` gives the job's new record, and what to say of it.
async function act(job, verb, request) {
  setNote(job, `Asking to ${verb} ${jobName(job)}…`);
  try {
    const { record, outcome } = await request();
    setNote(job, `${outcome} at ${timeNow()}.`, { record });
  } catch (error) {
    noteFailure(job, verb, error);
  }
}

const cancel = (job) =>
  act(job, "cancel", async () => {
    const { cancelled } = await fetchJson(`${jobPath(job.id)}/cancel`, { method: "POST" });
    const outcome = cancelled ? `Cancelled ${jobName(job)}` : `${jobName(job)} had already ended`;
    return { record: await fetchRecord(job.id), outcome };
  });

const retry = (job) =>
  act(job, "retry", async () => {
    const record = await fetchJson(`${jobPath(job.id)}/retry`, { method: "POST" });
    return { record, outcome: `Retried ${jobName(job)}` };
  });

async function erase(job) {
  if (!confirm(`Delete ${jobName(job)}, with all that the fleet keeps of it?`)) return;
  await act(job, "delete", async () => {
    await fetchJson(`${jobPath(job.id)}?erase=true`, { method: "DELETE" });
    await dropRecording(job.id);
    return { record: asDeleted(job), outcome: `Deleted ${jobName(job)}` };
  });
}

// Each of these gives a button, or false if the job's state doesn't allow the action.
export const cancelButton = (job) => isOpen(job) && button("Cancel", () => cancel(job));
export const retryButton = (job) => canRetry(job) && button("Retry", () => retry(job));
export const openButton = (job, label, open) =>
  job.state !== "deleted" && button(label, () => open().catch((error) => noteFailure(job, "open", error)));
export const deleteButton = (job) =>
  !isOpen(job) && job.state !== "deleted" && button("Delete", () => erase(job), { className: "link" });

// Gives each button a place of its own, which stays empty without it. So Retry never appears where Cancel was.
export const slots = (...buttons) => make("div.slots", ...buttons.map((each) => make("div", each)));
