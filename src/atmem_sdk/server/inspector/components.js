// Components that several pages share.

import { h } from "./dom.js";
import {
  OUTCOME_BADGES,
  STAGE_LABELS,
  formatDate,
  formatNumber,
  formatRelativeTime,
  truncateText,
} from "./format.js";
import { formatJson } from "./json.js";
import { getToastMessage, renderApp } from "./render_loop.js";
import { buildLinkWithChanges, getRoute, navigateTo } from "./router.js";

export const PAGE_SIZE = 50;
const DEBOUNCE_MS = 200;
const CONTROL_CHARACTERS = /(?![\t\n\r])[\p{Cc}\u202a-\u202e\u2066-\u2069]/gu;
const PROGRESS_BAR_ORDER = [
  "finished",
  "skipped",
  "failed",
  "in_doubt",
  "awaiting_approval",
  "backoff",
  "claimed",
  "remaining",
];
const expandedKeys = new Set();
const formattedJsonCache = new WeakMap();
let debounceTimer;

/** Renders untrusted text, with bidirectional isolation and visible control characters. */
export function renderUserText(text, maxLength = 200) {
  const formatCodePoint = (character) =>
    `⟨U+${character.charCodeAt(0).toString(16).toUpperCase().padStart(4, 0)}⟩`;
  return h("bdi", null, truncateText(text, maxLength).replace(CONTROL_CHARACTERS, formatCodePoint));
}

/** Renders truncated text with a button that expands it. `key` identifies its expanded state. */
export function renderExpandableText(key, text, maxLength = 600) {
  if (text.length <= maxLength) return renderUserText(text, maxLength);
  const isExpanded = expandedKeys.has(key);
  const onclick = () => {
    if (!expandedKeys.delete(key)) expandedKeys.add(key);
    renderApp();
  };
  const label = isExpanded ? "Show less" : `Show all ${formatNumber(text.length)} characters`;
  return h(
    "span",
    null,
    renderUserText(text, isExpanded ? Infinity : maxLength),
    h("button.small.expand-toggle", { type: "button", onclick }, label),
  );
}

/** Renders a stored value. Non-strings use a monospace font, so that 7 and "7" look different. */
export function renderValue(value, { expandKey } = {}) {
  const renderText = (text) =>
    expandKey ? renderExpandableText(expandKey, text) : renderUserText(text);
  if (value === undefined) return null;
  if (typeof value === "string" && value.trim()) return renderText(value);
  if (value === null || typeof value !== "object") {
    return h(
      "span.json",
      { class: typeof value !== "boolean" && "blank" },
      renderText(formatJson(value)),
    );
  }
  if (!formattedJsonCache.has(value)) {
    formattedJsonCache.set(value, formatJson(value, expandKey ? "" : null));
  }
  return h("span.json", null, renderText(formattedJsonCache.get(value)));
}

/** Renders a Map of field names to stored values. `key` prefixes the values' expansion keys. */
export function renderFieldList(key, values) {
  const renderField = ([field, value]) =>
    h(
      "div",
      { key: field },
      h("dt", null, renderExpandableText(`field ${field}`, field)),
      h("dd", null, renderValue(value, { expandKey: JSON.stringify([key, field]) })),
    );
  if (!values.size) return h("p.muted", null, "None");
  return h("dl.card.padded.fields", null, [...values].map(renderField));
}

/** Renders a badge. `variant` is a colour class of components.css, such as a stage's name. */
export function renderBadge(variant, label = STAGE_LABELS[variant]) {
  return h("span.badge", { class: variant }, label);
}

export function renderNotice(variant, title, ...details) {
  const role = variant === "error" ? "alert" : null;
  return h("p.notice", { class: variant, role }, h("strong", null, title), " ", details);
}

/** Renders the toast. The item drawer renders a second one, because it covers the page's. */
export function renderToast() {
  return h("p.notice.toast.live", { role: "status" }, getToastMessage());
}

export function sumCounts(counts) {
  return Object.values(counts).reduce((sum, count) => sum + count, 0);
}

export function renderProgressBar(counts) {
  const stages = PROGRESS_BAR_ORDER.filter((stage) => counts[stage]);
  const label = stages
    .map((stage) => `${STAGE_LABELS[stage]} ${formatNumber(counts[stage])}`)
    .join(", ");
  return h(
    "div.progress-bar",
    { role: "img", "aria-label": label || "No items", title: label },
    stages.map((stage) => h("span", { key: stage, class: stage, flexGrow: counts[stage] })),
  );
}

export function renderPhaseBadge({ complete, outcome, phase }) {
  return complete
    ? renderBadge(...OUTCOME_BADGES[outcome])
    : renderBadge("neutral", `Phase: ${phase}`);
}

/** Formats the suffix of a finished count, such as ", 2 skipped, 1 failed". */
export function formatUnfinishedCounts(counts) {
  const stages = ["skipped", "failed"].filter((stage) => counts[stage]);
  return stages.map((stage) => `, ${formatNumber(counts[stage])} ${stage}`).join("");
}

export function renderTimeAgo(timestampSeconds, nowSeconds) {
  const label = formatRelativeTime(Math.min(timestampSeconds - nowSeconds, 0));
  return h("time.muted", { title: formatDate(timestampSeconds) }, label);
}

/** Renders an input that is bound to a route parameter. A change resets the pagination. */
export function renderRouteInput(parameter, props) {
  const commitValue = (input) => {
    const previousValue = getRoute()[parameter] ?? "";
    if (!input.isConnected || input.value === previousValue) return;
    const changes = { [parameter]: input.value, offset: null, after: null, before: null };
    navigateTo(buildLinkWithChanges(changes), { replace: Boolean(previousValue && input.value) });
  };
  const oninput = ({ target }) => {
    clearTimeout(debounceTimer);
    debounceTimer = setTimeout(commitValue, DEBOUNCE_MS, target);
  };
  const onchange = ({ target }) => commitValue(target);
  const value = getRoute()[parameter] ?? "";
  return h("input", { ...props, value, oninput, onchange, spellcheck: "false" });
}

export function renderSearchInput(label, parameter = "q") {
  return renderRouteInput(parameter, {
    type: "search",
    "aria-label": label,
    placeholder: label,
    maxlength: 512,
  });
}

/** Renders links that set a route parameter. Each option is [value, label, count]. */
export function renderFilterChips(parameter, options) {
  const renderChip = ([value, label, count]) =>
    h(
      "a",
      {
        href: buildLinkWithChanges({ [parameter]: value, offset: null }),
        class: value && `dot ${value}`,
        "aria-current": (getRoute()[parameter] ?? "") === value ? "true" : null,
      },
      label,
      count !== undefined && [" ", h("span.muted", null, formatNumber(count))],
    );
  return h("nav.row.chips", { "aria-label": `Filter by ${parameter}` }, options.map(renderChip));
}

/** Renders page links. Each page is [label, route changes]; falsy changes disable the link. */
export function renderPager(summary, pages) {
  const onclick = ({ target }) => {
    const card = target.closest(".card");
    if (card.getBoundingClientRect().top < 0) card.scrollIntoView();
  };
  const renderLink = ([label, changes]) =>
    h(
      "a.button.small",
      { href: buildLinkWithChanges(changes), "aria-disabled": !changes, onclick },
      label,
    );
  const links = pages.some(([, changes]) => changes) && pages.map(renderLink);
  return h(
    "nav.row.space-between.pager",
    { "aria-label": "Pages" },
    h("span.muted", null, summary),
    h("span.row", null, links),
  );
}

export function getOffset() {
  return Math.max(Number.parseInt(getRoute().offset) || 0, 0);
}

export function renderOffsetPager(rowCount, totalCount) {
  const [start, end] = [getOffset(), getOffset() + rowCount];
  const lastOffset = Math.max(Math.floor((totalCount - 1) / PAGE_SIZE) * PAGE_SIZE, 0);
  const previousOffset = Math.min(Math.max(start - PAGE_SIZE, 0), lastOffset);
  const range = rowCount ? `${formatNumber(start + 1)}–${formatNumber(end)}` : "None";
  return renderPager(`${range} of ${formatNumber(totalCount)}`, [
    ["First", start > 0 && { offset: null }],
    ["Previous", start > 0 && { offset: previousOffset || null }],
    ["Next", end < totalCount && { offset: end }],
    ["Last", end < totalCount && { offset: Math.max(lastOffset, end) }],
  ]);
}

export function renderEmptyState(...message) {
  return h("p.empty", null, message);
}

/** Renders a query's data with `renderData`, or else its error or loading state. */
export function renderQuery({ data, error, isLoading }, renderData) {
  const props = { class: isLoading && "busy", "aria-busy": isLoading, tabindex: -1 };
  if (data) return h("div", props, renderData(data));
  if (error && !error.isUnavailable) {
    return h("div.padded", null, renderNotice("error", "", error.message));
  }
  return renderEmptyState(error ? "Waiting for the server…" : "Loading…");
}

export function renderTable(classes, headings, rows) {
  const headerCells = headings.map((heading) => h("th", { scope: "col" }, heading));
  const header = h("thead", null, h("tr", null, headerCells));
  return h(
    "div.scroll-container",
    null,
    h(`table.${classes}`, null, header, h("tbody", null, rows)),
  );
}

export function renderSingleLine(...content) {
  return h("span.truncate", null, content);
}
