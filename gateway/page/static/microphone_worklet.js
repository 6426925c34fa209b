// An audio worklet that converts the microphone's input to 16-bit samples, and posts them 20 times a second.
class Microphone extends AudioWorkletProcessor {
  samples = new Int16Array(Math.round(sampleRate / 20));
  count = 0;

  process([[channel = []]]) {
    for (const sample of channel) {
      this.samples[this.count++] = Math.max(-1, Math.min(1, sample)) * 32767;
      if (this.count === this.samples.length) {
        this.port.postMessage(this.samples.slice().buffer);
        this.count = 0;
      }
    }
    return true;
  }
}

registerProcessor("microphone", Microphone);
