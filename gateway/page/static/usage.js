// The Usage view: what the key has used on each day. An admin sees every key's usage.
import { fetchJson } from "./api.js";
import { byId, formValues, showingErrors, syncList, tableRow } from "./dom.js";
import { duration } from "./formatting.js";

const count = (number) => number.toLocaleString();
const FORMATTERS = { jobs: count, audio_seconds: duration, characters: count, tokens: count, device_seconds: duration };

export function start() {
  byId("days").addEventListener("change", open);
}

export const open = () =>
  showingErrors(byId("usage-view"), async () => {
    const { usage } = await fetchJson(`v1/usage?${new URLSearchParams(formValues(byId("days")))}`);
    const chosen = byId("usage-key").value;
    const keys = [...new Set(usage.map((each) => each.key).filter(Boolean))].sort();
    byId("usage-key").replaceChildren(new Option("All", ""), ...keys.map((key) => new Option(key, key, false, key === chosen)));
    draw(usage.filter((each) => [each.key, ""].includes(byId("usage-key").value)));
  });

function draw(rows) {
  const total = { day: "Total", key: "", unit: "" };
  for (const name in FORMATTERS) total[name] = rows.reduce((sum, each) => sum + each[name], 0);
  const lines = [total, ...rows.toSorted((one, other) => other.day.localeCompare(one.day))].map((each) => {
    const figures = Object.entries(FORMATTERS).map(([name, format]) => format(each[name]));
    const line = tableRow(byId("usage"), each.day, each.key, each.unit, ...figures);
    line.classList.toggle("total", each === total);
    return [`${each.day} ${each.key} ${each.unit}`, line];
  });
  syncList(byId("usage"), rows.length ? lines : [], "Nothing yet");
}
