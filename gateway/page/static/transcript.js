// A transcript to read beside its audio: its lines, the mark on the word being said, and the keys that move through it.
import { arrange, make } from "./dom.js";
import { palette } from "./formatting.js";
import { lastStartedAt } from "./timed_words.js";
import { Line } from "./transcript_line.js";
import { Search } from "./transcript_search.js";
import { Speakers } from "./transcript_speakers.js";

const PLAYING_HINT = "Click a word to play from it. Keys: ↑ ↓ move, Enter plays, Space pauses, ← → skip, / searches.";
const CORRECTING_HINT = " To correct a line, double-click a word or press E.";
const SKIP_SECONDS = 5;
const PAGE_LINES = 10;
const LONG_TRANSCRIPT_LINES = 200;
// A player rounds the position that it is given, perhaps to just before a word's start.
const ROUNDING_SECONDS = 0.005;
// A word stays marked for this long into a pause.
const LINGER_SECONDS = 1;

export class Transcript {
  element;
  #player;
  #correct;
  #list = make("div.segments", { role: "list", ariaLabel: "Transcript" });
  #colourOf = palette();
  #search;
  #speakers;
  #lines = [];
  // Every word, in the order of their times. That isn't the text's order where people talk at once.
  #wordsByTime = [];
  #markedWord;
  #playingLine;
  // The one line that Tab stops at, since a long transcript has thousands.
  #tabStop;

  // `correct(makeEdit)` sends an edit. It is false if the transcript can't be corrected.
  constructor(player, correct) {
    this.#player = player;
    this.#correct = correct;
    this.#search = new Search({ correct, onMatch: (word) => this.#showMatch(word) });
    this.#speakers = new Speakers({ correct, colourOf: this.#colourOf });
    const keys = make("p.keys.faint", PLAYING_HINT, correct && CORRECTING_HINT);
    this.element = make("div.transcript", this.#speakers.element, this.#search.element, this.#list, keys);
    this.#list.addEventListener("keydown", (event) => this.#onKey(event));
    player?.onTime((seconds, how) => this.#mark(seconds, how));
  }

  get hasUnsavedText() {
    return this.#lines.some((line) => line.hasUnsavedText);
  }

  // A correction changes few lines, so a line with the same times as before is kept, and redrawn only if it differs.
  show(result) {
    const segments = result.segments ?? result.turns;
    const timesOf = ({ start, end }) => `${start} ${end}`;
    const oldLines = Map.groupBy(this.#lines, (line) => timesOf(line.segment));
    this.#speakers.show(segments);
    this.#list.classList.toggle("long", segments.length > LONG_TRANSCRIPT_LINES);
    this.#lines = segments.map((segment) => oldLines.get(timesOf(segment))?.shift() ?? this.#makeLine());
    for (const [index, line] of this.#lines.entries()) line.show(segments[index]);
    const elements = this.#lines.map((line) => line.element);
    arrange(this.#list, elements.length ? elements : [make("p.faint", "No speech was found.")]);
    const words = this.#lines.flatMap((line) => line.words);
    this.#wordsByTime = words.toSorted((one, other) => one.start - other.start);
    this.#search.setWords(words);
    if (!this.#lines.includes(this.#tabStop)) this.#setTabStop(this.#lines[0]);
  }

  #makeLine() {
    const line = new Line({
      player: this.#player,
      colourOf: this.#colourOf,
      rename: this.#correct && ((name) => this.#speakers.askForName(name)),
      save: this.#correct && ((text, checkUnchanged) => this.#saveLine(line, text, checkUnchanged)),
    });
    line.element.addEventListener("focusin", () => this.#setTabStop(line));
    return line;
  }

  async #saveLine(line, text, checkUnchanged) {
    let index;
    await this.#correct(() => {
      index = this.#lines.indexOf(line);
      if (index < 0) throw new Error("That line has been deleted elsewhere.");
      checkUnchanged();
      return { segments: { [index]: text } };
    });
    if (!line.element.isConnected) this.#focusLine(index);
  }

  #setTabStop(line) {
    if (this.#tabStop) this.#tabStop.element.tabIndex = -1;
    this.#tabStop = line;
    if (line) line.element.tabIndex = 0;
  }

  #focusLine(index) {
    this.#lines[Math.max(0, Math.min(index, this.#lines.length - 1))]?.element.focus();
  }

  #showMatch(word) {
    this.#setTabStop(word.line);
    this.#scrollTo(word.element);
  }

  #onKey(event) {
    if (event.target.closest("form") || event.ctrlKey || event.metaKey || event.altKey) return;
    const line = this.#tabStop;
    const index = this.#lines.indexOf(line);
    const actions = {
      ArrowUp: () => this.#focusLine(index - 1),
      ArrowDown: () => this.#focusLine(index + 1),
      PageUp: () => this.#focusLine(index - PAGE_LINES),
      PageDown: () => this.#focusLine(index + PAGE_LINES),
      Home: () => this.#focusLine(0),
      End: () => this.#focusLine(Infinity),
      ArrowLeft: () => this.#player?.skip(-SKIP_SECONDS),
      ArrowRight: () => this.#player?.skip(SKIP_SECONDS),
      Enter: () => this.#player?.playFrom(line.segment.start),
      " ": () => this.#player?.toggle(),
      e: () => line.edit(),
      E: () => line.edit(),
      "/": () => this.#search.focus(),
    };
    if (!line || !actions[event.key]) return;
    event.preventDefault();
    actions[event.key]();
  }

  #mark(seconds, { hasJumped }) {
    const last = this.#wordsByTime[lastStartedAt(this.#wordsByTime, seconds + ROUNDING_SECONDS)];
    const word = seconds < last?.end + LINGER_SECONDS ? last : undefined;
    const line = last?.line ?? this.#lines.findLast((each) => each.segment.start <= seconds + ROUNDING_SECONDS);
    if (word !== this.#markedWord) {
      this.#markedWord?.element.removeAttribute("aria-current");
      word?.element.setAttribute("aria-current", "true");
      this.#markedWord = word;
    }
    if (line === this.#playingLine && !hasJumped) return;
    // The list follows the audio, unless the reader has scrolled away or is typing in it.
    const isFollowing = !this.#playingLine || this.#isInSight(this.#playingLine.element, { wholly: false });
    const isTyping = this.#list.querySelector("textarea:focus");
    this.#playingLine?.element.classList.remove("playing");
    line?.element.classList.add("playing");
    this.#playingLine = line;
    if (line && (hasJumped || isFollowing) && !isTyping)
      this.#scrollTo(hasJumped && word ? word.element : line.element);
  }

  #isInSight(element, { wholly }) {
    const [box, view] = [element.getBoundingClientRect(), this.#list.getBoundingClientRect()];
    return wholly ? box.top >= view.top && box.bottom <= view.bottom : box.bottom > view.top && box.top < view.bottom;
  }

  // Lines out of sight have only an estimated height, so the position is corrected once its neighbours are laid out.
  #scrollTo(element, corrections = 2) {
    if (!this.#isInSight(element, { wholly: true })) {
      const offset = element.getBoundingClientRect().top - this.#list.getBoundingClientRect().top;
      this.#list.scrollTop += offset - this.#list.clientHeight / 4;
    }
    if (corrections) requestAnimationFrame(() => this.#scrollTo(element, corrections - 1));
  }
}
