// The page's entry point: asks for a key if one is needed, shows the view that the URL's hash names, and refreshes it.
import { fetchJson, hasKey, storeKey } from "./page/api.js";
import * as dictate from "./page/dictate.js";
import { byId } from "./page/dom.js";
import * as fleet from "./page/fleet.js";
import * as jobs from "./page/jobs.js";
import * as api from "./page/api_docs.js";
import * as speak from "./page/speak.js";
import * as transcribe from "./page/transcribe.js";
import * as usage from "./page/usage.js";
import * as voices from "./page/voices.js";
import { dateTime } from "./page/formatting.js";

// A view is a module that may export `start(config)`, called once, `open()`, called whenever the view is shown,
// and `refresh()`, called every second while it is shown. Its element in index.html has the id `NAME-view`.
const views = { transcribe, speak, dictate, voices, jobs, fleet, usage, api };
const REFRESH_INTERVAL_MS = 1000;
let config, answeredAt;

const currentView = () => (Object.hasOwn(views, location.hash.slice(1)) ? location.hash.slice(1) : "transcribe");

function showView() {
  if (!config) return;
  for (const name of ["fleet", ...Object.keys(views)]) byId(`${name}-view`).hidden = name !== currentView();
  for (const link of document.querySelectorAll("nav a")) link.ariaCurrent = link.hash === `#${currentView()}` ? "page" : null;
  views[currentView()].open?.();
}

async function start() {
  config = await fetchJson("v1/config");
  if (config.is_admin) {
    const address = config.flower_url ?? `http://${location.hostname}:${config.flower_port}`;
    Object.assign(byId("flower"), { href: address, hidden: false });
  } else {
    delete views.fleet;
    document.querySelector("nav a[href='#fleet']").remove();
    byId("summary").textContent = `Team ${config.key}`;
  }
  for (const view of Object.values(views)) view.start?.(config);
  document.querySelector("nav").hidden = false;
  showView();
}

function askForKey(reason) {
  byId("login-reason").textContent = reason;
  byId("login").hidden = false;
}

function showProblem(message) {
  const since = answeredAt ? ` What you see is from ${dateTime(answeredAt)}.` : "";
  Object.assign(byId("notice"), { hidden: !message, textContent: message ? message + since : "" });
  document.body.classList.toggle("stale", Boolean(message));
}

async function refreshLoop() {
  try {
    if (!config) await start();
    if (!document.hidden) {
      // A team's page checks its connection with /readyz, which doesn't count against the key's rate limit.
      await (config.is_admin ? fleet.poll() : fetchJson("readyz"));
      await views[currentView()].refresh?.();
      answeredAt = Date.now() / 1000;
      showProblem("");
    }
  } catch (error) {
    fleet.markStale();
    if (error.status === 401) {
      askForKey(error.message);
      showProblem(config ? error.message : "");
      return;
    }
    showProblem(error.message);
  }
  setTimeout(refreshLoop, REFRESH_INTERVAL_MS);
}

byId("login").addEventListener("submit", (event) => {
  event.preventDefault();
  storeKey(byId("key").value.trim());
  location.reload();
});
byId("change-key").hidden = !hasKey();
byId("change-key").addEventListener("click", () => {
  askForKey("");
  byId("key").focus();
});
addEventListener("hashchange", showView);
refreshLoop();
