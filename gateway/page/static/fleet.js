// For an admin: the workers with their memory, the queues, and the last loads and evictions.
import { ask } from "./api.js";
import { fill, make, part, row } from "./dom.js";
import { moment, size } from "./wording.js";

const COLOURS = ["#3b78d8", "#e08a1e", "#2f9e6e", "#b455c4", "#d6534d", "#1fa3b5", "#8c9a22", "#d45f96"];
const OTHER_COLOUR = "#9aa1ac";
let status;

export async function poll() {
  status = await ask("v1/status");
  const waiting = Object.values(status.queues).reduce((sum, count) => sum + count, 0);
  const workers = status.workers.length === 1 ? "1 worker" : `${status.workers.length || "No"} workers`;
  const text = `${workers}, ${waiting} waiting${status.beat ? "" : ". No beat runs, so idle units stay loaded."}`;
  if (part("summary").textContent !== text) part("summary").textContent = text;
  draw(true);
}

// What the workers were last seen doing is no longer known to be so.
export function forget() {
  if (status) draw(false);
}

function draw(isKnown) {
  const units = Object.keys(status.queues);
  fill(part("workers"), status.workers.map((each) => [each.name, workerCard(each, units, isKnown)]), "No worker is running.");
  fill(part("queues"), units.map((unit) => [unit, queueRow(unit)]), "None");
  fill(part("events"), status.events.map((each) => [`${each.time} ${each.worker} ${each.unit}`, eventItem(each)]), "None yet");
}

function coloured(className, colour) {
  const made = make("span", className);
  made.style.background = colour;
  return made;
}

function workerCard(worker, units, isKnown) {
  const own = worker.resident.filter((each) => each.device === worker.device);
  const use = (unit) => (unit.busy ? ", in use" : `, idle ${Math.round(unit.idle_for)} s`);
  const shares = own.map((each) => ({
    label: `${each.unit} ${size(each.bytes)}${isKnown ? use(each) : ""}`,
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
  const about = make("span", worker.healthy ? "faint" : "failed", ` on ${worker.device}, ${isKnown ? state : "state unknown"}`);
  return make("div", "worker", make("p", "", make("strong", "", worker.name), about), bar, legend);
}

function queueRow(unit) {
  const names = status.workers.filter((each) => each.units.includes(unit)).map((each) => each.name);
  const served = names.length > 4 ? `${names.length} workers` : names.join(", ");
  const waiting = status.queues[unit];
  return row(part("queues"), unit, waiting, make("p", served ? "" : waiting ? "failed" : "faint", served || "nobody"));
}

function eventItem(event) {
  const what = `${event.worker} ${event.action === "load" ? "loaded" : "evicted"} ${event.unit}: ${event.reason}`;
  const cost = make("span", "faint", ` (${size(event.bytes)}, ${event.seconds.toFixed(1)} s)`);
  return make("li", "", make("span", "", what, cost), make("span", "faint", moment(event.time)));
}
