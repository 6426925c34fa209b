// Finding a word or a phrase in a transcript, and replacing it everywhere.
import { button, onSubmit, problemLine } from "./controls.js";
import { make, setText } from "./dom.js";
import { lastStartedAt } from "./timed_words.js";

// Case, Latin accents and the kind of apostrophe don't matter.
const fold = (text) =>
  text
    .normalize("NFD")
    .replace(/[\u0300-\u036f]/g, "")
    .toLowerCase()
    .replaceAll("’", "'")
    .replaceAll("ς", "σ");
const tidy = (text) => text.trim().replace(/\s+/g, " ");

export class Search {
  element;
  #input = make("input", { type: "search", ariaLabel: "Search the text", placeholder: "Search the text" });
  #count = make("span.faint.count", { role: "status" });
  #outcome = make("p.note", { role: "status" });
  #onMatch;
  #words = [];
  // The whole folded text, and where each word starts in it. It is made at the first search.
  #index = null;
  // Each match is the words that it touches.
  #matches = [];
  #current = 0;

  constructor({ correct, onMatch }) {
    this.#onMatch = onMatch;
    const step = (label, ariaLabel, by) =>
      button(label, () => this.#step(by), { ariaLabel, className: "quiet repeats" });
    const replacing = correct && this.#replaceForm(correct);
    const offer =
      correct &&
      button(
        "Replace",
        () => {
          replacing.hidden = !replacing.hidden;
          offer.ariaExpanded = String(!replacing.hidden);
          (this.#input.value ? replacing.elements[0] : this.#input).focus();
        },
        { ariaExpanded: "false" },
      );
    const steps = [step("↑", "Previous match", -1), step("↓", "Next match", 1)];
    this.element = make(
      "div",
      { role: "search" },
      make("div.toolbar", this.#input, this.#count, ...steps, offer),
      replacing,
    );
    this.#input.addEventListener("input", () => {
      this.#outcome.textContent = "";
      this.#find(0);
      this.#step(0);
    });
    this.#input.addEventListener("keydown", (event) => {
      if (event.key === "Enter" && !event.isComposing) this.#step(event.shiftKey ? -1 : 1);
    });
  }

  setWords(words) {
    this.element.hidden = !words.length;
    this.#words = words;
    this.#index = null;
    this.#find(this.#current);
  }

  focus() {
    this.#input.focus();
    this.#input.select();
  }

  #find(current) {
    this.#classify(this.#matches.flat(), "");
    const query = fold(tidy(this.#input.value));
    this.#matches = query ? this.#matchesOf(query) : [];
    this.#current = Math.max(0, Math.min(current, this.#matches.length - 1));
    this.#classify(this.#matches.flat(), "match");
    this.#showCurrent();
  }

  #matchesOf(query) {
    const { text, starts } = (this.#index ??= indexOf(this.#words));
    const matches = [];
    for (let at = text.indexOf(query); at >= 0; at = text.indexOf(query, at + query.length)) {
      matches.push(this.#words.slice(lastStartedAt(starts, at), lastStartedAt(starts, at + query.length - 1) + 1));
    }
    return matches;
  }

  #step(by) {
    const { length } = this.#matches;
    if (!length) return;
    this.#classify(this.#matches[this.#current], "match");
    this.#current = (this.#current + by + length) % length;
    this.#showCurrent();
    this.#onMatch(this.#matches[this.#current][0]);
  }

  #showCurrent() {
    const { length } = this.#matches;
    const none = this.#input.value.trim() && "Not found";
    this.#classify(this.#matches[this.#current] ?? [], "match current");
    setText(this.#count, length ? `${(this.#current + 1).toLocaleString()} of ${length.toLocaleString()}` : none);
  }

  #classify(words, className) {
    for (const word of words) word.element.className = className;
  }

  #replaceForm(correct) {
    const input = make("input", { ariaLabel: "Replace with", placeholder: "Replace with" });
    const form = make(
      "form",
      { hidden: true },
      make("div.toolbar", input, make("button", "Replace all")),
      this.#outcome,
      problemLine(),
    );
    return onSubmit(form, async () => {
      const [old, fresh] = [tidy(this.#input.value), tidy(input.value)];
      this.#outcome.textContent = "";
      if (!old) throw new Error("Search for the words to replace first.");
      if (!fresh && !confirm(`Delete “${old}” everywhere?`)) return;
      const unmatched = await correct(() => ({ replace: { [old]: fresh } }));
      if (unmatched.length)
        throw new Error(`Nothing was replaced. “${old}” must be whole words, with the text's capitals and accents.`);
      this.#outcome.textContent = fresh ? `Replaced “${old}” with “${fresh}”.` : `Deleted “${old}”.`;
    });
  }
}

function indexOf(words) {
  let text = "";
  const starts = words.map((word, index) => {
    const previous = words[index - 1];
    const isJoined = previous?.line === word.line && previous.offset + previous.text.length === word.offset;
    if (!isJoined) text += " ";
    const start = text.length;
    text += fold(word.text);
    return { start };
  });
  return { text, starts };
}
