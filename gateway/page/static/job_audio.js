// Finding a job's audio for its players: speech or a redacted copy from the gateway, or else the user's own recording.
import { LONG_TIMEOUT_MS, fetchBlob, jobPath } from "./api.js";
import { button } from "./controls.js";
import { make } from "./dom.js";
import { percent, timestamp } from "./formatting.js";
import { findRecording, keepRecording } from "./kept_recordings.js";
import { Player } from "./player.js";

const REDACTION_LABEL = /\[[A-Z_]+\]/;
// A file whose length is further than this from the transcript's is probably another recording.
const LENGTH_TOLERANCE_SECONDS = 2;

const isSpeech = (result) => "sample_rate" in result;

export class JobAudio {
  // The result that has the job's speech, if it made any.
  speech;
  isRedacted;
  #job;
  #recordingPlayer;
  #speechPlayer;
  #download = null;
  #closing = new AbortController();

  constructor(job, results, { autoplay }) {
    this.#job = job;
    this.speech = results.find(isSpeech);
    this.isRedacted = Boolean(job.result.audio) && !isSpeech(job.result);
    if (job.file) this.#recordingPlayer = new Player();
    if (this.speech) this.#speechPlayer = new Player({ autoplay });
    if (this.speech) this.#playFromGateway(this.#speechPlayer, job.file ? "The speech" : "");
    // A job with a redacted copy never plays the original, even if the browser has it.
    if (this.isRedacted) this.#playFromGateway(this.#recordingPlayer, "The redacted copy");
    else if (job.file) this.#playOriginal();
  }

  get #players() {
    return [this.#recordingPlayer, this.#speechPlayer].filter(Boolean);
  }

  get elements() {
    return this.#players.map((player) => player.element);
  }

  get isPlaying() {
    return this.#players.some((player) => player.isPlaying);
  }

  // The player whose audio a result's times refer to.
  playerOf(result) {
    return isSpeech(result) ? this.#speechPlayer : (this.#recordingPlayer ?? this.#speechPlayer);
  }

  // The speech or the redacted copy. It is downloaded once, unless that fails.
  fetch(onProgress) {
    const options = { timeoutMs: LONG_TIMEOUT_MS, signal: this.#closing.signal, onProgress };
    this.#download ??= fetchBlob(`${jobPath(this.#job.id)}/audio`, options).catch((error) => {
      this.#download = null;
      throw error;
    });
    return this.#download;
  }

  close() {
    this.#closing.abort();
    for (const player of this.#players) player.close();
  }

  async #playFromGateway(player, caption) {
    try {
      player.setCaption("Loading the audio…");
      await player.load(await this.fetch((share) => player.setCaption(`Loading the audio, ${percent(share)}`)));
      player.setCaption(caption);
    } catch (error) {
      const again = button("Try again", () => this.#playFromGateway(player, caption), { className: "link" });
      player.setCaption(make("span.failed", `The audio wasn't loaded. ${error.message} `), again);
    }
  }

  async #playOriginal() {
    const file = await findRecording(this.#job.id);
    if (file) await this.#playFile(file);
    else this.#askForFile("The fleet keeps no recording. To listen along, choose yours:");
  }

  // Returns whether the file can be played, and seems to be the job's recording.
  async #playFile(file) {
    const player = this.#recordingPlayer;
    const { duration, text = "" } = this.#job.result;
    try {
      await player.load(file);
    } catch (error) {
      this.#askForFile(`${error.message} To listen along, choose a copy in another format:`);
      return false;
    }
    const gap = Math.abs(player.duration - duration);
    if (Number.isFinite(gap) && gap > Math.max(LENGTH_TOLERANCE_SECONDS, duration / 50)) {
      this.#askForFile(
        `${file.name} lasts ${timestamp(player.duration)}, and this transcript ${timestamp(duration)}. Choose another:`,
      );
      return false;
    }
    player.setCaption(
      REDACTION_LABEL.test(text) && make("span.failed", "Your original recording, with nothing redacted"),
    );
    return true;
  }

  #askForFile(question) {
    const input = make("input", { type: "file" });
    input.addEventListener("change", async () => {
      const [file] = input.files;
      const isSensitive = REDACTION_LABEL.test(this.#job.result.text ?? "");
      if (file && (await this.#playFile(file))) await keepRecording(this.#job.id, file, { isSensitive });
    });
    this.#recordingPlayer.setCaption(make("label", question, input));
  }
}
