// The Voices view: enrols and removes voices.
import { fetchJson } from "./api.js";
import { config } from "./config.js";
import { button, onSubmit } from "./controls.js";
import { byId, make, syncList } from "./dom.js";
import { dateTime, duration } from "./formatting.js";
import { fetchVoices, foldVoice, isEnrolled, pollVoices } from "./voice_list.js";

const form = byId("enrol");
const voices = pollVoices((listed) => {
  syncList(
    byId("voices"),
    listed.filter(isEnrolled).map((voice) => [voice.name, voiceRow(voice)]),
    "None yet",
  );
});

export const start = () => onSubmit(form, enrol);
export const open = () => voices.expire();
export const refresh = () => voices.refresh();

export function takeFiles([file]) {
  const transfer = new DataTransfer();
  transfer.items.add(file);
  form.elements.file.files = transfer.files;
  form.elements.name.focus();
}

async function enrol() {
  const fields = new FormData(form);
  byId("enrol-note").textContent = "";
  const taken = (await fetchVoices()).find(
    (voice) => isEnrolled(voice) && foldVoice(voice.name) === foldVoice(fields.get("name")),
  );
  if (taken && !confirm(`Replace the voice ${taken.name}${taken.owner === config.key ? "" : ", for this key only"}?`))
    return;
  const voice = await fetchJson("v1/audio/voices", { form: fields });
  form.reset();
  byId("enrol-note").textContent = `Enrolled ${voice.name}.`;
  voices.expire();
}

async function remove({ name }) {
  if (!confirm(`Remove the voice ${name}, with its recording?`)) return;
  // A browser would take the name "." or ".." for a folder. A space prevents that, and the fleet ignores it.
  await fetchJson(`v1/audio/voices/${encodeURIComponent(` ${name}`)}`, { method: "DELETE" });
  byId("enrol-note").textContent = "";
  voices.expire();
}

function voiceRow(voice) {
  const about = [duration(voice.seconds ?? 0), dateTime(voice.created ?? 0), voice.owner ?? "for all"].join(" · ");
  const mayRemove = config.is_admin || voice.owner === config.key;
  return make(
    "li",
    make("div", make("strong", voice.name), make("div.faint", about)),
    mayRemove && button("Remove", () => remove(voice)),
  );
}
