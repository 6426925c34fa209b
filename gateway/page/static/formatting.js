// Formatting times and sizes as text, and telling things apart by colour.
const DATE_AND_TIME = new Intl.DateTimeFormat([], { dateStyle: "medium", timeStyle: "medium", hourCycle: "h23" });
const TIME = new Intl.DateTimeFormat([], { timeStyle: "medium", hourCycle: "h23" });
// Hues that are this many degrees apart never repeat, and the first few are far from each other.
const GOLDEN_ANGLE = 137.508;

export const dateTime = (seconds) => DATE_AND_TIME.format(seconds * 1000);
export const timeNow = () => TIME.format();
export const percent = (share) => `${Math.round(100 * share)}%`;
export const size = (bytes) =>
  bytes < 2 ** 30 ? `${Math.round(bytes / 2 ** 20)} MiB` : `${(bytes / 2 ** 30).toFixed(1)} GiB`;

export function duration(seconds) {
  if (seconds < 120) return `${seconds.toFixed(1)} s`;
  return seconds < 7200 ? `${(seconds / 60).toFixed(1)} min` : `${(seconds / 3600).toFixed(1)} h`;
}

export function timestamp(seconds) {
  const fields = [seconds / 3600, (seconds / 60) % 60, seconds % 60].map((each) =>
    String(Math.floor(each)).padStart(2, "0"),
  );
  return fields.slice(seconds < 3600 ? 1 : 0).join(":");
}

// Makes a function that gives each new name the next colour, and a name that it knows the same one again.
export function palette() {
  const hues = new Map();
  return (name) => {
    if (!hues.has(name)) hues.set(name, ((255 + GOLDEN_ANGLE * hues.size) % 360).toFixed(1));
    return `light-dark(oklch(0.52 0.15 ${hues.get(name)}), oklch(0.78 0.12 ${hues.get(name)}))`;
  };
}
