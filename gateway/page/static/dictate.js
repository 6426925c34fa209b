// The Dictate view: streams the microphone to the gateway, and shows partial and final transcripts.
import { openSocket } from "./api.js";
import { addUnitOptions, byId, formValues, onSubmit } from "./dom.js";

const form = byId("dictate-form");
const CONNECT_TIMEOUT_MS = 5000;
const LAST_TRANSCRIPT_TIMEOUT_MS = 60_000;
const MICROPHONE_PROBLEMS = {
  NotAllowedError: "This page isn't allowed to use the microphone. Allow it in the browser's settings.",
  NotFoundError: "There is no microphone.",
};
// The function that stops the dictation in progress. It is unset while the microphone is off.
let stop;

export function start(config) {
  addUnitOptions(byId("live-unit"), config, "transcribe", "asr-fast");
  onSubmit(form, () => (stop ? stop() : dictate()));
}

async function openMicrophone() {
  if (!navigator.mediaDevices) throw new Error("Browsers give the microphone only to a page on HTTPS or on localhost.");
  const stream = await navigator.mediaDevices.getUserMedia({ audio: true }).catch((error) => {
    throw new Error(MICROPHONE_PROBLEMS[error.name] ?? "The microphone can't be opened.");
  });
  const context = new AudioContext();
  const close = () => {
    for (const track of stream.getTracks()) track.stop();
    if (context.state !== "closed") context.close();
  };
  await context.audioWorklet.addModule("page/microphone.js").catch(() => {
    close();
    throw new Error("The gateway doesn't answer.");
  });
  const node = new AudioWorkletNode(context, "microphone", { numberOfOutputs: 0, channelCount: 1, channelCountMode: "explicit" });
  context.createMediaStreamSource(stream).connect(node);
  return { port: node.port, rate: context.sampleRate, close };
}

async function dictate() {
  const microphone = await openMicrophone();
  const socket = openSocket("v1/audio/stream", { ...formValues(form), sample_rate: microphone.rate });
  const showState = (label, state) => {
    byId("record").textContent = label;
    byId("listening").textContent = state;
  };
  let problem = "The connection to the gateway was lost.";
  const ended = new Promise((resolve) => {
    const end = () => {
      clearTimeout(timer);
      socket.onclose = socket.onmessage = null;
      socket.close();
      microphone.close();
      stop = null;
      showState("Start", "");
      form.querySelector(".problem").textContent = problem;
      resolve();
    };
    socket.onclose = end;
    let timer = setTimeout(end, CONNECT_TIMEOUT_MS);
    socket.onopen = () => {
      clearTimeout(timer);
      microphone.port.onmessage = (event) => {
        if (socket.readyState === WebSocket.OPEN) socket.send(event.data);
      };
      showState("Stop", "Listening…");
    };
    stop = async () => {
      microphone.port.onmessage = null;
      microphone.close();
      if (socket.readyState !== WebSocket.OPEN) return end();
      socket.send(JSON.stringify({ type: "end" }));
      showState("Stop", "Waiting for the last words…");
      timer = setTimeout(end, LAST_TRANSCRIPT_TIMEOUT_MS);
      await ended;
    };
  });
  socket.onmessage = (event) => {
    const message = JSON.parse(event.data);
    if (message.type === "error" || message.type === "done") problem = message.error?.message ?? "";
    if (message.type === "final" && message.text) byId("final").append(`${message.text} `);
    byId("partial").textContent = message.type === "partial" ? message.text : "";
  };
}
