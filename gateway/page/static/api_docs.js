// The API view: lists the routes of the OpenAPI document. Fetching that needs the key, so a plain link would fail.
import { fetchJson } from "./api.js";
import { byId, make } from "./dom.js";

export function start() {
  byId("base-url").textContent = new URL("v1", location.href).href;
}

// The document never changes while the gateway runs, so it is fetched only until that has worked.
export async function refresh() {
  if (byId("openapi").href) return;
  const api = await fetchJson("openapi.json");
  const routes = Object.entries(api.paths).flatMap(([path, methods]) =>
    Object.entries(methods).map(([method, route]) => routeRow(`${method.toUpperCase()} ${path}`, route)),
  );
  byId("routes").replaceChildren(...routes);
  byId("openapi").href = URL.createObjectURL(new Blob([JSON.stringify(api, null, 2)]));
}

function routeRow(name, route) {
  const bodies = Object.values(route.requestBody?.content ?? {}).flatMap(({ schema }) =>
    Object.keys(schema.properties ?? {}),
  );
  const fields = [...new Set([...(route.parameters ?? []).map((each) => each.name), ...bodies])].join(", ");
  // A description has its code between backticks, so that is every second piece.
  const pieces = (route.description ?? route.summary)
    .split("`")
    .map((piece, index) => (index % 2 ? make("code", piece) : piece));
  return make(
    "li",
    make("div", make("strong", make("code", name)), make("p", ...pieces), fields && make("p.faint", fields)),
  );
}
