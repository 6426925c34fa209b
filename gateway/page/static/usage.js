// The Usage view: what the key has used on each day. An admin sees every key's usage.
import { fetchJson } from "./api.js";
import { formValues } from "./controls.js";
import { byId, setOptions, syncList, tableRow } from "./dom.js";
import { duration } from "./formatting.js";
import { Poll } from "./polling.js";

const count = (number) => number.toLocaleString();
const FORMATTERS = { jobs: count, audio_seconds: duration, characters: count, tokens: count, device_seconds: duration };
// Every key that has had usage. A key stays on offer, and so stays chosen, for days on which it used nothing.
const keys = new Set();
let usage = [];
const poll = new Poll({
  fetch: () => fetchJson(`v1/usage?${new URLSearchParams(formValues(byId("days")))}`),
  show: (answer) => {
    usage = answer.usage;
    for (const { key } of usage) if (key) keys.add(key);
    setOptions(byId("usage-key"), [new Option("All", ""), ...[...keys].sort().map((key) => new Option(key, key))]);
    draw();
  },
});

export function start() {
  byId("days").addEventListener("change", ({ target }) => (target === byId("usage-key") ? draw() : poll.expire()));
}

export const open = () => poll.expire();
export const refresh = () => poll.refresh();

function draw() {
  const chosen = byId("usage-key").value;
  const rows = usage.filter((each) => !chosen || each.key === chosen);
  const total = { day: "Total", key: "", unit: "" };
  for (const name in FORMATTERS) total[name] = rows.reduce((sum, each) => sum + each[name], 0);
  const lines = [total, ...rows.toSorted((one, other) => other.day.localeCompare(one.day))].map((each) => {
    const figures = Object.entries(FORMATTERS).map(([name, format]) => format(each[name]));
    const line = tableRow(byId("usage"), each.day, each.key, each.unit, ...figures);
    line.classList.toggle("total", each === total);
    return [`${each.day} ${each.key} ${each.unit}`, line];
  });
  syncList(byId("usage"), rows.length ? lines : [], "Nothing on these days");
}
