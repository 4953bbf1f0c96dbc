// The entry point and application shell: sign-in, top bar, connection status and shortcuts.

import { dismissAction } from "./actions.js";
import {
  renderBadge,
  renderNotice,
  renderQuery,
  renderSingleLine,
  renderToast,
  renderUserText,
} from "./components.js";
import { h } from "./dom.js";
import { formatDate } from "./format.js";
import { evictUnusedQueries, getConnectionStatus, useQuery } from "./queries.js";
import { renderApp, startRenderLoop } from "./render_loop.js";
import { buildLink, buildLinkWithChanges, getRoute } from "./router.js";
import { consumeUrlToken, session, signIn, signOut, syncTokenAcrossTabs } from "./session.js";
import { renderTaskListPage } from "./task_list_page.js";
import { renderTaskPage } from "./task_page.js";

const root = document.documentElement;

function renderShell() {
  const identityQuery = session.token && useQuery(`whoami ${session.token}`, "whoami", {}, "once");
  const identity = identityQuery?.data;
  const content = identity
    ? renderCurrentPage(identity)
    : identityQuery
      ? renderQuery(identityQuery)
      : renderSignInForm();
  evictUnusedQueries();
  const connection = getConnectionStatus();
  const { task } = getRoute();
  document.title = `${identity ? (task ?? "Tasks") : "Sign in"} · atmem`;
  return [
    renderTopBar(identity, connection),
    h(
      "main.stack",
      { key: JSON.stringify([identity?.namespace, task]), tabindex: -1 },
      connection.failedQuery && renderConnectionError(connection.failedQuery),
      content,
    ),
    renderToast(),
  ];
}

/** Renders the route's page. The URL has the namespace, since task names are unique only in one. */
function renderCurrentPage(identity) {
  const { namespace } = identity;
  if (!getRoute().ns) history.replaceState(null, "", buildLinkWithChanges({ ns: namespace }));
  const { ns: requestedNamespace, task } = getRoute();
  if (requestedNamespace === namespace)
    return task ? renderTaskPage(identity) : renderTaskListPage();
  return renderNotice(
    "warning",
    "This link is for another namespace.",
    ["Sign in with a token for ", h("code", null, renderUserText(requestedNamespace)), ", or see "],
    h("a", { href: buildLink({ ns: namespace }) }, "the tasks in ", renderUserText(namespace)),
    ".",
  );
}

function renderSignInForm() {
  const onsubmit = (event) => {
    event.preventDefault();
    signIn(new FormData(event.target).get("token"));
    renderApp();
  };
  const inputProps = {
    type: "password",
    name: "token",
    required: true,
    autofocus: true,
    autocomplete: "off",
  };
  return h(
    "form.card.stack.sign-in",
    { onsubmit },
    h("h1", null, "Sign in"),
    h(
      "p.muted",
      null,
      ["Open the link that ", h("code", null, "atmem-sdk serve"), " printed, "],
      ["or paste a token from ", h("code", null, "atmem-sdk tokens create"), "."],
    ),
    session.errorMessage && renderNotice("error", "", session.errorMessage),
    h("label", null, "Token", h("input", inputProps)),
    h("button.primary", null, "Sign in"),
  );
}

function renderTopBar(identity, { failedQuery, isSlow }) {
  const [variant, connectionLabel] = failedQuery
    ? ["error", "Offline"]
    : isSlow
      ? ["warning", "Waiting"]
      : ["live", "Live"];
  const homeLink = buildLink({ ns: identity?.namespace });
  return h(
    "header.top-bar",
    null,
    h(
      "div.row.space-between",
      null,
      h(
        "div.row",
        null,
        h(
          "a.brand",
          { href: homeLink },
          h("img", { src: "icon.svg", alt: "", width: 24, height: 24 }),
          "atmem",
        ),
        identity &&
          h(
            "span.muted",
            { title: "Namespace" },
            renderSingleLine("/ ", renderUserText(identity.namespace)),
          ),
      ),
      h(
        "div.row",
        null,
        identity && h("span.badge.dot", { class: variant }, connectionLabel),
        identity?.read_only && renderBadge("neutral", "Read-only"),
        identity &&
          h(
            "span.desktop-only",
            { title: "Token" },
            renderSingleLine(renderUserText(identity.name)),
          ),
        h(
          "button.ghost",
          {
            onclick: toggleTheme,
            "aria-label": "Switch between light and dark",
            title: "Light or dark",
          },
          h("span.theme-icon"),
        ),
        session.token && h("button.ghost", { onclick: signOut }, "Sign out"),
      ),
    ),
  );
}

function renderConnectionError({ error, data, fetchedAtSeconds }) {
  const lastUpdate = data && `This page is as of ${formatDate(fetchedAtSeconds)}. `;
  return h(
    "div.connection-error",
    null,
    renderNotice("error", error.message, lastUpdate, "Trying again…"),
  );
}

/** Toggles the theme. Selecting the system's theme removes the override. */
function toggleTheme() {
  const systemTheme = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  const nextTheme = (root.dataset.theme || systemTheme) === "dark" ? "light" : "dark";
  root.dataset.theme = nextTheme === systemTheme ? "" : nextTheme;
  localStorage.setItem("atmem-theme", root.dataset.theme);
}

function handleHashChange() {
  const previousMain = document.querySelector("main");
  consumeUrlToken();
  dismissAction();
  renderApp();
  if (previousMain.isConnected) return;
  scrollTo(0, 0);
  document.querySelector("main").focus({ preventScroll: true });
}

function handleKeyDown(event) {
  const isTyping = event.target.matches("input, textarea, select");
  if (isTyping || event.ctrlKey || event.metaKey || event.altKey) return;
  const rows = [...document.querySelectorAll("[data-row]")];
  const rowIndex = rows.findIndex((row) => row.closest("tr, li").contains(event.target));
  const focusTargets = {
    "/": document.querySelector("[type=search]"),
    j: rows[rowIndex + 1],
    k: rows[rowIndex - 1],
  };
  if (!focusTargets[event.key]) return;
  event.preventDefault();
  focusTargets[event.key].focus();
}

root.dataset.theme = localStorage.getItem("atmem-theme") ?? "";
consumeUrlToken();
syncTokenAcrossTabs();
startRenderLoop(renderShell);
addEventListener("hashchange", handleHashChange);
addEventListener("keydown", handleKeyDown);
