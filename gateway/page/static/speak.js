// Typing a text, picking a voice, and hearing it.
import { SLOW, ask } from "./api.js";
import { filled, make, onSubmit, part, reporting } from "./dom.js";
import { ResultCard } from "./result.js";

const form = part("speak-form");
const result = new ResultCard(part("speech"));

export function start() {
  onSubmit(form, async () => {
    const job = await ask("v1/jobs", { method: "POST", json: { task: "speak", ...filled(form) }, ...SLOW });
    await result.show(job.id, { autoplay: true });
  });
}

export const open = () => reporting(form, offerVoices);
export const refresh = () => result.refresh();

async function offerVoices() {
  const { voices } = await ask("v1/audio/voices?details=true");
  const chosen = part("voice").value;
  const groups = [...Map.groupBy(voices, (voice) => voice.unit ?? "Enrolled")].map(([label, own]) => {
    const options = own.map(({ name }) => new Option(name, name, false, name === chosen));
    return Object.assign(make("optgroup", "", ...options), { label });
  });
  part("voice").replaceChildren(new Option("The default", ""), ...groups);
  part("voice").value = voices.some(({ name }) => name === chosen) ? chosen : "";
}
