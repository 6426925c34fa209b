// What outlives a reload, but not its tab. Each key's name has its own entries.
import { config } from "./config.js";

let isErased = false;

const entryOf = (name) => JSON.stringify([config.key, name]);

export const recall = (name) => JSON.parse(sessionStorage.getItem(entryOf(name)));

export function remember(name, value) {
  try {
    if (!isErased) sessionStorage.setItem(entryOf(name), JSON.stringify(value));
  } catch (error) {
    console.warn(`The tab's storage can't keep ${name}.`, error);
  }
}

// Erases the entries and the API key. Nothing more is stored until the page has reloaded.
export function eraseTabStorage() {
  isErased = true;
  sessionStorage.clear();
}
