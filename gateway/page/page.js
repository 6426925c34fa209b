"use strict";

const COLOURS = ["#3b78d8", "#e08a1e", "#2f9e6e", "#b455c4", "#d6534d", "#1fa3b5", "#8c9a22", "#d45f96"];
const OTHER_COLOUR = "#9aa1ac";
const REFRESH_MS = 1000;

const part = (id) => document.getElementById(id);
const clock = (seconds) => new Date(seconds * 1000).toLocaleTimeString([], { hourCycle: "h23" });
const size = (bytes) => (bytes < 2 ** 30 ? `${Math.round(bytes / 2 ** 20)} MiB` : `${(bytes / 2 ** 30).toFixed(1)} GiB`);

// Strings are appended as text, so nothing from the fleet is ever read as markup.
function make(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

const row = (...cells) => make("tr", "", ...cells.map((cell) => make("td", "", cell)));

function fill(id, items, none) {
  const empty = part(id).tagName === "TBODY" ? row(none) : make(id === "events" ? "li" : "p", "faint", none);
  part(id).replaceChildren(...(items.length ? items : [empty]));
}

async function ask(path, options = {}) {
  const key = sessionStorage.getItem("key");
  const response = await fetch(path, { ...options, headers: key ? { Authorization: `Bearer ${key}` } : {} });
  if (path === "v1/status") part("login").hidden = ![401, 403].includes(response.status);
  if (response.status === 401) throw new Error(key ? "That key is wrong." : "This gateway needs a key.");
  const body = await response.json();
  if (!response.ok) throw new Error(body.error.message);
  return body;
}

function coloured(className, colour) {
  const made = make("span", className);
  made.style.background = colour;
  return made;
}

function workerCard(worker, units) {
  const own = worker.resident.filter((each) => each.device === worker.device);
  const shares = own.map((each) => ({
    label: `${each.unit} ${size(each.bytes)}, ${each.busy ? "in use" : `idle ${Math.round(each.idle_for)} s`}`,
    bytes: each.bytes,
    colour: COLOURS[Math.max(0, units.indexOf(each.unit)) % COLOURS.length],
  }));
  const memory = worker.memory ?? { used: 0, free: 0, total: 1 };
  const other = Math.max(0, memory.used - own.reduce((sum, each) => sum + each.bytes, 0));
  shares.push({ label: `other ${size(other)}`, bytes: other, colour: OTHER_COLOUR });
  const bar = make("div", "bar");
  const legend = make("p", "legend");
  for (const share of shares) {
    const slice = Object.assign(coloured("", share.colour), { title: share.label });
    slice.style.width = `${(100 * share.bytes) / memory.total}%`;
    bar.append(slice);
    legend.append(make("span", "", coloured("swatch", share.colour), share.label));
  }
  const elsewhere = worker.resident.filter((each) => !own.includes(each));
  legend.append(...elsewhere.map((each) => make("span", "", `${each.unit} ${size(each.bytes)} on ${each.device}`)));
  legend.append(make("span", "faint", `${size(memory.free)} free of ${size(memory.total)}`));
  const working = worker.resident.some((each) => each.busy) ? "busy" : worker.paused_for ? "handed over" : "idle";
  const state = worker.fault ?? (worker.loading ? `loading ${worker.loading}` : working);
  const about = make("span", worker.healthy ? "faint" : "failed", ` on ${worker.device}, ${state}`);
  return make("div", "worker", make("p", "", make("strong", "", worker.name), about), bar, legend);
}

function queueRow([unit, waiting], workers) {
  const names = workers.filter((each) => each.units.includes(unit)).map((each) => each.name);
  const served = names.length > 4 ? `${names.length} workers` : names.join(", ");
  return row(unit, String(waiting), served || make("span", waiting ? "failed" : "faint", "nobody"));
}

function eventItem(event) {
  const what = `${event.worker} ${event.action === "load" ? "loaded" : "evicted"} ${event.unit}`;
  const cost = ` (${size(event.bytes)}, ${event.seconds.toFixed(1)} s)`;
  const time = make("span", "faint", `${clock(event.time)} `);
  return make("li", event.action, time, `${what}: ${event.reason}`, make("span", "faint", cost));
}

function jobRow(job) {
  const running = job.state === "running" ? `running, ${Math.round(100 * job.progress)}%` : job.state;
  const state = job.state === "failed" ? `failed: ${job.error.code}` : job.activity || running;
  const took = job.ended ? `${(job.ended - job.created).toFixed(1)} s` : "";
  const id = Object.assign(make("code", "", job.id.slice(0, 8)), { title: job.id });
  return row(clock(job.created), id, job.unit, make("span", job.state, state), took);
}

async function offerUnits() {
  const listens = (await ask("v1/models")).data.filter((each) => each.tasks.includes("speechfleet.transcribe"));
  part("unit").replaceChildren(...listens.map((each) => new Option(each.id, each.id, false, each.id === "asr")));
}

async function refresh() {
  try {
    if (!part("unit").length) await offerUnits().catch(() => {});
    const status = await ask("v1/status");
    const units = Object.keys(status.queues);
    fill("workers", status.workers.map((each) => workerCard(each, units)), "No worker is running.");
    fill("queues", Object.entries(status.queues).map((each) => queueRow(each, status.workers)), "None");
    fill("events", status.events.map(eventItem), "None yet");
    fill("jobs", status.jobs.map(jobRow), "None yet");
    part("notice").textContent = status.beat ? "" : "No beat is running, so idle units stay loaded.";
  } catch (error) {
    part("notice").textContent = error instanceof TypeError ? "The gateway doesn't answer." : error.message;
  }
}

let upload = new AbortController();

async function transcribe(file) {
  if (!file) return;
  upload.abort();
  upload = new AbortController();
  const show = (className, textContent) => Object.assign(part("transcript"), { className, textContent });
  const body = new FormData();
  body.append("model", part("unit").value);
  body.append("file", file);
  show("faint", `Transcribing ${file.name}…`);
  try {
    const result = await ask("v1/audio/transcriptions", { method: "POST", body, signal: upload.signal });
    const warnings = (result.warnings ?? []).map((each) => `Warning: ${each.message}`);
    show("", [result.text || "No speech was heard.", ...warnings].join("\n"));
  } catch (error) {
    if (error.name !== "AbortError") show("failed", error.message);
  }
}

part("login").addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.setItem("key", part("key").value.trim());
  refresh();
});
part("file").addEventListener("change", (event) => transcribe(event.target.files[0]));
// On the whole page, since a file that missed the box would otherwise replace it.
for (const name of ["dragover", "dragleave", "drop"]) {
  document.addEventListener(name, (event) => {
    event.preventDefault();
    part("drop").classList.toggle("over", name === "dragover");
    if (name === "drop") transcribe(event.dataTransfer.files[0]);
  });
}

(async function keepFresh() {
  if (!document.hidden) await refresh();
  setTimeout(keepFresh, REFRESH_MS);
})();
