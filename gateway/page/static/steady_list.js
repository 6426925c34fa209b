// A list whose rows hold still under the pointer, so that a click reaches the row that it was aimed at.
import { setText, syncList } from "./dom.js";

// A finger gives no warning of where it will land, so while one is in use the rows always hold still.
let usesTouch = false;
addEventListener("pointerdown", (event) => (usesTouch = event.pointerType !== "mouse"), { capture: true });

export class SteadyList {
  // The keys of the rows that are shown.
  keys = [];
  #list;
  #showNew;
  #options;

  // `wantedKeys()` gives the rows that belong in the list, and `rowOf(key)` builds one. `mustStay(key)` may keep a row
  // that no longer belongs. The button `showNew` offers the rows that are held back.
  constructor(list, showNew, { wantedKeys, rowOf, mustStay, emptyText }) {
    this.#list = list;
    this.#showNew = showNew;
    this.#options = { wantedKeys, rowOf, mustStay, emptyText };
    showNew.addEventListener("click", () => this.draw({ mayMove: true }));
    list.addEventListener("pointerover", () => this.#fixHeightsAbovePointer());
    list.addEventListener("pointerleave", () => this.draw());
  }

  // `mayMove` is for a change that the user has asked for, such as another filter.
  draw({ mayMove = false } = {}) {
    const { wantedKeys, rowOf, emptyText } = this.#options;
    const wanted = wantedKeys();
    const isHeld = this.keys.length && (usesTouch || this.#list.matches(":hover"));
    if (mayMove) this.keys = wanted;
    else if (!isHeld) this.keys = this.#withStayingRows(wanted);
    this.#fixHeightsAbovePointer();
    syncList(
      this.#list,
      this.keys.map((key) => [key, rowOf(key)]),
      emptyText(),
    );
    const shown = new Set(this.keys);
    const heldBack = wanted.filter((key) => !shown.has(key)).length;
    setText(this.#showNew, `Show ${heldBack} new`);
    this.#showNew.classList.toggle("invisible", !heldBack);
  }

  // Lets a row go on under another key, in its place.
  replaceKey(old, fresh) {
    this.keys = this.keys.filter((key) => key !== fresh).map((key) => (key === old ? fresh : key));
  }

  #withStayingRows(wanted) {
    const keys = [...wanted];
    const focused = document.activeElement.closest("[data-key]")?.dataset.key;
    for (const [index, key] of this.keys.entries()) {
      const stays = this.#options.mustStay(key, { hasFocus: key === focused });
      if (stays && !wanted.includes(key)) keys.splice(index, 0, key);
    }
    return keys;
  }

  // A row that grows, as with a failure's reason, would push down the row under the pointer.
  #fixHeightsAbovePointer() {
    const rows = [...this.#list.children];
    const pointed = usesTouch ? -1 : rows.findIndex((row) => row.matches(":hover"));
    const heights = rows.map((row, index) => (index < pointed ? `${row.getBoundingClientRect().height}px` : ""));
    for (const [index, row] of rows.entries()) row.style.height = heights[index];
  }
}
