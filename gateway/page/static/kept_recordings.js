// The browser's copies of uploaded recordings. The fleet deletes its own copy, so only these can be played later.
import { config } from "./config.js";

const MAX_AGE_MS = 7 * 24 * 3600 * 1000;
const MAX_BYTES = 2 * 2 ** 30;
// This tab's files, by job id. They can be played even if the browser doesn't store them.
const inMemory = new Map();

const keyOf = (jobId) => JSON.stringify([config.key, jobId]);

function openDatabase() {
  return new Promise((resolve, reject) => {
    const opening = indexedDB.open("speechfleet");
    opening.onupgradeneeded = () => opening.result.createObjectStore("recordings", { keyPath: "key" });
    opening.onsuccess = () => resolve(opening.result);
    opening.onerror = () => reject(opening.error);
  });
}

// Gives the result of the request that `use` makes. A browser may refuse to store anything, which gives undefined.
async function inStore(use) {
  try {
    const database = await openDatabase();
    const transaction = database.transaction("recordings", "readwrite");
    const request = use(transaction.objectStore("recordings"));
    database.close();
    return await new Promise((resolve, reject) => {
      transaction.oncomplete = () => resolve(request.result);
      transaction.onabort = () => reject(transaction.error);
    });
  } catch (error) {
    console.warn("The browser's storage can't be used.", error);
  }
}

// A recording whose transcript is redacted has personal data, so it is never written to the browser's storage.
export async function keepRecording(jobId, file, { isSensitive }) {
  inMemory.set(jobId, file);
  if (isSensitive || file.size > MAX_BYTES) return;
  await inStore((store) => store.put({ key: keyOf(jobId), file, keptAt: Date.now() }));
  await dropOldRecordings();
}

export async function findRecording(jobId) {
  return inMemory.get(jobId) ?? (await inStore((store) => store.get(keyOf(jobId))))?.file;
}

export async function dropRecording(jobId) {
  inMemory.delete(jobId);
  await inStore((store) => store.delete(keyOf(jobId)));
}

export const dropAllRecordings = () => inStore((store) => store.clear());

export async function dropOldRecordings() {
  const kept = (await inStore((store) => store.getAll())) ?? [];
  let bytes = 0;
  for (const { key, file, keptAt } of kept.toSorted((one, other) => other.keptAt - one.keptAt)) {
    bytes += file.size;
    if (bytes > MAX_BYTES || keptAt < Date.now() - MAX_AGE_MS) await inStore((store) => store.delete(key));
  }
}
