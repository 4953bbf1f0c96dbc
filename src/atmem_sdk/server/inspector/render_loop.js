// The render loop. The page is a function of the route and the query results, and is rendered
// again when either changes.

import { patchRoot } from "./dom.js";

const RENDER_INTERVAL_MS = 500;
const TOAST_DURATION_MS = 6000;
let renderRoot = () => [];
let toast = { message: "", expiresAt: 0 };

export function startRenderLoop(rootComponent) {
  renderRoot = rootComponent;
  renderApp();
  setInterval(renderInBackground, RENDER_INTERVAL_MS);
  document.addEventListener("visibilitychange", renderInBackground);
}

/** Renders the page after a user action. */
export function renderApp({ keepSelection = false } = {}) {
  patchRoot(document.getElementById("app"), renderRoot(), { keepSelection });
}

/** Renders the page after a timer or a response. A hidden tab is skipped, so it does not poll. */
export function renderInBackground() {
  if (!document.hidden) renderApp({ keepSelection: true });
}

export function showToast(message) {
  toast = { message, expiresAt: performance.now() + TOAST_DURATION_MS };
}

export function getToastMessage() {
  return performance.now() < toast.expiresAt ? toast.message : "";
}
