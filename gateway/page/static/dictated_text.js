// The text of the Dictate view, which can be corrected, copied, saved and cleared, and which outlives a reload.
import { onClick } from "./controls.js";
import { byId, saveFile } from "./dom.js";
import { recall, remember } from "./tab_storage.js";

const final = byId("final");
const partial = byId("partial");

const separatorAfter = (text) => (/\S$/.test(text) ? " " : "");
export const wholeText = () => (final.textContent + separatorAfter(final.textContent) + partial.textContent).trim();

export function start() {
  final.textContent = recall("dictated") ?? "";
  final.addEventListener("input", onChange);
  byId("dictated").addEventListener("click", ({ target }) => target === byId("dictated") && final.focus());
  onClick(byId("copy-text"), copy);
  onClick(byId("save-text"), save);
  onClick(byId("clear-text"), clear);
  onChange();
}

export function setPartial(text) {
  partial.textContent = text;
  onChange();
}

export function addFinal(text) {
  if (text) final.append(`${separatorAfter(final.textContent)}${text} `);
  setPartial("");
}

// Keeps a partial text whose final one will never come.
export const keepPartial = () => addFinal(partial.textContent);

function onChange() {
  remember("dictated", wholeText());
  for (const button of byId("text-actions").querySelectorAll("button")) button.disabled = !wholeText();
  byId("text-note").textContent = "";
}

async function copy() {
  await navigator.clipboard.writeText(wholeText()).catch(() => {
    throw new Error("The browser doesn't let this page copy. Select the text, and copy it yourself.");
  });
  byId("text-note").textContent = "Copied.";
}

function save() {
  // Swedish dates have the form 2030-12-31 23:59:59, which sorts well.
  const time = new Date().toLocaleString("sv").replaceAll(":", ".");
  saveFile(new Blob([`${wholeText()}\n`], { type: "text/plain" }), `Dictation ${time}.txt`);
}

function clear() {
  if (!confirm("Clear the dictated text?")) return;
  final.textContent = "";
  setPartial("");
}
