// An audio player with a caption. It reports its position often enough to follow each word.
import { problemLine, showProblem } from "./controls.js";
import { make } from "./dom.js";

export class Player {
  #audio = make("audio", { controls: true, hidden: true });
  #caption = make("div.caption.faint");
  #listeners = [];
  #frame = 0;
  #isClosed = false;
  element = make("div.player", this.#audio, this.#caption, problemLine());

  constructor({ autoplay = false } = {}) {
    this.#audio.autoplay = autoplay;
    this.#audio.addEventListener("play", () => this.#reportEachFrame());
    this.#audio.addEventListener("seeking", () => this.#report({ hasJumped: true }));
  }

  get isPlaying() {
    return !this.#audio.paused;
  }

  get duration() {
    return this.#audio.duration;
  }

  // `listener` gets the position in seconds, and whether the user has moved it.
  onTime(listener) {
    this.#listeners.push(listener);
  }

  setCaption(...children) {
    this.#caption.replaceChildren(...children.filter(Boolean));
    this.#caption.classList.remove("wanted");
    showProblem(this.element, null);
  }

  load(blob) {
    return new Promise((resolve, reject) => {
      if (this.#isClosed) return;
      const audio = this.#audio;
      URL.revokeObjectURL(audio.src);
      audio.onloadedmetadata = () => {
        audio.hidden = false;
        resolve();
      };
      audio.onerror = () => {
        audio.hidden = true;
        reject(new Error("This browser can't play that file."));
      };
      audio.src = URL.createObjectURL(blob);
    });
  }

  playFrom(seconds) {
    if (!this.#audio.hidden) this.#audio.currentTime = seconds;
    this.#play();
  }

  toggle() {
    if (this.isPlaying) this.pause();
    else this.#play();
  }

  pause() {
    this.#audio.pause();
  }

  skip(seconds) {
    this.#audio.currentTime += seconds;
  }

  close() {
    this.#isClosed = true;
    this.pause();
    URL.revokeObjectURL(this.#audio.src);
  }

  #play() {
    // The caption says why there is no audio. Another line would move the words from under the pointer.
    if (this.#audio.hidden) return this.#caption.classList.add("wanted");
    this.#audio.play().catch((error) => {
      // A pause that comes before playing has begun is no fault.
      if (error.name !== "AbortError") showProblem(this.element, new Error("This browser can't play that file."));
    });
  }

  // The audio's own "timeupdate" comes only four times a second, which would skip short words.
  #reportEachFrame() {
    cancelAnimationFrame(this.#frame);
    this.#report({ hasJumped: false });
    if (this.isPlaying) this.#frame = requestAnimationFrame(() => this.#reportEachFrame());
  }

  #report(how) {
    for (const listener of this.#listeners) listener(this.#audio.currentTime, how);
  }
}
