// The Voices view: enrols and removes voices.
import { fetchJson, upload } from "./api.js";
import { button, byId, make, onSubmit, showingErrors, syncList } from "./dom.js";
import { dateTime, duration } from "./formatting.js";

export function start() {
  onSubmit(byId("enrol"), async () => {
    const form = new FormData(byId("enrol"));
    const name = form.get("name").trim().toLowerCase();
    const isTaken = (await enrolled()).some((voice) => voice.name.toLowerCase() === name);
    if (isTaken && !confirm(`Replace the voice ${form.get("name")}?`)) return;
    await upload("v1/audio/voices", form);
    byId("enrol").reset();
    await open();
  });
}

export const open = () =>
  showingErrors(byId("enrolled"), async () => {
    syncList(byId("voices"), (await enrolled()).map((voice) => [voice.name, item(voice)]), "None yet");
  });

const enrolled = async () => (await fetchJson("v1/audio/voices?details=true")).voices.filter((voice) => !voice.unit);

function item(voice) {
  const about = [duration(voice.seconds ?? 0), dateTime(voice.created ?? 0), voice.owner ?? "for all"].join(" · ");
  const remove = button("Remove", async () => {
    if (!confirm(`Remove the voice ${voice.name}, with its recording?`)) return;
    await fetchJson(`v1/audio/voices/${encodeURIComponent(voice.name)}`, { method: "DELETE", timeoutMs: 30_000 });
    await open();
  });
  return make("li", "", make("div", "", make("strong", "", voice.name), make("div", "faint", about)), remove);
}
