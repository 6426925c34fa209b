// The form of options in the Transcribe view, and the job's fields that it stands for.
import { formValues } from "./controls.js";
import { offerRecognisers } from "./descriptions.js";
import { byId, make, syncList } from "./dom.js";
import { fetchVoices, isEnrolled, pollVoices } from "./voice_list.js";

const form = byId("options");
// Every enrolled voice is looked for, unless its name is in here.
const unwantedVoices = new Set();
const voices = pollVoices(showVoices);

const findsSpeakers = () => Boolean(form.elements.speakers.value || form.elements.num_speakers.value);
const redactions = () => new FormData(form).getAll("redact");
// Redaction leaves the speakers' labels alone, so an enrolled voice would put a name back.
const namesSpeakers = () => findsSpeakers() && !redactions().some((kind) => kind === "all" || kind === "name");

export function start() {
  offerRecognisers(byId("unit"), "asr");
  form.addEventListener("submit", (event) => event.preventDefault());
  // A text field's "change" comes only with the next click, which would then miss as the form changes its height.
  form.addEventListener("input", ({ target }) => {
    if (target.name === "speakers" || target.name === "num_speakers") voices.expire();
    if (target === byId("redact-all")) tickAll(target.checked);
    showChoices();
  });
  showChoices();
}

export const open = () => voices.expire();
export const refresh = () => namesSpeakers() && voices.refresh();

// The job's fields, as the form has them when this is called.
export async function jobFields() {
  const { speakers, ...fields } = formValues(form);
  fields.redact = redactions();
  if (speakers) fields[speakers] = true;
  if (namesSpeakers()) {
    // The voices are listed again, since one may have been enrolled or removed since the form was drawn.
    const names = (await fetchVoices()).filter(isEnrolled).map((voice) => voice.name);
    fields.voices = names.filter((name) => !unwantedVoices.has(name));
  }
  return fields;
}

function tickAll(isTicked) {
  for (const input of form.querySelectorAll(".in-all")) input.checked = input.disabled = isTicked;
}

function showChoices() {
  byId("known-voices").hidden = !namesSpeakers();
  form.elements.redact_audio.disabled = !redactions().length;
  byId("redaction-state").textContent = redactions().length ? "on" : "off";
}

function showVoices(listed) {
  const boxes = listed.filter(isEnrolled).map(({ name }) => {
    const onchange = ({ target }) => (target.checked ? unwantedVoices.delete(name) : unwantedVoices.add(name));
    return [
      name,
      make("label.check", make("input", { type: "checkbox", checked: !unwantedVoices.has(name), onchange }), name),
    ];
  });
  syncList(byId("voice-choices"), boxes, "Nobody yet. Enrol people under Voices.");
}
