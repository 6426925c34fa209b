// What every view shows of a job: its state, and the buttons that change it.
import { fetchJson, jobPath } from "./api.js";
import { button, make } from "./dom.js";
import { isOpen, stateText } from "./formatting.js";

export function stateLine(job) {
  const reason = job.state === "failed" && job.error && make("p", "failed", `${job.error.message} (${job.error.code})`);
  return make("div", "", make("span", job.state, stateText(job)), reason);
}

// A Cancel or Retry button, or false for a job that has succeeded. `onChange` runs after the button's request.
export function cancelOrRetry(job, onChange) {
  const post = (action) => async () => {
    await fetchJson(`${jobPath(job.id)}/${action}`, { method: "POST" });
    await onChange();
  };
  if (isOpen(job)) return button("Cancel", post("cancel"));
  return job.state !== "succeeded" && button("Retry", post("retry"));
}
