// What every view says of a job: its name, its state and its time.
import { make } from "./dom.js";
import { duration, percent } from "./formatting.js";
import { plainActivity, plainMessage } from "./messages.js";

export const isOpen = (job) => job.state === "queued" || job.state === "running";
export const canRetry = (job) => job.state === "failed" || job.state === "cancelled";

// The page's own state for a job that the gateway no longer knows.
export const asDeleted = (job) => ({ ...job, state: "deleted" });

// A UUID is shortened, since the commands accept its prefix. A producer's own id must be shown in full.
export const shortId = (job) => (/^[0-9a-f]{8}-[0-9a-f-]{27}$/.test(job.id) ? job.id.slice(0, 8) : job.id);

// The name of a job's recording or speech, or null. The fleet calls any audio that came without a name "audio".
export function fileName(job) {
  if (typeof job.metadata?.file === "string" && job.metadata.file) return job.metadata.file;
  return job.file === "audio" ? null : job.file;
}

export const taskName = (job) => job.task.replace("speechfleet.", "");
export const jobName = (job) => fileName(job) ?? `${taskName(job)} ${shortId(job)}`;

// A retried job's time counts from its last retry.
export const timeTaken = (job) => (job.ended && !isOpen(job) ? duration(job.ended - (job.retried ?? job.created)) : "");

function stateText(job) {
  if (job.state === "failed" && job.error) return `failed: ${plainMessage(job.error)}`;
  if (!isOpen(job)) return job.state;
  // A job with progress is shown as running, since a long job is briefly queued between two of its parts.
  const state = job.state === "running" || job.progress > 0 ? `running, ${percent(job.progress)}` : "queued";
  const share = job.activity_progress ? ` ${percent(job.activity_progress)}` : "";
  return job.activity ? `${state}: ${plainActivity(job.activity)}${share}` : state;
}

export const stateLine = (job) => make(`p.${job.state}`, stateText(job));
