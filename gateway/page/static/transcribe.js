// The Transcribe view: uploads recordings and follows their jobs. The jobs go through /v1/jobs, so a reload cancels none.
import { fetchJson, jobPath, upload } from "./api.js";
import { addUnitOptions, button, byId, formValues, make, syncList } from "./dom.js";
import { cancelOrRetry, stateLine } from "./job_state.js";
import { ResultCard } from "./result.js";
import { isOpen, percent } from "./formatting.js";

const MAX_POLLED_JOBS = 20;
const MAX_STORED_RECORDINGS = 500;
const result = new ResultCard(byId("transcript"));
// A recording has a `name`, and after its upload either a `job` or a `problem`. A reload keeps all but its `file`.
const recordings = JSON.parse(sessionStorage.getItem("recordings") ?? "[]");
// Uploads are chained on this promise, so that they run one at a time.
let uploads = Promise.resolve();

export function start(config) {
  addUnitOptions(byId("unit"), config, "transcribe", "asr");
  byId("sent").append(make("p", "problem"));
  byId("options").addEventListener("submit", (event) => event.preventDefault());
  byId("files").addEventListener("change", (event) => {
    send([...event.target.files]);
    event.target.value = ""; // Without a reset, choosing the same file again would fire no event.
  });
  // Drops are handled on the whole page, since the browser would navigate to a file that missed the drop zone.
  for (const name of ["dragover", "dragleave", "drop"]) document.addEventListener(name, onDrag);
  addEventListener("beforeunload", (event) => {
    if (recordings.some(isSending)) event.preventDefault();
  });
  draw();
}

export async function refresh() {
  const open = recordings.filter((each) => each.job && isOpen(each.job));
  await Promise.all(open.slice(0, MAX_POLLED_JOBS).map(update));
  if (result.id) return;
  const newest = recordings.findLast((each) => each.job?.state === "succeeded" && !each.problem);
  if (newest) await showTranscript(newest);
}

const isSending = (recording) => !recording.job && !recording.problem;

function onDrag(event) {
  const isOtherInput = event.target.type === "file" && event.target !== byId("files");
  if (isOtherInput || !event.dataTransfer.types.includes("Files")) return;
  event.preventDefault();
  byId("drop").classList.toggle("over", event.type === "dragover");
  if (event.type !== "drop") return;
  location.hash = "transcribe";
  send([...event.dataTransfer.files]);
}

function send(files) {
  const { speakers, ...fields } = formValues(byId("options"));
  for (const file of files) {
    const recording = { key: `${Date.now()} ${recordings.length}`, name: file.name, file, sent: 0 };
    const form = new FormData();
    form.append("json", JSON.stringify({ ...fields, ...(speakers && { [speakers]: true }), metadata: { file: file.name } }));
    form.append("file", file);
    recordings.push(recording);
    uploads = uploads.then(() => sendOne(recording, form));
  }
  draw();
}

async function sendOne(recording, form) {
  try {
    recording.job = await upload("v1/jobs", form, (share) => {
      recording.sent = share;
      draw();
    });
  } catch (error) {
    recording.problem = error.message;
  }
  draw();
}

// Runs an action on a recording's job. If the job has been erased, the error shows beside that recording only.
async function unlessErased(recording, action) {
  try {
    await action();
  } catch (error) {
    if (error.status !== 404) throw error;
    Object.assign(recording, { job: null, problem: error.message });
  }
  draw();
}

const update = (recording) =>
  unlessErased(recording, async () => {
    recording.job = await fetchJson(`${jobPath(recording.job.id)}?result=false`);
  });

const showTranscript = (recording) => unlessErased(recording, () => result.show(recording.job.id, { recording: recording.file }));

function item(recording) {
  const { job, problem } = recording;
  const sending = recording.sent ? `sending, ${percent(recording.sent)}` : "waiting to be sent";
  const state = job ? stateLine(job) : make("div", problem ? "failed" : "faint", problem ?? sending);
  const show = async () => {
    await showTranscript(recording);
    result.card.scrollIntoView({ block: "nearest" });
  };
  const action = job?.state === "succeeded" ? button("Read", show) : job && cancelOrRetry(job, () => update(recording));
  return make("li", "", make("div", "live", make("strong", "", recording.name), state), make("div", "actions", action));
}

function draw() {
  byId("sent").hidden = !recordings.length;
  syncList(byId("recordings"), recordings.map((each) => [each.key, item(each)]).reverse(), "");
  const kept = recordings.map(({ key, name, job, problem }) => ({
    key, name, job, problem: job ? null : (problem ?? "The page was reloaded before this was sent. Send it again."),
  }));
  sessionStorage.setItem("recordings", JSON.stringify(kept.slice(-MAX_STORED_RECORDINGS)));
}
