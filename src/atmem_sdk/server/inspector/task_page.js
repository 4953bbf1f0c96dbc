// The page of one task: its heading, progress, constraints and tabs.

import { renderActionDialog, renderCompleteButton, renderRetryFailedButton } from "./actions.js";
import { downloadFile } from "./api.js";
import {
  formatUnfinishedCounts,
  renderExpandableText,
  renderNotice,
  renderPhaseBadge,
  renderProgressBar,
  renderQuery,
  renderUserText,
  sumCounts,
} from "./components.js";
import { h } from "./dom.js";
import { formatCount, formatNumber } from "./format.js";
import { renderItemDrawer } from "./item_drawer.js";
import { renderItemsTab, renderSourcesTab } from "./list_tabs.js";
import { useQuery } from "./queries.js";
import { renderApp } from "./render_loop.js";
import { buildLink, getRoute } from "./router.js";
import { renderTimelineTab } from "./timeline.js";
import { renderViewTab } from "./view_tab.js";

const TABS = new Map([
  ["", { label: "Items", renderTab: renderItemsTab }],
  ["sources", { label: "Sources", renderTab: renderSourcesTab }],
  ["timeline", { label: "Timeline", renderTab: renderTimelineTab }],
  ["view", { label: "Model's view", renderTab: renderViewTab }],
]);
const downloads = { activeKeys: new Set(), lastError: null };

export function renderTaskPage(identity) {
  const { task: name, item: itemId } = getRoute();
  const query = useQuery(`task ${name}`, "task", { task: name });
  const backLink = h("p", null, h("a", { href: buildLink({}) }, "← Tasks"));
  if (!query.data) {
    return [
      backLink,
      h("h1", null, renderUserText(name, 512)),
      h("div.card", null, renderQuery(query)),
    ];
  }
  const task = createTaskContext(query, identity);
  const tab = TABS.has(getRoute().tab) ? getRoute().tab : "";
  return [
    backLink,
    renderHeading(task),
    downloads.lastError?.uid === task.uid &&
      renderNotice("error", "The download failed.", downloads.lastError.message),
    h("div.overview", null, renderProgress(task), renderConstraints(task)),
    renderTabLinks(task, tab),
    h("section.card", { key: tab }, TABS.get(tab).renderTab(task)),
    itemId ? renderItemDrawer(task, itemId) : null,
    renderActionDialog(task),
  ];
}

/** Returns the task's summary, extended with a `useQuery` for the routes under /task. */
function createTaskContext({ data: summary, error }, identity) {
  const taskParameters = { task: summary.name, uid: summary.uid };
  // The expiry of a lease changes the counts but not the version.
  const revision = JSON.stringify([summary.version, summary.counts]);
  return {
    ...summary,
    taskParameters,
    identity,
    queryError: error,
    useQuery: (name, path, parameters) =>
      useQuery(
        `${summary.uid} ${name}`,
        `task/${path}`,
        { ...taskParameters, ...parameters },
        revision,
      ),
  };
}

function renderHeading(task) {
  return h(
    "div.row.heading",
    null,
    h(
      "div.stack.compact",
      null,
      h("div.row", null, h("h1", null, renderUserText(task.name, 512)), renderPhaseBadge(task)),
      task.goal && h("p.goal", null, renderExpandableText("goal", task.goal, 400)),
    ),
    renderRetryFailedButton(task),
    renderCompleteButton(task),
    renderDownloadButton(task, "csv", "Download CSV"),
    renderDownloadButton(task, "jsonl", "Download log"),
  );
}

function renderDownloadButton(task, format, label) {
  const filename = `${task.name.replace(/[^\p{L}\p{N}_-]+/gu, "_").slice(0, 60)}.${format}`;
  const downloadKey = `${task.uid} ${format}`;
  const isDownloading = downloads.activeKeys.has(downloadKey);
  const onclick = async () => {
    if (isDownloading) return;
    downloads.activeKeys.add(downloadKey);
    downloads.lastError = null;
    renderApp();
    await downloadFile(`task/export.${format}`, task.taskParameters, filename).catch((error) => {
      downloads.lastError = { uid: task.uid, message: error.message };
    });
    downloads.activeKeys.delete(downloadKey);
    renderApp({ keepSelection: true });
  };
  return h(
    "button",
    { onclick, "aria-disabled": isDownloading },
    isDownloading ? "Downloading…" : label,
  );
}

function renderProgress({ counts, schema, environment, version, tools }) {
  const renderDetail = (label, content) =>
    h("div", null, h("dt", null, label), h("dd", null, content));
  const renderList = (key, texts) => renderExpandableText(key, texts.join(", "), 200);
  return h(
    "section.card.padded.stack.compact",
    { "aria-label": "Progress" },
    h(
      "p",
      null,
      h("span.finished-count", null, formatNumber(counts.finished)),
      h("span.muted", null, ` of ${formatCount(sumCounts(counts), "item")} finished`),
      h("span.muted", null, formatUnfinishedCounts(counts)),
    ),
    renderProgressBar(counts),
    h(
      "dl.fields.task-details",
      null,
      renderDetail(
        schema.locked ? "Locked fields" : "Fields",
        schema.fields.length ? renderList("fields", schema.fields) : "None yet",
      ),
      environment &&
        renderDetail("Environment", renderExpandableText("environment", environment, 200)),
      tools.length > 0 && renderDetail("Bound tools", renderList("tools", tools.map(formatTool))),
      renderDetail("Steps", formatNumber(version)),
    ),
  );
}

function formatTool({ name, step, requires_approval: requiresApproval }) {
  const details = [step && `step ${step}`, requiresApproval && "requires approval"].filter(Boolean);
  return details.length ? `${name} (${details.join(", ")})` : name;
}

function renderConstraints(task) {
  const renderConstraint = ({ text }) => h("li", null, renderExpandableText(text, text, 300));
  const renderSection = (author, title) => {
    const constraints = task.constraints.filter(({ by }) => by === author);
    const isScrollable = constraints.length > 3;
    return h(
      "section",
      { "aria-label": title },
      h("h2", null, title, isScrollable && ` (${formatNumber(constraints.length)})`),
      constraints.length
        ? h(
            "ul.constraint-list",
            { tabindex: isScrollable ? 0 : null },
            constraints.map(renderConstraint),
          )
        : h("p.muted", null, "None"),
    );
  };
  return h(
    "div.card.padded.stack.constraints",
    null,
    renderSection("caller", "Constraints from the caller"),
    renderSection("model", "Constraints noted by the model"),
  );
}

function renderTabLinks(task, currentTab) {
  const renderLink = ([tab, { label }]) => {
    const href = buildLink({ task: task.name, tab });
    return h("a", { href, "aria-current": tab === currentTab ? "page" : null }, label);
  };
  return h("nav.tabs", { "aria-label": "Task sections" }, [...TABS].map(renderLink));
}
