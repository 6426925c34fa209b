// One dictation's audio, on its way to the gateway. Audio is kept until its text is back, so it can be sent again.
import { openSocket, outageError } from "./api.js";
import { plainActivity, plainMessage } from "./messages.js";

const CONNECT_TIMEOUT_MS = 10_000;
const MAX_KEPT_SECONDS = 1800;

export class Dictation {
  // Why the gateway's text is late, if it is.
  waitingReason = null;
  #sampleRate;
  #listener;
  #socket = null;
  #connectTimer;
  #isFinished = false;
  // The chunks that have no final text yet, and the times in the stream at which they start and end.
  #kept = [];
  #keptStart = 0;
  #keptEnd = 0;

  // The listener has `onText(message)`, `onState()`, and `onEnd(error)`, whose error is null if all the text has come.
  constructor(sampleRate, listener) {
    this.#sampleRate = sampleRate;
    this.#listener = listener;
  }

  get isActive() {
    return Boolean(this.#socket);
  }

  get isConnected() {
    return this.#socket?.readyState === WebSocket.OPEN;
  }

  // Opens a stream, which begins with the kept audio.
  connect(fields) {
    const socket = (this.#socket = openSocket("v1/audio/stream", {
      ...fields,
      sample_rate: this.#sampleRate,
      waiting: true,
    }));
    this.#keptEnd -= this.#keptStart;
    this.#keptStart = 0;
    this.#connectTimer = setTimeout(() => this.abort(outageError("The gateway doesn't answer.")), CONNECT_TIMEOUT_MS);
    socket.onopen = () => {
      clearTimeout(this.#connectTimer);
      for (const samples of this.#kept) socket.send(samples);
      if (this.#isFinished) this.finish();
      this.#listener.onState();
    };
    socket.onmessage = (event) => this.#onMessage(JSON.parse(event.data));
    socket.onclose = () => this.abort(new Error("The connection to the gateway was lost."));
  }

  add(samples) {
    this.#kept.push(samples);
    this.#keptEnd += samples.length / this.#sampleRate;
    this.#dropAudioBefore(this.#keptEnd - MAX_KEPT_SECONDS);
    if (this.isConnected) this.#socket.send(samples);
  }

  // Asks for the last text. There is no time limit, since a model may take minutes to download.
  finish() {
    this.#isFinished = true;
    if (this.isConnected) this.#socket.send(JSON.stringify({ type: "end" }));
  }

  abort(error) {
    clearTimeout(this.#connectTimer);
    this.#socket.onopen = this.#socket.onmessage = this.#socket.onclose = null;
    this.#socket.close();
    this.#socket = this.waitingReason = null;
    this.#isFinished = true;
    this.#listener.onEnd(error);
  }

  #onMessage(message) {
    if (message.type === "done") return this.abort(null);
    if (message.type === "error") return this.abort(new Error(plainMessage(message.error)));
    if (message.type === "final") this.#dropAudioBefore(message.end);
    if (message.type === "waiting") this.waitingReason = message.reason && plainActivity(message.reason);
    else this.#listener.onText(message);
    this.#listener.onState();
  }

  #dropAudioBefore(seconds) {
    while (this.#kept.length && this.#keptStart + this.#kept[0].length / this.#sampleRate <= seconds) {
      this.#keptStart += this.#kept.shift().length / this.#sampleRate;
    }
  }
}
