// Enrolling voices, and removing them.
import { ask, upload } from "./api.js";
import { button, fill, make, onSubmit, part, reporting } from "./dom.js";
import { duration, moment } from "./wording.js";

export function start() {
  onSubmit(part("enrol"), async () => {
    const form = new FormData(part("enrol"));
    const name = form.get("name").trim().toLowerCase();
    const isTaken = (await enrolled()).some((voice) => voice.name.toLowerCase() === name);
    if (isTaken && !confirm(`Replace the voice ${form.get("name")}?`)) return;
    await upload("v1/audio/voices", form);
    part("enrol").reset();
    await open();
  });
}

export const open = () =>
  reporting(part("enrolled"), async () => {
    fill(part("voices"), (await enrolled()).map((voice) => [voice.name, item(voice)]), "None yet");
  });

const enrolled = async () => (await ask("v1/audio/voices?details=true")).voices.filter((voice) => !voice.unit);

function item(voice) {
  const about = [duration(voice.seconds ?? 0), moment(voice.created ?? 0), voice.owner ?? "for all"].join(" · ");
  const remove = button("Remove", async () => {
    if (!confirm(`Remove the voice ${voice.name}, with its recording?`)) return;
    await ask(`v1/audio/voices/${encodeURIComponent(voice.name)}`, { method: "DELETE", limit: 30_000 });
    await open();
  });
  return make("li", "", make("div", "", make("strong", "", voice.name), make("div", "faint", about)), remove);
}
