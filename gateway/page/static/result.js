// The card that shows one job: its state until it ends, and then its result, audio and downloads.
import { LONG_TIMEOUT, fetchBlob, fetchJson, jobPath } from "./api.js";
import { button, make, saveFile, showingErrors } from "./dom.js";
import { cancelOrRetry, stateLine } from "./job_state.js";
import { dateTime, isOpen, timestamp } from "./formatting.js";

const EXTENSIONS = { text: "txt", md: "md", srt: "srt", vtt: "vtt", tsv: "tsv", rttm: "rttm" };

export class ResultCard {
  constructor(card) {
    this.card = card;
  }

  // `recording` is the uploaded file, if the page still has it. The fleet deletes its copy, so only this one can be played.
  async show(id, { recording, autoplay = false } = {}) {
    Object.assign(this, { id, recording, autoplay, job: null });
    await this.refresh();
  }

  async refresh() {
    if (!this.id || this.job?.state === "succeeded") return;
    const id = this.id;
    const brief = await fetchJson(`${jobPath(id)}?result=false`).catch((error) => {
      if (error.status === 404 || error.status === 400) this.id = null;
      throw error;
    });
    const job = brief.state === "succeeded" ? await fetchJson(jobPath(id), LONG_TIMEOUT) : brief;
    if (id !== this.id || JSON.stringify(job) === JSON.stringify(this.job)) return;
    this.job = job;
    URL.revokeObjectURL(this.audioUrl);
    this.card.hidden = false;
    this.card.replaceChildren(...this.#head(job), ...(job.result ? this.#results(job) : []));
  }

  #head(job) {
    const about = [job.unit, job.owner, dateTime(job.created)].filter(Boolean).join(" · ");
    const actions = make("div", "actions", cancelOrRetry(job, () => this.refresh()));
    return [
      make("h2", "", nameOf(job)),
      make("p", "faint", make("code", "id", job.id), ` · ${about}`),
      make("div", isOpen(job) ? "live" : "", job.state !== "succeeded" && stateLine(job), actions),
      make("p", "problem"),
    ];
  }

  #results(job) {
    const results = [job.result, ...(job.result.then ?? [])];
    const audio = Object.assign(make("audio"), { controls: true, hidden: true, autoplay: this.autoplay });
    const play = (blob) => {
      this.audioUrl = URL.createObjectURL(blob);
      Object.assign(audio, { src: this.audioUrl, hidden: false });
    };
    const speech = results.find((each) => each.audio);
    const speechBlob = speech && fetchBlob(`${jobPath(job.id)}/audio`, LONG_TIMEOUT);
    if (speech) queueMicrotask(() => showingErrors(this.card, async () => play(await speechBlob)));
    else if (this.recording) play(this.recording);
    const isTimed = job.result.segments || job.result.turns;
    const warnings = results.flatMap((each) => each.warnings ?? []);
    return [
      audio,
      make("div", "", isTimed && !speech && !this.recording && recordingPicker(play)),
      make("div", "actions", make("span", "faint", "Download"), ...downloadButtons(job, speech, speechBlob)),
      ...warnings.map((each) => make("p", "faint", `Warning: ${each.message}`)),
      ...results.map((each) => resultBody(each, audio)),
    ];
  }
}

const nameOf = (job) => (typeof job.metadata?.file === "string" ? job.metadata.file : job.task.replace("speechfleet.", ""));

function textFormats(result) {
  if (result.turns) return ["rttm"];
  if (result.segments) return ["text", "md", "srt", "vtt", "tsv"];
  return result.text ? ["text"] : [];
}

function downloadButtons(job, speech, speechBlob) {
  const { result } = job;
  const stem = nameOf(job).replace(/(?<=.)\.\w+$/, "");
  const saveAs = (format) => async () =>
    saveFile(await fetchBlob(`${jobPath(job.id)}?format=${format}`, LONG_TIMEOUT), `${stem}.${EXTENSIONS[format]}`);
  return [
    speech && button(speech.format, async () => saveFile(await speechBlob, `${stem}.${speech.format}`)),
    ...textFormats(result).map((format) => button(EXTENSIONS[format], saveAs(format))),
    button("json", () => saveFile(new Blob([JSON.stringify(result, null, 2)]), `${stem}.json`)),
  ];
}

function recordingPicker(play) {
  const input = Object.assign(make("input"), { type: "file" });
  input.addEventListener("change", () => input.files[0] && play(input.files[0]));
  return make("label", "", "The fleet keeps no recording. To listen along, choose yours:", input);
}

function resultBody(result, audio) {
  const segments = result.segments ?? result.turns;
  if (segments?.length) return timedLines(segments, audio);
  if (segments) return make("p", "faint", "No speech was found.");
  return make("p", "text", "value" in result ? JSON.stringify(result.value, null, 2) : result.text);
}

function timedLines(segments, audio) {
  const list = make("div", "segments");
  const lines = segments.map((segment) => {
    const seek = button(timestamp(segment.start), () => {
      audio.currentTime = segment.start;
      if (audio.src) return audio.play().catch(() => Promise.reject(new Error("This browser can't play that file.")));
    });
    const speaker = segment.speaker && make("strong", "", `${segment.speaker} `);
    return list.appendChild(make("p", "segment", seek, make("span", "", speaker, segment.text)));
  });
  let playing;
  audio.addEventListener("timeupdate", () => {
    const line = lines[segments.findLastIndex((segment) => segment.start <= audio.currentTime + 0.01)];
    if (line === playing) return;
    playing?.classList.remove("playing");
    line?.classList.add("playing");
    playing = line;
    if (line) list.scrollTo({ top: line.offsetTop - list.clientHeight / 3, behavior: "smooth" });
  });
  return list;
}
