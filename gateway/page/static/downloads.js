// The buttons that save a job's result in each of its formats, under the name of its recording or speech.
import { LONG_TIMEOUT_MS, fetchBlob, jobPath } from "./api.js";
import { button } from "./controls.js";
import { saveFile } from "./dom.js";
import { fileName, shortId, taskName } from "./job_state.js";

const FORMATS = {
  text: { extension: "txt", title: "Plain text" },
  md: { extension: "md", title: "Paragraphs with their times, in Markdown" },
  srt: { extension: "srt", title: "Subtitles" },
  vtt: { extension: "vtt", title: "Subtitles for the web" },
  tsv: { extension: "tsv", title: "A table for a spreadsheet" },
  rttm: { extension: "rttm", title: "The speakers' turns" },
};

function textFormats(result) {
  if (result.turns) return ["rttm"];
  if (result.segments) return ["text", "md", "srt", "vtt", "tsv"];
  return result.text ? ["text"] : [];
}

// `currentJob()` gives the job with its latest corrections.
export function downloadButtons(currentJob, audio) {
  const job = currentJob();
  const stem =
    fileName(job)
      ?.split("/")
      .at(-1)
      .replace(/(?<=.)\.\w+$/, "") || `${taskName(job)}-${shortId(job)}`;
  const saving = (label, title, extension, getBlob) =>
    button(label, async () => saveFile(await getBlob(), `${stem}.${extension}`), { title });
  const textButton = (format) => {
    const { extension, title } = FORMATS[format];
    return saving(extension, title, extension, () =>
      fetchBlob(`${jobPath(job.id)}?format=${format}`, { timeoutMs: LONG_TIMEOUT_MS }),
    );
  };
  return [
    audio.speech && saving(audio.speech.format, "The speech", audio.speech.format, () => audio.fetch()),
    ...textFormats(job.result).map(textButton),
    saving("json", "The whole result", "json", () => new Blob([JSON.stringify(currentJob().result, null, 2)])),
    audio.isRedacted && saving("redacted wav", "The redacted copy", "redacted.wav", () => audio.fetch()),
  ];
}
