// Putting the gateway's errors in the page's words: its fields' labels in place of the API's names.
const LABELS = {
  format: "The format",
  keywords: "Keywords",
  language: "The language",
  name: "The name",
  num_speakers: "The number of speakers",
  redact_audio: "A redacted copy",
  replace: "Replace",
  segments: "The line",
  since: "The first day",
  speakers: "The speaker",
  speed: "The speed",
  text: "The text",
  unit: "The unit",
  until: "The last day",
  voice: "The voice",
  voices: "Enrolled voices",
};
const QUOTAS = {
  audio_hours_per_day: "hours of audio a day",
  max_active: "unfinished jobs",
  max_priority: "priority",
  max_sessions: "live sessions",
  requests_per_minute: "requests a minute",
};
// Each pair is the arguments of one `replace`. They apply in this order.
const REWORDINGS = [
  [/^split_channels .*/, "Speakers that are told apart by channel need no number of speakers. Leave that empty."],
  [/^redact_audio can't go with translate/, "A redacted copy can't be made of a translation"],
  [/^text: has no/, "The text has no"],
  [
    /(^|; )(\w+)(?:\.\d+)?: (?:Input|String|List|Dictionary) (?=should)/g,
    (all, start, field) => relabel(all, start, field, " "),
  ],
  [/(^|; )(\w+)(?:\.\d+)?: /g, (all, start, field) => relabel(all, start, field, ": ")],
  [/should be less than or equal to/g, "should be at most"],
  [/should be greater than or equal to/g, "should be at least"],
  [/a valid integer[^;]*/g, "a whole number"],
  [/ after validation/g, ""],
  [
    /quota (\w+) = (\S+?)\.(?= |$)/,
    (all, quota, limit) => (QUOTAS[quota] ? `quota of ${limit} ${QUOTAS[quota]}.` : all),
  ],
  [/Add one: speechfleet voices add.*/, "Enrol it under Voices."],
  [/, and more: speechfleet voices list/, ", and more"],
];

function relabel(all, start, field, separator) {
  return Object.hasOwn(LABELS, field) ? `${start && ". "}${LABELS[field]}${separator}` : all;
}

// What a job is waiting for, as the end of a sentence.
export const plainActivity = (activity) => activity.replace(/^waiting: /, "");

export function plainMessage({ message }) {
  const text = REWORDINGS.reduce((reworded, [pattern, words]) => reworded.replace(pattern, words), message);
  return /[.?!]$/.test(text) ? text : `${text}.`;
}
