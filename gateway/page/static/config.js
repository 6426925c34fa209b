// What the gateway says of the fleet and of the page's key. It is loaded before any view starts.
import { fetchJson } from "./api.js";

export let config;

export async function loadConfig() {
  config = await fetchJson("v1/config");
}
