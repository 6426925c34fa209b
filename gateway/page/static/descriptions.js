// Describing units and voices, so that a person can choose one without the manual.
import { config } from "./config.js";
import { make } from "./dom.js";

const LANGUAGE_NAMES = new Intl.DisplayNames(["en"], { type: "language" });
const KINDS = {
  whisper: "Whisper",
  parakeet: "Parakeet",
  transformers: "a recogniser from transformers",
  ctc: "aligns a text",
  diarize: "finds who spoke when",
  pii: "finds personal data",
  piper: "Piper's quick voices",
  kokoro: "Kokoro's natural voices",
  clone: "speaks in an enrolled voice",
  llm: "a chat model",
  function: "a Python function",
};
const BUILT_IN_RECOGNISERS = {
  asr: "the usual choice",
  "asr-fast": "quickest, with more errors",
  "asr-large": "most accurate, slow on a CPU",
  "asr-parakeet": "quick and accurate, in fewer languages",
};
// A Kokoro voice's first letter is its locale, and the second is "f" or "m".
const KOKORO_LOCALES = { a: "en-US", b: "en-GB", e: "es", f: "fr", h: "hi", i: "it", p: "pt-BR" };

function languageName(locale) {
  try {
    return LANGUAGE_NAMES.of(locale);
  } catch {
    return locale;
  }
}

export function unitDescription(name) {
  const kind = config.units[name]?.kind;
  return BUILT_IN_RECOGNISERS[name] ?? KINDS[kind] ?? kind;
}

export const unitLabel = (name) => [name, unitDescription(name)].filter(Boolean).join(": ");

// An option for each unit that can run `task`, or for every unit if no task is given.
export function unitOptions(task) {
  const names = Object.keys(config.units).filter(
    (name) => !task || config.units[name].tasks.includes(`speechfleet.${task}`),
  );
  return names.sort().map((name) => new Option(unitLabel(name), name));
}

// Fills a form's select with the recognisers, and has its language field suggest the chosen one's languages.
export function offerRecognisers(select, preferred) {
  const languages = make("datalist", { id: `${select.id}-languages` });
  const suggest = () => {
    const codes = config.units[select.value]?.languages ?? [];
    languages.replaceChildren(...codes.map((code) => new Option(languageName(code), code)));
  };
  select.append(...unitOptions("transcribe"));
  if (preferred in config.units) select.value = preferred;
  select.addEventListener("change", suggest);
  select.form.append(languages);
  select.form.elements.language.setAttribute("list", languages.id);
  suggest();
}

export function voiceLabel({ name, unit }) {
  const piper = unit && /^([a-z]{2,3})_([A-Z]{2})-/.exec(name);
  if (piper) return `${name}: ${languageName(`${piper[1]}-${piper[2]}`)}`;
  const kokoro = unit && /^([abefhip])([fm])_/.exec(name);
  if (kokoro) return `${name}: ${languageName(KOKORO_LOCALES[kokoro[1]])}, ${kokoro[2] === "f" ? "female" : "male"}`;
  return name;
}
