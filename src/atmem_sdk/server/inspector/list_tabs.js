// The Items and Sources tabs. The server paginates and searches, so only one page is loaded.

import { renderActionButtons } from "./actions.js";
import {
  PAGE_SIZE,
  getOffset,
  renderBadge,
  renderEmptyState,
  renderExpandableText,
  renderFilterChips,
  renderOffsetPager,
  renderQuery,
  renderSearchInput,
  renderSingleLine,
  renderTable,
  renderUserText,
  renderValue,
  sumCounts,
} from "./components.js";
import { h } from "./dom.js";
import { STAGE_LABELS, formatCount } from "./format.js";
import { getRoute } from "./router.js";
import { renderItemLink } from "./step_changes.js";

const MAX_FIELD_COLUMNS = 12;
const STAGES_HIDDEN_WHEN_EMPTY = ["backoff", "awaiting_approval", "failed"];
const SOURCE_STATUS_LABELS = { unread: "Unread", read: "Read", skipped: "Skipped" };

export function renderItemsTab(task) {
  const { q: searchText, stage } = getRoute();
  const filter = stage === "late" ? { late: true } : { stage };
  const query = task.useQuery("items", "items", {
    ...filter,
    find: searchText,
    offset: getOffset(),
    limit: PAGE_SIZE,
  });
  const lateCount = task.useQuery("late", "items", { late: true, limit: 1 }).data?.total;
  const isVisible = ([name, , count]) =>
    count || name === stage || !STAGES_HIDDEN_WHEN_EMPTY.includes(name);
  const options = buildFilterOptions(STAGE_LABELS, task.counts).filter(isVisible);
  if (lateCount || stage === "late") options.push(["late", "Finished late", lateCount]);
  return [
    h(
      "div.row.space-between.toolbar",
      null,
      renderFilterChips("stage", options),
      renderSearchInput("Search IDs and values"),
    ),
    renderQuery(query, (page) => {
      if (!page.total) {
        return renderEmptyState(
          searchText || stage ? "No item matches." : "This task has no items yet.",
        );
      }
      const hasPagedMatches = searchText && page.total > PAGE_SIZE && !query.isLoading;
      return [
        hasPagedMatches && renderExactMatch(task, searchText, page.items),
        renderItemTable(task, page.items),
        renderOffsetPager(page.items.length, page.total),
      ];
    }),
  ];
}

function buildFilterOptions(labels, counts) {
  const options = Object.entries(labels).map(([name, label]) => [name, label, counts[name]]);
  return [["", "All", sumCounts(counts)], ...options];
}

/** Links to the item with exactly this ID, which a substring search may put on a later page. */
function renderExactMatch(task, id, pageItems) {
  if (pageItems.some((item) => item.id === id)) return null;
  const { data, isLoading } = task.useQuery("exact", "item", { id });
  return (
    data && !isLoading && h("p.toolbar", null, "One item has exactly this ID: ", renderItemLink(id))
  );
}

function renderItemTable(task, items) {
  const fields = task.schema.fields.slice(0, MAX_FIELD_COLUMNS);
  const hiddenFieldCount = task.schema.fields.length - fields.length;
  const hasActions = !task.identity.read_only;
  const hasReasons = items.some((item) => item.reason);
  const hasErrors = items.some((item) => item.error);
  const hasResults = items.some((item) => item.result !== null);
  const renderCell = (...content) => h("td", null, renderSingleLine(...content));
  const renderMutedCell = (text) =>
    h("td.muted", null, renderSingleLine(text && renderUserText(text)));
  const renderRow = (item) =>
    h(
      "tr",
      { key: item.id },
      h("th", { scope: "row" }, renderSingleLine(renderItemLink(item.id, { "data-row": true }))),
      renderCell(renderBadge(item.stage), item.late && [" ", renderBadge("warning", "Late")]),
      fields.map((field) => renderCell(renderValue(item.values.get(field)))),
      hiddenFieldCount > 0 && h("td.muted", null, "…"),
      hasReasons && renderMutedCell(item.reason),
      hasResults && renderCell(renderValue(item.result ?? undefined)),
      hasErrors && renderMutedCell(item.error),
      hasActions && h("td", null, h("div.row", null, renderActionButtons(task, item, "small"))),
    );
  const headings = [
    "ID",
    "Stage",
    ...fields.map((field) => renderSingleLine(renderUserText(field))),
    hiddenFieldCount > 0 && formatCount(hiddenFieldCount, "more field"),
    hasReasons && "Reason",
    hasResults && "Result",
    hasErrors && "Error",
    hasActions && h("span.visually-hidden", null, "Actions"),
  ];
  const classes = hasActions ? "items.has-actions" : "items";
  return renderTable(classes, headings.filter(Boolean), items.map(renderRow));
}

export function renderSourcesTab(task) {
  const { q: searchText, status } = getRoute();
  const query = task.useQuery("sources", "sources", {
    status,
    find: searchText,
    offset: getOffset(),
    limit: PAGE_SIZE,
  });
  const renderRow = ({ id, status, reason }) =>
    h(
      "tr",
      { key: id },
      h("th", { scope: "row" }, renderUserText(id, 512)),
      h("td", null, renderBadge(status, SOURCE_STATUS_LABELS[status])),
      h("td.muted", null, reason && renderExpandableText(`source ${id}`, reason, 200)),
    );
  return [
    h(
      "div.row.space-between.toolbar",
      null,
      renderFilterChips("status", buildFilterOptions(SOURCE_STATUS_LABELS, task.sources)),
      renderSearchInput("Search sources"),
    ),
    renderQuery(query, (page) => {
      if (!page.total) {
        return renderEmptyState(
          searchText || status ? "No source matches." : "This task has no sources.",
        );
      }
      return [
        renderTable("sources", ["Source", "Status", "Reason"], page.sources.map(renderRow)),
        renderOffsetPager(page.sources.length, page.total),
      ];
    }),
  ];
}
