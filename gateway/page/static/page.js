// Asks for a key where one is needed, shows the view that the address names, and keeps that view fresh.
import { ask, hasKey, keepKey } from "./page/api.js";
import * as dictate from "./page/dictate.js";
import { part } from "./page/dom.js";
import * as fleet from "./page/fleet.js";
import * as jobs from "./page/jobs.js";
import * as api from "./page/routes.js";
import * as speak from "./page/speak.js";
import * as transcribe from "./page/transcribe.js";
import * as usage from "./page/usage.js";
import * as voices from "./page/voices.js";
import { moment } from "./page/wording.js";

// Each may have `start(config)`, called once, `open()`, and `refresh()`, called each second while it is shown.
const views = { transcribe, speak, dictate, voices, jobs, fleet, usage, api };
const REFRESH_MS = 1000;
let config, answeredAt;

const current = () => (Object.hasOwn(views, location.hash.slice(1)) ? location.hash.slice(1) : "transcribe");

function showView() {
  if (!config) return;
  for (const name of ["fleet", ...Object.keys(views)]) part(`${name}-view`).hidden = name !== current();
  for (const link of document.querySelectorAll("nav a")) link.ariaCurrent = link.hash === `#${current()}` ? "page" : null;
  views[current()].open?.();
}

async function start() {
  config = await ask("v1/config");
  if (config.is_admin) {
    const address = config.flower_url ?? `http://${location.hostname}:${config.flower_port}`;
    Object.assign(part("flower"), { href: address, hidden: false });
  } else {
    delete views.fleet;
    document.querySelector("nav a[href='#fleet']").remove();
    part("summary").textContent = `Team ${config.key}`;
  }
  for (const view of Object.values(views)) view.start?.(config);
  document.querySelector("nav").hidden = false;
  showView();
}

function askForKey(reason) {
  part("login-reason").textContent = reason;
  part("login").hidden = false;
}

function showProblem(message) {
  const since = answeredAt ? ` What you see is from ${moment(answeredAt)}.` : "";
  Object.assign(part("notice"), { hidden: !message, textContent: message ? message + since : "" });
  document.body.classList.toggle("stale", Boolean(message));
}

async function keepFresh() {
  try {
    if (!config) await start();
    if (!document.hidden) {
      // A team's key may have a quota of requests, which this check doesn't count against.
      await (config.is_admin ? fleet.poll() : ask("readyz"));
      await views[current()].refresh?.();
      answeredAt = Date.now() / 1000;
      showProblem("");
    }
  } catch (error) {
    fleet.forget();
    if (error.status === 401) askForKey(error.message);
    showProblem(error.status === 401 && !config ? "" : error.message);
    if (error.status === 401) return;
  }
  setTimeout(keepFresh, REFRESH_MS);
}

part("login").addEventListener("submit", (event) => {
  event.preventDefault();
  keepKey(part("key").value.trim());
  location.reload();
});
part("change-key").hidden = !hasKey();
part("change-key").addEventListener("click", () => {
  askForKey("");
  part("key").focus();
});
addEventListener("hashchange", showView);
keepFresh();
