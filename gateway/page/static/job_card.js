// The card that shows one job: its state until it ends, and then its result. A reload opens the same job again.
import { fetchRecord } from "./api.js";
import { button, problemLine } from "./controls.js";
import { make, syncChildren } from "./dom.js";
import { dateTime } from "./formatting.js";
import { cancelButton, deleteButton, noteLine, onJobAction, retryButton, slots } from "./job_actions.js";
import { fetchNewRecord } from "./job_feed.js";
import { JobResult } from "./job_result.js";
import { jobName, shortId, stateLine } from "./job_state.js";
import { recall, remember } from "./tab_storage.js";

// A job that has succeeded changes only if it is corrected or deleted elsewhere.
const SUCCEEDED_INTERVAL_MS = 10_000;
// A pointer that has moved over the card within this time may be about to click.
const AIMING_MS = 2000;

export class JobCard {
  #card;
  #placeholder;
  #onChange;
  #head = make("div");
  #job = null;
  #result = null;
  #autoplay = false;
  #checkedAt = 0;
  #pointerMovedAt = 0;
  // The id of the job that is to be shown, while its record hasn't come.
  #wantedId;
  #opener;

  // `onChange` is called when the card opens another job, or closes. A card with no placeholder is hidden while empty.
  constructor(card, onChange = () => {}) {
    this.#card = card;
    this.#placeholder = [...card.children];
    this.#onChange = onChange;
    this.#wantedId = recall(card.id);
    onJobAction((job) => this.#job && this.#draw(job?.id === this.id ? job : this.#job));
    card.addEventListener("pointermove", () => (this.#pointerMovedAt = Date.now()));
    addEventListener("beforeunload", (event) => this.#result?.hasUnsavedText && event.preventDefault());
  }

  get id() {
    return this.#job?.id;
  }

  // Whether someone is listening, typing or about to click, and so wouldn't want another job here.
  get isInUse() {
    const isAiming = Date.now() < this.#pointerMovedAt + AIMING_MS;
    return Boolean(this.#job && (isAiming || this.#result?.isPlaying || this.#result?.hasUnsavedText));
  }

  // `id` may be a prefix. If it is unknown, this fails and the card stays as it is.
  async open(id) {
    this.#wantedId = null;
    const opener = (this.#opener = document.activeElement);
    const job = await fetchRecord(id);
    if (opener !== this.#opener || !this.show(job)) return;
    this.#card.focus({ preventScroll: true });
    this.#card.scrollIntoView({ block: "nearest" });
  }

  // Returns false if the user would rather keep an unsaved correction.
  show(job, { autoplay = false } = {}) {
    if (job.id === this.id) return true;
    if (!this.#empty()) return false;
    this.#autoplay = autoplay;
    this.#card.replaceChildren(this.#head, problemLine());
    this.#card.hidden = false;
    this.#draw(job);
    remember(this.#card.id, job.id);
    this.#onChange();
    return true;
  }

  close() {
    if (!this.#empty()) return;
    this.#card.replaceChildren(...this.#placeholder);
    this.#card.hidden = !this.#placeholder.length;
    remember(this.#card.id, null);
    this.#onChange();
    this.#opener?.focus();
  }

  async refresh() {
    if (this.#wantedId) await this.#reopen(this.#wantedId);
    const job = this.#job;
    if (!job || job.state === "deleted") return;
    if (this.#result?.isLoaded && Date.now() < this.#checkedAt + SUCCEEDED_INTERVAL_MS) return;
    const record = await fetchNewRecord(job);
    this.#checkedAt = Date.now();
    // An action or another job may have come meanwhile.
    if (job === this.#job) this.#draw(record);
  }

  async #reopen(id) {
    const job = await fetchNewRecord({ id });
    if (id !== this.#wantedId) return;
    this.#wantedId = null;
    if (job.state !== "deleted") this.show(job);
  }

  #empty() {
    if (this.#result?.hasUnsavedText && !confirm("Discard the correction that you haven't saved?")) return false;
    this.#dropResult();
    this.#job = this.#wantedId = null;
    this.#head.replaceChildren();
    return true;
  }

  #dropResult() {
    this.#result?.close();
    this.#result = null;
  }

  #draw(job) {
    this.#job = job;
    const about = [job.unit, job.owner, dateTime(job.created)].filter(Boolean).join(" · ");
    const close = button("Close", () => this.close());
    const progress = make("div.live.state", stateLine(job), slots(cancelButton(job), retryButton(job)));
    syncChildren(this.#head, [
      make("div.title", make("h2", jobName(job)), close),
      make("p.faint.about", make("code.id", { title: job.id }, shortId(job)), ` · ${about} `, deleteButton(job)),
      noteLine(job),
      job.state !== "succeeded" && progress,
    ]);
    if (job.state !== "succeeded") return this.#dropResult();
    this.#result ??= new JobResult(this.#card, { autoplay: this.#autoplay });
    this.#result.follow(job);
  }
}
