// The API's documentation, from its OpenAPI document. That needs the key, so a plain link would not do.
import { ask } from "./api.js";
import { fill, make, part, reporting } from "./dom.js";

export const open = () =>
  reporting(part("api-view"), async () => {
    const api = await ask("openapi.json");
    part("base-url").textContent = new URL("v1", location.href).href;
    part("openapi").href ||= URL.createObjectURL(new Blob([JSON.stringify(api, null, 2)]));
    const routes = Object.entries(api.paths).flatMap(([path, methods]) =>
      Object.entries(methods).map(([method, route]) => [`${method.toUpperCase()} ${path}`, route]),
    );
    fill(part("routes"), routes.map(([name, route]) => [name, item(name, route)]), "");
  });

function item(name, route) {
  const bodies = Object.values(route.requestBody?.content ?? {}).flatMap(({ schema }) => Object.keys(schema.properties ?? {}));
  const fields = [...new Set([...(route.parameters ?? []).map((each) => each.name), ...bodies])].join(", ");
  const about = [make("p", "", route.description ?? route.summary), fields && make("p", "faint", fields)];
  return make("li", "", make("div", "", make("strong", "", make("code", "", name)), ...about));
}
