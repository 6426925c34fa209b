// The Speak view: sends a text as a speech job, and plays the result.
import { fetchJson } from "./api.js";
import { formValues, onSubmit } from "./controls.js";
import { unitLabel, voiceLabel } from "./descriptions.js";
import { byId, make, setOptions } from "./dom.js";
import { JobCard } from "./job_card.js";
import { recall, remember } from "./tab_storage.js";
import { pollVoices } from "./voice_list.js";

const MAX_NAME_CHARACTERS = 40;
const form = byId("speak-form");
const voices = pollVoices(showVoices);
let card;

export function start() {
  card = new JobCard(byId("speech"));
  form.elements.text.value = recall("speak-text") ?? "";
  form.elements.text.addEventListener("input", ({ target }) => remember("speak-text", target.value));
  onSubmit(form, async () => {
    const fields = formValues(form);
    const metadata = { file: `${openingWords(fields)}.${fields.format}` };
    card.show(await fetchJson("v1/jobs", { json: { task: "speak", ...fields, metadata } }), { autoplay: true });
    byId("speech").scrollIntoView({ block: "nearest" });
  });
}

export const open = () => voices.expire();
export const refresh = () => Promise.all([voices.refresh(), card.refresh()]);

// The text's first words, without anything that a file's name can't have.
function openingWords({ text, markup }) {
  const spoken = markup === "ssml" ? text.replace(/<[^<>]*>/g, " ") : text;
  const words = spoken.match(/[\p{L}\p{N}][\p{L}\p{M}\p{N}'’-]*/gu) ?? ["speech"];
  const characters = [...words.slice(0, MAX_NAME_CHARACTERS).join(" ")];
  if (characters.length <= MAX_NAME_CHARACTERS) return characters.join("");
  return characters
    .slice(0, MAX_NAME_CHARACTERS + 1)
    .join("")
    .replace(/ [^ ]*$/, "");
}

function showVoices(listed) {
  const groups = [...Map.groupBy(listed, (voice) => voice.unit)].map(([unit, members]) => {
    const options = members.map((voice) => new Option(voiceLabel(voice), voice.name));
    return make("optgroup", { label: unit ? unitLabel(unit) : "Enrolled voices" }, ...options);
  });
  setOptions(byId("voice"), [new Option("The default", ""), ...groups]);
}
