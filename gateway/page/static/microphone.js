// Opening the microphone, as a source of 16-bit mono samples.
import { outageError } from "./api.js";

const PROBLEMS = {
  NotAllowedError: "This page isn't allowed to use the microphone. Allow it in the browser's settings.",
  NotFoundError: "There is no microphone.",
};

// `onSamples` gets an Int16Array 20 times a second. `onLost` is called if the microphone is unplugged.
export async function openMicrophone({ onSamples, onLost }) {
  if (!navigator.mediaDevices) throw new Error("Browsers give the microphone only to a page on HTTPS or on localhost.");
  const stream = await navigator.mediaDevices.getUserMedia({ audio: true }).catch((error) => {
    throw new Error(PROBLEMS[error.name] ?? "The microphone can't be opened.");
  });
  const context = new AudioContext();
  const release = () => {
    for (const track of stream.getTracks()) track.stop();
    context.close();
  };
  await context.audioWorklet.addModule("page/microphone_worklet.js").catch(() => {
    release();
    throw outageError("The gateway doesn't answer.");
  });
  const node = new AudioWorkletNode(context, "microphone", {
    numberOfOutputs: 0,
    channelCount: 1,
    channelCountMode: "explicit",
  });
  context.createMediaStreamSource(stream).connect(node);
  node.port.onmessage = (event) => onSamples(new Int16Array(event.data));
  stream.getAudioTracks()[0].onended = onLost;
  const close = () => {
    node.port.onmessage = null;
    release();
  };
  return { sampleRate: context.sampleRate, close };
}
