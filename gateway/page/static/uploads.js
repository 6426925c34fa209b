// Sending recordings as jobs, one at a time. An upload that fails stays, until it is sent again or dismissed.
import { fetchJson } from "./api.js";
import { keepRecording } from "./kept_recordings.js";

// `crypto.randomUUID` would need HTTPS.
function randomId() {
  return Array.from(crypto.getRandomValues(new Uint8Array(16)), (byte) => byte.toString(16).padStart(2, "0")).join("");
}

export class Uploads {
  // The uploads that aren't jobs yet, by their ids. Each has its `file`, the share that is `sent`, and any `problem`.
  pending = new Map();
  #lastUpload = Promise.resolve();
  #onChange;
  #onAccepted;

  constructor({ onChange, onAccepted }) {
    this.#onChange = onChange;
    this.#onAccepted = onAccepted;
    addEventListener("beforeunload", (event) => {
      if ([...this.pending.values()].some((upload) => !upload.problem)) event.preventDefault();
    });
  }

  // `fields` is a promise of the job's fields.
  add(file, fields) {
    const upload = { id: randomId(), file };
    this.pending.set(upload.id, upload);
    this.send(upload, fields);
  }

  send(upload, fields) {
    Object.assign(upload, { sent: 0, problem: null, stopping: new AbortController() });
    this.#lastUpload = Promise.allSettled([fields, this.#lastUpload]).then(() => this.#post(upload, fields));
  }

  dismiss(upload) {
    upload.stopping.abort();
    this.pending.delete(upload.id);
  }

  async #post(upload, promisedFields) {
    const { id, file, stopping } = upload;
    const onProgress = (share) => {
      upload.sent = share;
      this.#onChange();
    };
    try {
      const fields = await promisedFields;
      const form = new FormData();
      // With the nonce, sending again after a lost answer gives the first job, and not a second one.
      form.append("json", JSON.stringify({ ...fields, nonce: id, metadata: { file: file.name } }));
      form.append("file", file);
      const job = await fetchJson("v1/jobs", { form, onProgress, signal: stopping.signal });
      if (!fields.redact_audio) keepRecording(job.id, file, { isSensitive: fields.redact.length > 0 });
      this.pending.delete(id);
      this.#onAccepted(upload, job);
    } catch (error) {
      upload.problem = stopping.signal.aborted ? "You stopped it." : error.message;
    }
    this.#onChange();
  }
}
