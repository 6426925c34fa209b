// The API view: lists the routes of the OpenAPI document. Fetching the document needs the key, so a plain link would fail.
import { fetchJson } from "./api.js";
import { byId, make, showingErrors, syncList } from "./dom.js";

export const open = () =>
  showingErrors(byId("api-view"), async () => {
    const api = await fetchJson("openapi.json");
    byId("base-url").textContent = new URL("v1", location.href).href;
    byId("openapi").href ||= URL.createObjectURL(new Blob([JSON.stringify(api, null, 2)]));
    const routes = Object.entries(api.paths).flatMap(([path, methods]) =>
      Object.entries(methods).map(([method, route]) => [`${method.toUpperCase()} ${path}`, route]),
    );
    syncList(byId("routes"), routes.map(([name, route]) => [name, item(name, route)]), "");
  });

function item(name, route) {
  const bodies = Object.values(route.requestBody?.content ?? {}).flatMap(({ schema }) => Object.keys(schema.properties ?? {}));
  const fields = [...new Set([...(route.parameters ?? []).map((each) => each.name), ...bodies])].join(", ");
  const about = [make("p", "", route.description ?? route.summary), fields && make("p", "faint", fields)];
  return make("li", "", make("div", "", make("strong", "", make("code", "", name)), ...about));
}
