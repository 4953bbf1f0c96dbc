// Routing by URL fragment. A fragment can be shared, can contain any task name, and is independent
// of the path at which the page is served.

import { renderApp } from "./render_loop.js";

export function getRoute() {
  return Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
}

/** Encodes `parameters` as a query string, omitting empty values. */
export function encodeQuery(parameters) {
  const entries = Object.entries(parameters).filter(([, value]) => (value ?? "") !== "");
  return new URLSearchParams(entries).toString();
}

/** Builds a link to `route` in the current namespace. */
export function buildLink(route) {
  return `#${encodeQuery({ ns: getRoute().ns, ...route })}`;
}

/** Builds a link to the current route with some parameters replaced. */
export function buildLinkWithChanges(changes) {
  return buildLink({ ...getRoute(), ...changes });
}

export function navigateTo(link, { replace = false } = {}) {
  history[replace ? "replaceState" : "pushState"](null, "", link);
  renderApp();
}
