// On the audio thread: turns the microphone's sound into messages of 16-bit samples, 20 a second.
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
