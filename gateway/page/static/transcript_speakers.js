// A transcript's speakers, and the form that renames one.
import { button, onSubmit, problemLine, showProblem } from "./controls.js";
import { make, syncChildren } from "./dom.js";

export class Speakers {
  element;
  #buttons = make("div.actions");
  #input = make("input", { required: true });
  #form;
  #correct;
  #colourOf;
  #names = [];
  #renamed;

  constructor({ correct, colourOf }) {
    this.#correct = correct;
    this.#colourOf = colourOf;
    const fields = make(
      "div.toolbar",
      this.#input,
      make("button", "Rename"),
      button("Cancel", () => this.#close(this.#renamed)),
    );
    this.#form = onSubmit(make("form", { hidden: true }, fields, problemLine()), () => this.#rename());
    this.#input.addEventListener("keydown", (event) => event.key === "Escape" && this.#close(this.#renamed));
    this.element = make("div.speakers", this.#buttons, this.#form);
  }

  show(segments) {
    this.#names = [...new Set(segments.map((segment) => segment.speaker).filter(Boolean))];
    this.element.hidden = !(this.#correct && this.#names.length);
    syncChildren(this.#buttons, [make("span.faint", "Rename"), ...this.#names.map((name) => this.#button(name))]);
  }

  askForName(speaker) {
    this.#renamed = speaker;
    Object.assign(this.#input, { value: speaker, ariaLabel: `New name for ${speaker}` });
    this.#form.hidden = false;
    showProblem(this.#form, null);
    this.#input.focus();
    this.#input.select();
  }

  #button(name) {
    const element = button(name, () => this.askForName(name), { title: `Rename ${name}` });
    element.style.color = this.#colourOf(name);
    return element;
  }

  async #rename() {
    const [old, fresh] = [this.#renamed, this.#input.value.trim().replace(/\s+/g, " ")];
    if (fresh !== old) {
      if (this.#names.includes(fresh) && !confirm(`${fresh} is a speaker already. Merge ${old} into ${fresh}?`)) return;
      const unmatched = await this.#correct(() => ({ speakers: { [old]: fresh } }));
      if (unmatched.length) throw new Error(`${old} has been renamed elsewhere.`);
    }
    this.#close(fresh);
  }

  #close(speaker) {
    this.#form.hidden = true;
    this.#buttons.querySelectorAll("button")[this.#names.indexOf(speaker)]?.focus({ preventScroll: true });
  }
}
