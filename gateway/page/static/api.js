// Requests to the gateway. Every request has a timeout, and fails with a message that the page can show as it is.
const TIMEOUT_MS = 5000;

const key = () => sessionStorage.getItem("key") ?? "";
export const hasKey = () => Boolean(key());

export function storeKey(given) {
  // The stored list of recordings belongs to the old key, so a new key starts with none.
  if (given !== key()) sessionStorage.clear();
  sessionStorage.setItem("key", given);
}

function headers() {
  if (!hasKey()) return {};
  // A header's value is Latin-1 without control codes, so the key goes as UTF-8 bytes, with "?" for a control code.
  const bytes = new TextEncoder().encode(key()).map((byte) => (byte < 32 || byte === 127 ? 63 : byte));
  const latin1 = Array.from(bytes, (byte) => String.fromCharCode(byte)).join("");
  return { Authorization: `Bearer ${latin1}` };
}

function responseError(status, text) {
  let message = `The gateway doesn't answer: something in front of it gave status ${status}.`;
  try {
    message = JSON.parse(text).error.message ?? message;
  } catch {
    // A body that isn't the gateway's JSON is a proxy's error page, so the general message stays.
  }
  if (status === 401) {
    const hint = /[^ -~]/.test(key()) ? " It has a character that keys seldom do, such as a curly quote." : "";
    message = hasKey() ? `That key is wrong.${hint}` : "This gateway needs a key.";
  }
  return Object.assign(new Error(message), { status });
}

function parseJson(status, text) {
  try {
    return JSON.parse(text);
  } catch {
    throw responseError(status, text);
  }
}

export async function fetchBlob(path, { json, timeoutMs = TIMEOUT_MS, ...options } = {}) {
  let response, blob;
  try {
    const body = json && JSON.stringify(json);
    response = await fetch(path, { body, ...options, headers: headers(), signal: AbortSignal.timeout(timeoutMs) });
    blob = await response.blob();
  } catch {
    throw new Error("The gateway doesn't answer.");
  }
  if (!response.ok) throw responseError(response.status, await blob.text());
  return blob;
}

export async function fetchJson(path, options) {
  const blob = await fetchBlob(path, options);
  return parseJson(200, await blob.text());
}

// The options for a request whose response may be large, or that may wait for admission.
export const LONG_TIMEOUT = { timeoutMs: 120_000 };

export const jobPath = (id) => `v1/jobs/${encodeURIComponent(id)}`;

// Posts a form. An upload may take any time in all, but is aborted once it makes no progress for the long timeout.
export function upload(path, form, onProgress = () => {}) {
  return new Promise((resolve, reject) => {
    const request = new XMLHttpRequest();
    let timer;
    const restartTimer = () => {
      clearTimeout(timer);
      timer = setTimeout(() => request.abort(), LONG_TIMEOUT.timeoutMs);
    };
    request.upload.onprogress = (event) => {
      restartTimer();
      onProgress(event.loaded / event.total);
    };
    request.onloadend = () => {
      clearTimeout(timer);
      if (!request.status) reject(new Error("The file wasn't sent: the gateway doesn't answer, or the file can't be read."));
      else if (request.status >= 300) reject(responseError(request.status, request.responseText));
      else resolve(request);
    };
    request.open("POST", path);
    for (const header of Object.entries(headers())) request.setRequestHeader(...header);
    request.send(form);
    restartTimer();
  }).then((request) => parseJson(request.status, request.responseText));
}

export function openSocket(path, query) {
  // A browser can't set a WebSocket's headers, so the key goes in the query.
  const parameters = new URLSearchParams(hasKey() ? { ...query, api_key: key() } : query);
  const address = new URL(`${path}?${parameters}`, location.href);
  return new WebSocket(address.href.replace(/^http/, "ws"));
}
