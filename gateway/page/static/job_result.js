// A succeeded job's result: its audio, its downloads, and the text of the job and of each of its steps.
import { LONG_TIMEOUT_MS, fetchJson, fetchRecord, jobPath } from "./api.js";
import { problemLine, showProblem } from "./controls.js";
import { make, syncChildren } from "./dom.js";
import { downloadButtons } from "./downloads.js";
import { timestamp } from "./formatting.js";
import { JobAudio } from "./job_audio.js";
import { taskName } from "./job_state.js";
import { Transcript } from "./transcript.js";

const CORRECTABLE_TASKS = ["transcribe", "align"];

const resultsOf = (job) => [job.result, ...(job.result.then ?? [])];
const isNewer = (job, other) => !other || (job.edited ?? 0) > (other.edited ?? 0);

export class JobResult {
  #element = make("div.outputs", make("p.faint", "Loading…"), problemLine());
  #warnings = make("div.warnings");
  #autoplay;
  #job = null;
  #audio = null;
  // One for each result. Each has an `element`, and `show(result)`.
  #sections = [];
  #closing = new AbortController();
  #isLoading = false;
  #lastCorrection = Promise.resolve();

  constructor(card, { autoplay }) {
    this.#autoplay = autoplay;
    card.append(this.#element);
  }

  get isLoaded() {
    return Boolean(this.#job);
  }

  get isPlaying() {
    return Boolean(this.#audio?.isPlaying);
  }

  get hasUnsavedText() {
    return this.#sections.some((section) => section.hasUnsavedText);
  }

  // Takes the job's record, and loads the result if that is newer than the one shown.
  async follow(record) {
    if (this.#isLoading || !isNewer(record, this.#job)) return;
    this.#isLoading = true;
    try {
      await this.#load(record);
      showProblem(this.#element, null);
    } catch (error) {
      showProblem(this.#element, error);
    }
    this.#isLoading = false;
  }

  close() {
    this.#closing.abort();
    this.#audio?.close();
    this.#element.remove();
  }

  async #load(record) {
    if (!isNewer(record, this.#job)) return;
    this.#show(await fetchJson(jobPath(record.id), { timeoutMs: LONG_TIMEOUT_MS, signal: this.#closing.signal }));
  }

  // An edit names a segment by its index, which another edit may have changed. So corrections go one at a time, and
  // `makeEdit` is called only once the transcript is up to date. Gives the phrases and names that weren't found.
  #correct(makeEdit) {
    const correcting = this.#lastCorrection.then(async () => {
      await this.#load(await fetchRecord(this.#job.id));
      const job = await fetchJson(`${jobPath(this.#job.id)}/edit`, { json: makeEdit() });
      this.#show(job);
      return job.unmatched;
    });
    this.#lastCorrection = Promise.allSettled([correcting]);
    return correcting;
  }

  #show(job) {
    if (!isNewer(job, this.#job)) return;
    if (!this.#job) this.#build(job);
    this.#job = job;
    const results = resultsOf(job);
    for (const [index, result] of results.entries()) this.#sections[index].show(result);
    syncChildren(this.#warnings, results.flatMap((result) => result.warnings ?? []).map(warningLine));
  }

  #build(job) {
    const results = resultsOf(job);
    const correct = CORRECTABLE_TASKS.includes(taskName(job)) && ((makeEdit) => this.#correct(makeEdit));
    this.#audio = new JobAudio(job, results, { autoplay: this.#autoplay });
    this.#sections = results.map((result, index) => {
      const isTimed = result.segments || result.turns;
      return isTimed ? new Transcript(this.#audio.playerOf(result), index === 0 && correct) : textSection();
    });
    const downloads = downloadButtons(() => this.#job ?? job, this.#audio);
    this.#element.replaceChildren(
      ...this.#audio.elements,
      make("div.actions", make("span.faint", "Download"), ...downloads),
      problemLine(),
      this.#warnings,
      ...this.#sections.map((section) => section.element),
    );
  }
}

function warningLine({ message, start }) {
  return make("p.faint", `Warning${Number.isFinite(start) ? ` at ${timestamp(start)}` : ""}: ${message}`);
}

function textSection() {
  const element = make("p.text");
  const show = (result) => {
    element.textContent = "value" in result ? JSON.stringify(result.value, null, 2) : (result.text ?? "");
  };
  return { element, show };
}
