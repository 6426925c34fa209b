// The page's entry point: shows the view that the URL's hash names, refreshes it, and says when its data is old.
import { fetchJson } from "./page/api.js";
import * as api from "./page/api_docs.js";
import { config, loadConfig } from "./page/config.js";
import { clearOutageProblems, ignoreSecondClicks } from "./page/controls.js";
import * as dictate from "./page/dictate.js";
import { byId, setText } from "./page/dom.js";
import * as fleet from "./page/fleet.js";
import { dateTime } from "./page/formatting.js";
import * as jobs from "./page/jobs.js";
import { dropOldRecordings } from "./page/kept_recordings.js";
import { refreshForever, refreshNow } from "./page/polling.js";
import * as signIn from "./page/sign_in.js";
import * as speak from "./page/speak.js";
import * as transcribe from "./page/transcribe.js";
import * as usage from "./page/usage.js";
import * as voices from "./page/voices.js";

// A view is a module whose element in index.html has the id `NAME-view`. It may export:
//   start()          called once, when the config has loaded
//   open()           called whenever the view is shown
//   refresh()        called every second while it is shown. If it fails, the page marks its data as old.
//   takeFiles(files) called with files that are dropped on it. Without this, they go to Transcribe.
const views = { transcribe, speak, dictate, voices, jobs, fleet, usage, api };
let answeredAt = null;

const currentName = () => (Object.hasOwn(views, location.hash.slice(1)) ? location.hash.slice(1) : "transcribe");

function showView() {
  for (const name of Object.keys(views)) byId(`${name}-view`).hidden = name !== currentName();
  for (const link of document.querySelectorAll("nav a"))
    link.ariaCurrent = link.hash === `#${currentName()}` ? "page" : null;
  views[currentName()].open?.();
  refreshNow();
}

async function start() {
  await loadConfig();
  if (config.flower_url) Object.assign(byId("flower"), { href: config.flower_url, hidden: false });
  if (!config.is_admin) {
    delete views.fleet;
    document.querySelector("nav a[href='#fleet']").remove();
    byId("summary").textContent = `Team ${config.key}`;
  }
  for (const view of Object.values(views)) view.start?.();
  document.querySelector("nav").hidden = false;
  addEventListener("hashchange", showView);
  for (const name of ["dragover", "dragleave", "drop"]) document.addEventListener(name, onDrag);
  showView();
  dropOldRecordings();
}

// Drops are handled on the whole page, since the browser would navigate to a file that missed its place.
function onDrag(event) {
  if (!event.dataTransfer.types.includes("Files")) return;
  const input = event.target.closest?.("label")?.querySelector("input[type=file]");
  const { files } = event.dataTransfer;
  event.preventDefault();
  document.body.classList.toggle("dragging", event.type === "dragover");
  if (event.type !== "drop" || !files.length) return;
  if (input) {
    input.files = files;
    input.dispatchEvent(new Event("change"));
    return;
  }
  if (!views[currentName()].takeFiles) location.hash = "transcribe";
  views[currentName()].takeFiles(files);
}

function showNotice(error) {
  const wasStale = document.body.classList.contains("stale");
  const shownAt = error?.answeredAt === undefined ? answeredAt : error.answeredAt;
  const since = shownAt ? ` What you see is from ${dateTime(shownAt / 1000)}.` : "";
  setText(byId("notice"), error ? error.message + since : "");
  document.body.classList.toggle("stale", Boolean(error));
  if (wasStale && !error) clearOutageProblems();
}

async function refresh() {
  try {
    if (!config) await start();
    if (document.hidden) return true;
    // A team's page checks its connection with /readyz, which doesn't count toward the key's quota.
    await (config.is_admin ? fleet.poll() : fetchJson("readyz"));
    await views[currentName()].refresh?.();
    answeredAt = Date.now();
    showNotice(null);
  } catch (error) {
    const needsKey = error.status === 401;
    if (needsKey) signIn.askForKey(error.message);
    if (config || !needsKey) showNotice(error);
    return !needsKey;
  }
  return true;
}

ignoreSecondClicks();
signIn.start(() => !dictate.hasText() || confirm("Signing out erases the dictated text. Sign out?"));
refreshForever(refresh);
