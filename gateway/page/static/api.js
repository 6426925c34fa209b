// Calls to the gateway. Each has a time limit, and fails with a message that is fit to show.
const LIMIT_MS = 5000;
const UNANSWERED = "The gateway doesn't answer.";

const key = () => sessionStorage.getItem("key") ?? "";
export const hasKey = () => Boolean(key());

export function keepKey(given) {
  if (given !== key()) sessionStorage.clear();
  sessionStorage.setItem("key", given);
}

function headers() {
  // A header holds only bytes, and no control codes.
  const bytes = new TextEncoder().encode(key()).map((byte) => (byte < 32 || byte === 127 ? 63 : byte));
  return hasKey() ? { Authorization: `Bearer ${Array.from(bytes, (byte) => String.fromCharCode(byte)).join("")}` } : {};
}

function failure(status, text) {
  let message = `The gateway doesn't answer: something in front of it gave status ${status}.`;
  try {
    message = JSON.parse(text).error.message ?? message;
  } catch {
    // It is a proxy's own page.
  }
  if (status === 401) {
    const hint = /[^ -~]/.test(key()) ? " It has a character that keys seldom do, such as a curly quote." : "";
    message = hasKey() ? `That key is wrong.${hint}` : "This gateway needs a key.";
  }
  return Object.assign(new Error(message), { status });
}

function parsed(status, text) {
  try {
    return JSON.parse(text);
  } catch {
    throw failure(status, text);
  }
}

export async function fetchBlob(path, { json, limit = LIMIT_MS, ...options } = {}) {
  let response, blob;
  try {
    const body = json && JSON.stringify(json);
    response = await fetch(path, { body, ...options, headers: headers(), signal: AbortSignal.timeout(limit) });
    blob = await response.blob();
  } catch {
    throw new Error(UNANSWERED);
  }
  if (!response.ok) throw failure(response.status, await blob.text());
  return blob;
}

export const ask = async (path, options) => parsed(200, await (await fetchBlob(path, options)).text());

// For what may be large, or may wait for admission.
export const SLOW = { limit: 120_000 };

export const jobPath = (id) => `v1/jobs/${encodeURIComponent(id)}`;

// It may take any time, but not stand still for long.
export function upload(path, form, onProgress = () => {}) {
  return new Promise((resolve, reject) => {
    const request = new XMLHttpRequest();
    let timer;
    const wait = () => {
      clearTimeout(timer);
      timer = setTimeout(() => request.abort(), SLOW.limit);
    };
    request.upload.onprogress = (event) => {
      wait();
      onProgress(event.loaded / event.total);
    };
    request.onloadend = () => {
      clearTimeout(timer);
      if (!request.status) reject(new Error("It wasn't sent: the gateway doesn't answer, or the file can't be read."));
      else if (request.status >= 300) reject(failure(request.status, request.responseText));
      else resolve(request);
    };
    request.open("POST", path);
    for (const header of Object.entries(headers())) request.setRequestHeader(...header);
    request.send(form);
    wait();
  }).then((request) => parsed(request.status, request.responseText));
}

export function openSocket(path, query) {
  const address = new URL(`${path}?${new URLSearchParams(hasKey() ? { ...query, api_key: key() } : query)}`, location.href);
  return new WebSocket(address.href.replace(/^http/, "ws"));
}
