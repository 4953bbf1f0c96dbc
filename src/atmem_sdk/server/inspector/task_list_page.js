// The page that lists a namespace's tasks with their progress.

import {
  PAGE_SIZE,
  formatUnfinishedCounts,
  renderBadge,
  renderEmptyState,
  renderPager,
  renderPhaseBadge,
  renderProgressBar,
  renderQuery,
  renderSearchInput,
  renderSingleLine,
  renderTimeAgo,
  renderUserText,
  sumCounts,
} from "./components.js";
import { h } from "./dom.js";
import { STAGE_LABELS, formatCount, formatNumber } from "./format.js";
import { useQuery } from "./queries.js";
import { buildLink, getRoute } from "./router.js";

const NO_TASKS_MESSAGE =
  "This namespace has no tasks yet. They appear here as soon as they are created.";
/** The previous page's cursor for each page, because the server only paginates forwards. */
const previousCursors = new Map();

export function renderTaskListPage() {
  const { q: searchText, after } = getRoute();
  const query = useQuery("tasks", "tasks", { containing: searchText, after, limit: PAGE_SIZE });
  const getPageKey = (cursor) => JSON.stringify([searchText, cursor]);
  return [
    h("h1", null, "Tasks"),
    h(
      "section.card",
      null,
      h("div.row.toolbar", null, renderSearchInput("Search tasks by name")),
      renderQuery(query, ({ tasks, next }) => {
        if (next && !query.isLoading) previousCursors.set(getPageKey(next), { after });
        if (!tasks.length && !after) {
          return renderEmptyState(searchText ? "No task name matches." : NO_TASKS_MESSAGE);
        }
        return [
          h("ul.tasks", null, tasks.map(renderTaskRow)),
          renderPager(formatCount(tasks.length, "task") + (after || next ? " on this page" : ""), [
            ["First", after && { after: null }],
            ["Previous", previousCursors.get(getPageKey(after))],
            ["Next", next && { after: next }],
          ]),
        ];
      }),
    ),
  ];
}

function renderTaskRow({ name, updated, progress, error }) {
  const renderStageLink = (stage) =>
    progress?.counts[stage] > 0 &&
    h(
      "a.badge",
      { class: stage, href: buildLink({ task: name, stage }) },
      `${formatNumber(progress.counts[stage])} ${STAGE_LABELS[stage].toLowerCase()}`,
    );
  const linkProps = { href: buildLink({ task: name }), "data-row": true };
  return h(
    "li",
    { key: name },
    h(
      "div",
      null,
      renderSingleLine(h("a.name", linkProps, renderUserText(name, 512))),
      progress?.goal && h("span.truncate.muted", null, renderUserText(progress.goal)),
    ),
    progress
      ? renderProgressSummary(progress.counts)
      : h("p.muted", null, renderUserText(error, 300)),
    h(
      "div.row",
      null,
      progress ? renderPhaseBadge(progress) : renderBadge("error", "Unreadable"),
      ["in_doubt", "awaiting_approval", "failed"].map(renderStageLink),
    ),
    renderTimeAgo(updated, Date.now() / 1000),
  );
}

function renderProgressSummary(counts) {
  const totalCount = sumCounts(counts);
  const ratio = `${formatNumber(counts.finished)} of ${formatNumber(totalCount)}`;
  const summary = totalCount ? `${ratio} finished${formatUnfinishedCounts(counts)}` : "No items";
  return h("div.stack.compact", null, renderProgressBar(counts), h("span.muted", null, summary));
}
