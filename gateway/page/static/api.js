// Requests to the gateway. Every request has a timeout, and fails with a message that the page can show as it is.
import { plainMessage } from "./messages.js";

const READ_TIMEOUT_MS = 5000;
// For a request that changes something, may wait for admission, or has a large response.
export const LONG_TIMEOUT_MS = 120_000;

const key = () => sessionStorage.getItem("key") ?? "";
export const hasKey = () => Boolean(key());
export const storeKey = (given) => sessionStorage.setItem("key", given);

export const jobPath = (id) => `v1/jobs/${encodeURIComponent(id)}`;
export const outageError = (message) => Object.assign(new Error(message), { isOutage: true });

function authorization() {
  // A header's value is Latin-1 without control codes, so the key goes as UTF-8 bytes, with "?" for a control code.
  const bytes = new TextEncoder().encode(key()).map((byte) => (byte < 32 || byte === 127 ? 63 : byte));
  return `Bearer ${String.fromCharCode(...bytes)}`;
}

function keyMessage() {
  if (!hasKey()) return "This gateway needs a key.";
  const hint = /[^ -~]/.test(key()) ? " It has a character that keys seldom do, such as a curly quote." : "";
  return `That key is wrong.${hint}`;
}

function responseError(status, text) {
  if (status === 401) return Object.assign(new Error(keyMessage()), { status });
  try {
    const { error } = JSON.parse(text);
    return Object.assign(new Error(plainMessage(error)), { status, isOutage: error.code === "unreachable" });
  } catch {
    // A body that isn't the gateway's JSON is a proxy's error page.
    return outageError(`The gateway doesn't answer: something in front of it gave status ${status}.`);
  }
}

// A transfer may take any time in all, but is aborted once it makes no progress for `timeoutMs`.
// This uses XMLHttpRequest, since fetch doesn't report an upload's progress.
function send(method, path, body, { timeoutMs, onProgress, signal }) {
  return new Promise((resolve) => {
    const request = Object.assign(new XMLHttpRequest(), { responseType: "blob" });
    let timer;
    const restartTimer = () => {
      clearTimeout(timer);
      timer = setTimeout(() => request.abort(), timeoutMs);
    };
    (body ? request.upload : request).onprogress = (event) => {
      restartTimer();
      if (event.total) onProgress?.(event.loaded / event.total);
    };
    request.onloadend = () => {
      clearTimeout(timer);
      resolve(request);
    };
    signal?.addEventListener("abort", () => request.abort());
    request.open(method, path);
    if (hasKey()) request.setRequestHeader("Authorization", authorization());
    request.send(body);
    restartTimer();
  });
}

export async function fetchBlob(path, { json, form, method = json || form ? "POST" : "GET", ...options } = {}) {
  options.signal?.throwIfAborted();
  const timeoutMs = method === "GET" ? READ_TIMEOUT_MS : LONG_TIMEOUT_MS;
  const { status, response } = await send(method, path, form ?? JSON.stringify(json), { timeoutMs, ...options });
  options.signal?.throwIfAborted();
  if (!status && form) throw outageError("The file wasn't sent: the gateway didn't answer, or the file can't be read.");
  if (!status) throw outageError("The gateway doesn't answer.");
  if (status >= 300) throw responseError(status, await response.text());
  return response;
}

export async function fetchJson(path, options) {
  const text = await (await fetchBlob(path, options)).text();
  try {
    return JSON.parse(text);
  } catch {
    throw responseError(200, text);
  }
}

// A job's record without its result. This request doesn't count toward a key's quota.
export const fetchRecord = (id) => fetchJson(`${jobPath(id)}?result=false`);

export function openSocket(path, query) {
  // A browser can't set a WebSocket's headers, so the key goes in the query.
  const parameters = new URLSearchParams(hasKey() ? { ...query, api_key: key() } : query);
  const address = new URL(`${path}?${parameters}`, location.href);
  return new WebSocket(address.href.replace(/^http/, "ws"));
}
