// The Fleet view, for admins: the workers with their memory, the queues, and the latest loads and evictions.
import { fetchJson } from "./api.js";
import { unitDescription } from "./descriptions.js";
import { byId, make, setText, syncList, tableRow } from "./dom.js";
import { dateTime, palette, size } from "./formatting.js";

const OTHER_COLOUR = "#9aa1ac";
const colourOf = palette();
let status;

export async function poll() {
  try {
    status = await fetchJson("v1/status");
  } catch (error) {
    // The last status is drawn again, without claiming that a worker is still busy or idle.
    if (status) draw(false);
    throw error;
  }
  const waiting = Object.values(status.queues).reduce((sum, count) => sum + count, 0);
  const workers = status.workers.length === 1 ? "1 worker" : `${status.workers.length || "No"} workers`;
  const text = `${workers}, ${waiting} waiting${status.beat ? "" : ". No beat runs, so idle units stay loaded."}`;
  setText(byId("summary"), text);
  draw(true);
}

function draw(isFresh) {
  const units = Object.keys(status.queues);
  syncList(
    byId("workers"),
    status.workers.map((each) => [each.name, workerCard(each, isFresh)]),
    "No worker is running.",
  );
  syncList(
    byId("queues"),
    units.map((unit) => [unit, queueRow(unit)]),
    "None",
  );
  syncList(
    byId("events"),
    status.events.map((each) => [`${each.time} ${each.worker} ${each.unit}`, eventItem(each)]),
    "None yet",
  );
}

function coloured(className, colour) {
  const element = make(`span.${className}`);
  element.style.background = colour;
  return element;
}

function workerCard(worker, isFresh) {
  const onDevice = worker.resident.filter((each) => each.device === worker.device);
  const use = (unit) => (unit.busy ? ", in use" : `, idle ${Math.round(unit.idle_for)} s`);
  const shares = onDevice.map((each) => ({
    label: `${each.unit} ${size(each.bytes)}${isFresh ? use(each) : ""}`,
    bytes: each.bytes,
    colour: colourOf(each.unit),
  }));
  const memory = worker.memory ?? { used: 0, free: 0, total: 1 };
  const other = Math.max(0, memory.used - onDevice.reduce((sum, each) => sum + each.bytes, 0));
  shares.push({ label: `other ${size(other)}`, bytes: other, colour: OTHER_COLOUR });
  const bar = make("div.bar");
  const legend = make("p.legend");
  for (const share of shares) {
    const slice = Object.assign(coloured("slice", share.colour), { title: share.label });
    slice.style.width = `${(100 * share.bytes) / memory.total}%`;
    bar.append(slice);
    legend.append(make("span", coloured("swatch", share.colour), share.label));
  }
  const elsewhere = worker.resident.filter((each) => !onDevice.includes(each));
  legend.append(...elsewhere.map((each) => make("span", `${each.unit} ${size(each.bytes)} on ${each.device}`)));
  legend.append(make("span.faint", `${size(memory.free)} free of ${size(memory.total)}`));
  const state = isFresh ? (worker.fault ?? activityOf(worker)) : "state unknown";
  const about = make(worker.healthy ? "span.faint" : "span.failed", ` on ${worker.device}, ${state}`);
  return make("div.worker", make("p", make("strong", worker.name), about), bar, legend);
}

function activityOf(worker) {
  if (worker.loading) return `loading ${worker.loading}`;
  if (worker.resident.some((unit) => unit.busy)) return "busy";
  return worker.paused_for ? "handed over" : "idle";
}

function queueRow(unit) {
  const names = status.workers.filter((each) => each.units.includes(unit)).map((each) => each.name);
  const served = names.length > 4 ? `${names.length} workers` : names.join(", ");
  const waiting = status.queues[unit];
  const servedBy = served ? make("p", served) : make(waiting ? "p.failed" : "p.faint", "nobody");
  const name = make("div", unit, make("div.faint.about", unitDescription(unit)));
  return tableRow(byId("queues"), name, waiting, servedBy);
}

function eventItem(event) {
  const what = `${event.worker} ${event.action === "load" ? "loaded" : "evicted"} ${event.unit}: ${event.reason}`;
  const cost = make("span.faint", ` (${size(event.bytes)}, ${event.seconds.toFixed(1)} s)`);
  return make("li", make("span", what, cost), make("span.faint", dateTime(event.time)));
}
