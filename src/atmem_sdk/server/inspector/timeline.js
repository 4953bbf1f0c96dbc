// The Timeline tab: log entries, newest first, each with its author and time.

import { getJson } from "./api.js";
import {
  PAGE_SIZE,
  renderEmptyState,
  renderPager,
  renderQuery,
  renderSearchInput,
  renderUserText,
} from "./components.js";
import { h } from "./dom.js";
import { formatDate, formatNumber } from "./format.js";
import { useCustomQuery } from "./queries.js";
import { buildLink, getRoute } from "./router.js";
import { renderChanges } from "./step_changes.js";

const MAX_LIST_LENGTH = 5;
/** The newer page's cursor for each page, because the server only paginates in one direction. */
const newerCursors = new Map();

export function renderTimelineTab(task) {
  const { of: itemId, before } = getRoute();
  const query = useStepsQuery(task, "steps", { item: itemId, before });
  const getPageKey = (cursor) => JSON.stringify([task.uid, itemId, String(cursor)]);
  return [
    h(
      "div.row.space-between.toolbar",
      null,
      h("span.muted", null, "Select a step's number to see the model's view after that step."),
      renderSearchInput("Filter by item ID", "of"),
    ),
    renderQuery(query, ({ steps, next }) => {
      if (next && !query.isLoading) newerCursors.set(getPageKey(next), { before });
      if (!steps.length)
        return renderEmptyState(itemId ? "No steps refer to that ID." : "No steps.");
      const [first, last] = [steps[0], steps.at(-1)].map(({ entry }) =>
        formatNumber(entry.version),
      );
      return [
        renderStepList(task, steps),
        renderPager(`Steps ${first} to ${last} of ${formatNumber(task.version)}`, [
          ["Newest", before && { before: null }],
          ["Newer", newerCursors.get(getPageKey(before))],
          ["Older", next && { before: next }],
        ]),
      ];
    }),
  ];
}

/** Declares a query for a page of steps. The log is append-only, so it fetches only new entries. */
export function useStepsQuery(task, name, { item, before }) {
  const endVersion = Math.min(task.version + 1, Number.parseInt(before) || Infinity);
  const fetchPage = async (signal, cachedPage) => {
    const after = cachedPage && cachedPage.endVersion - 1;
    const filter = { ...task.taskParameters, item, after, order: "newest", clip: MAX_LIST_LENGTH };
    let [steps, next] = [[], endVersion];
    // With an item filter, one request scans a limited number of entries.
    do {
      const limit = PAGE_SIZE - steps.length;
      const page = await getJson("task/history", { ...filter, before: next, limit }, signal);
      [steps, next] = [[...steps, ...page.steps], page.next];
    } while (item && next && steps.length < PAGE_SIZE);
    if (cachedPage && !next) [steps, next] = [[...steps, ...cachedPage.steps], cachedPage.next];
    if (steps.length > PAGE_SIZE) next = steps[PAGE_SIZE - 1].entry.version;
    return { endVersion, steps: steps.slice(0, PAGE_SIZE), next };
  };
  return useCustomQuery(`${task.uid} ${name}`, [item, before], endVersion, fetchPage);
}

export function renderStepList(task, steps, currentItemId) {
  const hasToolSteps = task.tools.some((tool) => tool.step);
  const renderStep = (step) => {
    const { version, at: timestampSeconds, run } = step.entry;
    const href = buildLink({ task: task.name, tab: "view", version, run });
    const label = `The model's view after step ${version}`;
    const linkProps = { href, title: label, "aria-label": label, "data-row": !currentItemId };
    const datetime = new Date(timestampSeconds * 1000).toISOString();
    return h(
      "li",
      { key: version },
      h("div", null, h("a.muted", linkProps, `#${version}`)),
      h("div", null, renderChanges(step, currentItemId, hasToolSteps)),
      h(
        "div.step-author",
        null,
        renderAuthor(step.entry),
        h("time.muted", { datetime }, formatDate(timestampSeconds)),
      ),
    );
  };
  return h("ol.steps", null, steps.map(renderStep));
}

function renderAuthor({ by = "caller", actor, run }) {
  const role = by === "caller" ? "Caller" : "Model";
  const name = !actor ? role : by === "caller" ? actor : `Model, through ${actor}`;
  return h(
    "div",
    null,
    h("strong", null, renderUserText(name)),
    run && h("span.muted", null, " in run ", h("code", null, renderUserText(run, 24))),
  );
}
