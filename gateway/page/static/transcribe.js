// Sending recordings, and following them. Each is a job of its own, so a reload or another file cancels none.
import { ask, jobPath, upload } from "./api.js";
import { button, fill, filled, make, offerUnits, part } from "./dom.js";
import { controls, stateLine } from "./job.js";
import { ResultCard } from "./result.js";
import { isOpen, percent } from "./wording.js";

const MOST_ASKED = 20;
const result = new ResultCard(part("transcript"));
// Each has a `name`, and in time its `job` or a `problem`. Its `file` is lost at a reload.
const recordings = JSON.parse(sessionStorage.getItem("recordings") ?? "[]");
let uploads = Promise.resolve();

export function start(config) {
  offerUnits(part("unit"), config, "transcribe", "asr");
  part("sent").append(make("p", "problem"));
  part("options").addEventListener("submit", (event) => event.preventDefault());
  part("files").addEventListener("change", (event) => {
    send([...event.target.files]);
    event.target.value = ""; // Else the same file can't be chosen again.
  });
  // On the whole page, since a file that missed the box would otherwise replace it.
  for (const name of ["dragover", "dragleave", "drop"]) document.addEventListener(name, onDrag);
  addEventListener("beforeunload", (event) => recordings.some(isSending) && event.preventDefault());
  draw();
}

export async function refresh() {
  const open = recordings.filter((each) => each.job && isOpen(each.job));
  await Promise.all(open.slice(0, MOST_ASKED).map(update));
  const first = !result.id && recordings.findLast((each) => each.job?.state === "succeeded" && !each.problem);
  if (first) await read(first);
}

const isSending = (recording) => !recording.job && !recording.problem;

function onDrag(event) {
  const isOtherInput = event.target.type === "file" && event.target !== part("files");
  if (isOtherInput || !event.dataTransfer.types.includes("Files")) return;
  event.preventDefault();
  part("drop").classList.toggle("over", event.type === "dragover");
  if (event.type !== "drop") return;
  location.hash = "transcribe";
  send([...event.dataTransfer.files]);
}

function send(files) {
  const { speakers, ...fields } = filled(part("options"));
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

// A job that has been erased is that recording's problem, and not the page's.
async function unlessGone(recording, action) {
  try {
    await action();
  } catch (error) {
    if (error.status !== 404) throw error;
    Object.assign(recording, { job: null, problem: error.message });
  }
  draw();
}

const update = (recording) =>
  unlessGone(recording, async () => (recording.job = await ask(`${jobPath(recording.job.id)}?result=false`)));

const read = (recording) => unlessGone(recording, () => result.show(recording.job.id, { recording: recording.file }));

function item(recording) {
  const { job, problem } = recording;
  const sending = recording.sent ? `sending, ${percent(recording.sent)}` : "waiting to be sent";
  const state = job ? stateLine(job) : make("div", problem ? "failed" : "faint", problem ?? sending);
  const show = async () => {
    await read(recording);
    result.card.scrollIntoView({ block: "nearest" });
  };
  const action = job?.state === "succeeded" ? button("Read", show) : job && controls(job, () => update(recording));
  return make("li", "", make("div", "live", make("strong", "", recording.name), state), make("div", "actions", action));
}

function draw() {
  part("sent").hidden = !recordings.length;
  fill(part("recordings"), recordings.map((each) => [each.key, item(each)]).reverse(), "");
  const kept = recordings.map(({ key, name, job, problem }) => ({
    key, name, job, problem: job ? null : (problem ?? "The page was reloaded before this was sent. Send it again."),
  }));
  sessionStorage.setItem("recordings", JSON.stringify(kept.slice(-500)));
}
