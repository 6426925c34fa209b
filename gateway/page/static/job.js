// What every view shows of a job: its state, and the buttons that change it.
import { ask, jobPath } from "./api.js";
import { button, make } from "./dom.js";
import { isOpen, stateOf } from "./wording.js";

export function stateLine(job) {
  const reason = job.state === "failed" && job.error && make("p", "failed", `${job.error.message} (${job.error.code})`);
  return make("div", "", make("span", job.state, stateOf(job)), reason);
}

// `changed` is called once the job has been cancelled or retried.
export function controls(job, changed) {
  const post = (action) => async () => {
    await ask(`${jobPath(job.id)}/${action}`, { method: "POST" });
    await changed();
  };
  if (isOpen(job)) return button("Cancel", post("cancel"));
  return job.state !== "succeeded" && button("Retry", post("retry"));
}
