// The Speak view: sends a text as a speech job, and plays the result.
import { LONG_TIMEOUT, fetchJson } from "./api.js";
import { byId, formValues, make, onSubmit, showingErrors } from "./dom.js";
import { ResultCard } from "./result.js";

const form = byId("speak-form");
const result = new ResultCard(byId("speech"));

export function start() {
  onSubmit(form, async () => {
    const job = await fetchJson("v1/jobs", { method: "POST", json: { task: "speak", ...formValues(form) }, ...LONG_TIMEOUT });
    await result.show(job.id, { autoplay: true });
  });
}

export const open = () => showingErrors(form, listVoices);
export const refresh = () => result.refresh();

async function listVoices() {
  const { voices } = await fetchJson("v1/audio/voices?details=true");
  const chosen = byId("voice").value;
  const groups = [...Map.groupBy(voices, (voice) => voice.unit ?? "Enrolled")].map(([label, members]) => {
    const options = members.map(({ name }) => new Option(name, name, false, name === chosen));
    return Object.assign(make("optgroup", "", ...options), { label });
  });
  byId("voice").replaceChildren(new Option("The default", ""), ...groups);
  byId("voice").value = voices.some(({ name }) => name === chosen) ? chosen : "";
}
