// What the key has used, or for an admin every key.
import { ask } from "./api.js";
import { fill, filled, part, reporting, row } from "./dom.js";
import { duration } from "./wording.js";

const count = (number) => number.toLocaleString();
const FIGURES = { jobs: count, audio_seconds: duration, characters: count, tokens: count, device_seconds: duration };

export function start() {
  part("days").addEventListener("change", open);
}

export const open = () =>
  reporting(part("usage-view"), async () => {
    const { usage } = await ask(`v1/usage?${new URLSearchParams(filled(part("days")))}`);
    const chosen = part("usage-key").value;
    const keys = [...new Set(usage.map((each) => each.key).filter(Boolean))].sort();
    part("usage-key").replaceChildren(new Option("All", ""), ...keys.map((key) => new Option(key, key, false, key === chosen)));
    draw(usage.filter((each) => [each.key, ""].includes(part("usage-key").value)));
  });

function draw(rows) {
  const total = { day: "Total", key: "", unit: "" };
  for (const name in FIGURES) total[name] = rows.reduce((sum, each) => sum + each[name], 0);
  const lines = [total, ...rows.toSorted((one, other) => other.day.localeCompare(one.day))].map((each) => {
    const figures = Object.entries(FIGURES).map(([name, shown]) => shown(each[name]));
    const line = row(part("usage"), each.day, each.key, each.unit, ...figures);
    line.classList.toggle("total", each === total);
    return [`${each.day} ${each.key} ${each.unit}`, line];
  });
  fill(part("usage"), rows.length ? lines : [], "Nothing yet");
}
