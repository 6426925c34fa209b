// Formatting times, sizes and job states as text.
const DATE_AND_TIME = new Intl.DateTimeFormat([], { dateStyle: "medium", timeStyle: "medium", hourCycle: "h23" });

export const dateTime = (seconds) => DATE_AND_TIME.format(seconds * 1000);
export const percent = (share) => `${Math.round(100 * share)}%`;
export const size = (bytes) => (bytes < 2 ** 30 ? `${Math.round(bytes / 2 ** 20)} MiB` : `${(bytes / 2 ** 30).toFixed(1)} GiB`);

export function duration(seconds) {
  if (seconds < 120) return `${seconds.toFixed(1)} s`;
  return seconds < 7200 ? `${(seconds / 60).toFixed(1)} min` : `${(seconds / 3600).toFixed(1)} h`;
}

export function timestamp(seconds) {
  const fields = [seconds / 3600, (seconds / 60) % 60, seconds % 60].map((each) => String(Math.floor(each)).padStart(2, "0"));
  return fields.slice(seconds < 3600 ? 1 : 0).join(":");
}

export const isOpen = (job) => job.state === "queued" || job.state === "running";

export function stateText(job) {
  if (!isOpen(job)) return job.state;
  // A job with progress is shown as running, since a long job is briefly queued between two of its parts.
  const state = job.state === "running" || job.progress > 0 ? `running, ${percent(job.progress)}` : "queued";
  const share = job.activity_progress ? ` ${percent(job.activity_progress)}` : "";
  return job.activity ? `${state}: ${job.activity}${share}` : state;
}
