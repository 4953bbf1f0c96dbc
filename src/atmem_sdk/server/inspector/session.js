// The bearer token. It is kept in sessionStorage, and a new tab requests it from an open tab, so
// links work without persistent storage.

import { renderApp } from "./render_loop.js";
import { encodeQuery, getRoute } from "./router.js";

const STORAGE_KEY = `atmem-token ${new URL(".", location.href).pathname}`;
const channel = new BroadcastChannel(STORAGE_KEY);

export const session = { token: sessionStorage.getItem(STORAGE_KEY), errorMessage: null };

function storeToken(token, errorMessage = null) {
  Object.assign(session, { token, errorMessage });
  if (token) sessionStorage.setItem(STORAGE_KEY, token);
  else sessionStorage.removeItem(STORAGE_KEY);
}

/** Signs in with a token, or with a URL whose fragment contains one. */
export function signIn(tokenOrUrl) {
  const token = new URLSearchParams(tokenOrUrl.split("#")[1]).get("token") ?? tokenOrUrl.trim();
  if (/^[!-~]{1,512}$/.test(token)) storeToken(token);
  else storeToken(null, "That is not a token. A token is one word, without spaces.");
}

export function signOut() {
  channel.postMessage({ discardedToken: session.token });
  discardToken(session.token, null);
}

/** Signs this tab out if `token` is its current token. */
export function discardToken(token, errorMessage) {
  if (token !== session.token) return;
  storeToken(null, errorMessage);
  renderApp();
}

/** Signs in with the URL's `token` parameter, if any, and removes it from the URL. */
export function consumeUrlToken() {
  const { token, ...route } = getRoute();
  if (token === undefined) return;
  history.replaceState(null, "", `#${encodeQuery(route)}`);
  signIn(token);
}

export function syncTokenAcrossTabs() {
  channel.onmessage = ({ data }) => {
    if (data.isTokenRequest && session.token) channel.postMessage({ sharedToken: session.token });
    if (data.discardedToken) discardToken(data.discardedToken, null);
    if (data.sharedToken && !session.token && !session.errorMessage) {
      storeToken(data.sharedToken);
      renderApp();
    }
  };
  if (!session.token) channel.postMessage({ isTokenRequest: true });
}
