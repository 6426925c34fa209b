// Signing in with a key, and signing out, which erases all that the browser has kept.
import { hasKey, storeKey } from "./api.js";
import { config } from "./config.js";
import { onClick, onSubmit } from "./controls.js";
import { byId } from "./dom.js";
import { dropAllRecordings } from "./kept_recordings.js";
import { eraseTabStorage } from "./tab_storage.js";

// A tab that signs out posts its key's name here, so that the other tabs of that key sign out too.
const signOuts = new BroadcastChannel("sign-out");

// `confirmSignOut` may ask the user, and returns whether to go on.
export function start(confirmSignOut) {
  onSubmit(byId("login"), () => {
    storeKey(byId("key").value.trim());
    location.reload();
  });
  byId("sign-out").hidden = !hasKey();
  onClick(byId("sign-out"), async () => {
    if (!confirmSignOut()) return;
    signOuts.postMessage(config?.key);
    await signOut();
  });
  signOuts.onmessage = (event) => {
    if (config && event.data === config.key) signOut();
  };
}

export function askForKey(reason) {
  byId("login-reason").textContent = reason;
  byId("login").hidden = false;
  byId("key").focus();
}

async function signOut() {
  document.body.hidden = true;
  eraseTabStorage();
  await dropAllRecordings();
  // No view may ask to stay, since the key is gone.
  addEventListener("beforeunload", (event) => event.stopImmediatePropagation(), { capture: true });
  location.reload();
}
