// The Dictate view: starts and stops the microphone, and says what the dictation is doing.
import { formValues, onClick, onSubmit, showProblem } from "./controls.js";
import { offerRecognisers } from "./descriptions.js";
import * as text from "./dictated_text.js";
import { Dictation } from "./dictation.js";
import { byId, setText } from "./dom.js";
import { openMicrophone } from "./microphone.js";

const form = byId("dictate-form");
// The microphone is null while it is off. The dictation is null once all its text has come.
let microphone = null;
let dictation = null;

export const hasText = () => Boolean(text.wholeText());

export function start() {
  offerRecognisers(byId("live-unit"), "asr-fast");
  text.start();
  onSubmit(form, () => (microphone ? stop() : listen()));
  onClick(byId("stop-microphone"), stop);
  onClick(byId("stop-waiting"), () =>
    dictation.abort(new Error("You stopped waiting, so the last words have no text.")),
  );
  onClick(byId("dictate-again"), () => {
    dictation.connect(formValues(form));
    showState();
  });
  addEventListener("beforeunload", (event) => dictation?.isActive && event.preventDefault());
}

async function listen() {
  microphone = await openMicrophone({ onSamples, onLost: stop });
  text.keepPartial();
  dictation = new Dictation(microphone.sampleRate, { onText, onState: showState, onEnd });
  dictation.connect(formValues(form));
  showState();
}

function closeMicrophone() {
  microphone?.close();
  microphone = null;
}

function stop() {
  closeMicrophone();
  dictation.finish();
  showState();
}

function onSamples(samples) {
  dictation.add(samples);
  const peak = samples.reduce((most, sample) => Math.max(most, Math.abs(sample)), 0);
  byId("level").value = Math.sqrt(peak / 2 ** 15);
}

function onText(message) {
  if (message.type === "final") text.addFinal(message.text);
  else text.setPartial(message.text);
}

function onEnd(error) {
  closeMicrophone();
  if (!error) dictation = null;
  showProblem(form, error);
  showState();
}

function stateText() {
  if (!dictation?.isActive) return "";
  if (!dictation.isConnected) return "Connecting…";
  const { waitingReason } = dictation;
  if (!waitingReason) return microphone ? "Listening…" : "Waiting for the last words…";
  return `${microphone ? "Listening, but the text is late" : "Waiting for the last words"}: ${waitingReason}`;
}

function showState() {
  const isWaiting = Boolean(dictation?.isActive) && !microphone;
  setText(byId("record"), microphone ? "Stop" : "Start");
  setText(byId("listening"), stateText());
  byId("record").disabled = isWaiting;
  byId("stop-waiting").hidden = !isWaiting;
  byId("dictate-again").hidden = !dictation || dictation.isActive;
  byId("level").hidden = byId("microphone-sign").hidden = !microphone;
  document.title = microphone ? "● Microphone on · speechfleet" : "speechfleet";
}
