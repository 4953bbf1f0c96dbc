// The drawer that shows one item: its status, values and history.

import { renderActionButtons } from "./actions.js";
import {
  renderBadge,
  renderFieldList,
  renderNotice,
  renderQuery,
  renderToast,
  renderUserText,
} from "./components.js";
import { h } from "./dom.js";
import { renderApproval, renderError, renderResults } from "./execution.js";
import { renderItemStatus } from "./item_status.js";
import { buildLink, buildLinkWithChanges, navigateTo } from "./router.js";
import { renderStepList, useStepsQuery } from "./timeline.js";

const LATE_FINISH_MESSAGE =
  "A slow worker finished it after it had been reissued or skipped, so it may have been handled twice.";

export function renderItemDrawer(task, id) {
  const closeDrawer = () => navigateTo(buildLinkWithChanges({ item: null }));
  const onclick = ({ target, currentTarget: drawer, clientX }) => {
    const isBackdropClick = target === drawer && clientX < drawer.getBoundingClientRect().left;
    if (isBackdropClick && getSelection().isCollapsed) closeDrawer();
  };
  const itemQuery = task.useQuery(`item ${id}`, "item", { id });
  const stepsQuery = useStepsQuery(task, `steps of ${id}`, { item: id });
  return h(
    "dialog.drawer",
    { key: `item ${id}`, "aria-labelledby": "item-name", oncancel: closeDrawer, onclick },
    h(
      "div.stack",
      null,
      h(
        "header.row.space-between",
        null,
        h("h2", { id: "item-name" }, h("span.muted", null, "Item "), renderUserText(id, 512)),
        h("button.small", { onclick: closeDrawer }, "Close"),
      ),
      task.queryError && renderNotice("error", task.queryError.message, "This may be out of date."),
      renderQuery(itemQuery, (item) => renderItemDetails(task, item, stepsQuery)),
    ),
    renderToast(),
  );
}

function renderItemDetails(task, item, stepsQuery) {
  return h(
    "div.stack",
    null,
    h(
      "div.row.space-between",
      null,
      renderBadge(item.stage),
      h("div.row", null, renderActionButtons(task, item)),
    ),
    renderItemStatus(task, item),
    item.late && renderNotice("warning", "Finished late.", LATE_FINISH_MESSAGE),
    renderError(item),
    renderApproval(item),
    renderResults(item),
    h("h3", null, "Values"),
    renderFieldList(`values ${item.id}`, item.values),
    h("h3", null, "History"),
    h(
      "div.card",
      null,
      renderQuery(stepsQuery, (page) => renderItemHistory(task, item.id, page)),
    ),
  );
}

function renderItemHistory(task, id, { steps, next }) {
  const olderLink = buildLink({ task: task.name, tab: "timeline", of: id, before: next });
  return [
    renderStepList(task, steps, id),
    next && h("p.pager", null, h("a", { href: olderLink }, "Older steps")),
  ];
}
