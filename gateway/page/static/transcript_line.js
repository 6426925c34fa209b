// One segment of a transcript: its time, its speaker and its words, or the form that corrects them.
import { button, onSubmit, problemLine } from "./controls.js";
import { make } from "./dom.js";
import { timestamp } from "./formatting.js";
import { timedWords } from "./timed_words.js";

export class Line {
  segment;
  // The timed words, each with its `element` and its `line`.
  words = [];
  element = make("div.segment", { role: "listitem", tabIndex: -1 });
  #speaker = make("strong.speaker");
  #text = make("span.words");
  #said = make("p", { dir: "auto" }, this.#speaker, this.#text);
  // While the line is being corrected: the form, its text area, and the text that the correction began from.
  #editor = null;
  #options;

  // `rename(speaker)` and `save(text, checkUnchanged)` are false if the transcript can't be corrected.
  constructor({ player, colourOf, rename, save }) {
    this.#options = { player, colourOf, rename, save };
    this.element.addEventListener("click", (event) => this.#onClick(event));
  }

  get hasUnsavedText() {
    return Boolean(this.#editor) && this.#editor.input.value !== this.#editor.original;
  }

  show(segment) {
    const old = this.segment;
    this.segment = segment;
    if (!old) this.#build();
    if (segment.speaker !== old?.speaker) this.#showSpeaker();
    if (segment.text !== old?.text) this.#showWords();
  }

  // Opens the form, with `word` selected if one is given.
  edit(word) {
    if (!this.#options.save) return;
    this.#editor ??= this.#makeEditor();
    const { form, input } = this.#editor;
    this.#options.player?.pause();
    this.#said.hidden = true;
    this.#said.after(form);
    input.focus();
    if (word) input.setSelectionRange(word.offset, word.offset + word.text.length);
  }

  #build() {
    const { player, save } = this.#options;
    const outOfTabOrder = { type: "button", tabIndex: -1 };
    const time = make("button.link.time", { ...outOfTabOrder, title: "Play from here" }, timestamp(this.segment.start));
    time.onclick = () => player?.playFrom(this.segment.start);
    const edit = save && make("button.link.edit", { ...outOfTabOrder, onclick: () => this.edit() }, "Edit");
    this.element.append(...[time, this.#said, edit].filter(Boolean));
  }

  #showSpeaker() {
    const { speaker } = this.segment;
    this.#speaker.textContent = speaker ? `${speaker} ` : "";
    if (speaker) this.#speaker.style.color = this.#options.colourOf(speaker);
  }

  #showWords() {
    const text = this.segment.text ?? "";
    const nodes = [];
    let cursor = 0;
    this.words = timedWords(this.segment);
    for (const word of this.words) {
      word.line = this;
      word.element = document.createElement("span");
      word.element.textContent = word.text;
      nodes.push(text.slice(cursor, word.offset), word.element);
      cursor = word.offset + word.text.length;
    }
    this.#text.replaceChildren(...nodes);
  }

  #onClick({ target, detail }) {
    const { player, rename } = this.#options;
    const word = this.words.find((each) => each.element === target);
    if (word && detail === 2) this.edit(word);
    else if (!getSelection().isCollapsed && this.#said.contains(getSelection().focusNode)) return;
    else if (word) player?.playFrom(word.start);
    else if (target === this.#speaker && rename) rename(this.segment.speaker);
  }

  #makeEditor() {
    const input = make("textarea", { value: this.segment.text, ariaLabel: "Corrected text", dir: "auto", rows: 2 });
    const actions = make(
      "div.actions",
      make("button", "Save"),
      button("Cancel", () => this.#closeEditor()),
    );
    const form = onSubmit(make("form", input, actions, problemLine()), () => this.#save());
    input.addEventListener("keydown", (event) => {
      if (event.isComposing || !["Enter", "Escape"].includes(event.key)) return;
      event.preventDefault();
      if (event.key === "Enter") form.requestSubmit();
      else this.#closeEditor();
    });
    return { form, input, original: input.value };
  }

  async #save() {
    const editor = this.#editor;
    const text = editor.input.value.trim();
    if (!text && !confirm("Delete this line?")) return;
    const checkUnchanged = () => {
      if (editor.original === this.segment.text) return;
      editor.original = this.segment.text;
      throw new Error(`This line has been changed to “${this.segment.text}” meanwhile. Save again to replace that.`);
    };
    if (text !== editor.original.trim()) await this.#options.save(text, checkUnchanged);
    // What was typed while the correction was on its way stays in the form.
    if (editor.input.value.trim() === text) this.#closeEditor();
    else editor.original = this.segment.text;
  }

  #closeEditor() {
    const hadFocus = this.element.contains(document.activeElement);
    this.#editor?.form.remove();
    this.#editor = null;
    this.#said.hidden = false;
    if (hadFocus) this.element.focus();
  }
}
