// The fleet's voices, as the views that use them get them.
import { fetchJson } from "./api.js";
import { Poll } from "./polling.js";

// Voices seldom change, so they take little of a key's quota.
const QUOTA_INTERVAL_MS = 60_000;

export const fetchVoices = async () => (await fetchJson("v1/audio/voices?details=true")).voices;
export const pollVoices = (show) => new Poll({ fetch: fetchVoices, show, quotaIntervalMs: QUOTA_INTERVAL_MS });
export const isEnrolled = (voice) => !voice.unit;

// The form in which the fleet compares two names. It mirrors `fold_voice` in contract/voices.py.
export function foldVoice(name) {
  // JavaScript has no case folding. Going through upper case has the same effect on letters such as "ß".
  const folded = name
    .replace(/\p{Cf}/gu, "")
    .normalize("NFKD")
    .toLowerCase()
    .toUpperCase()
    .toLowerCase();
  return folded.normalize("NFKC").trim().replace(/\s+/g, " ");
}
