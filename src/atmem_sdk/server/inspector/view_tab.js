// The "Model's view" tab: the view text that the server renders for a run, budget and dialect.

import { renderNotice, renderQuery, renderRouteInput } from "./components.js";
import { h } from "./dom.js";
import { formatDate, formatNumber, truncateText } from "./format.js";
import { buildLinkWithChanges, getRoute, navigateTo } from "./router.js";
import { useStepsQuery } from "./timeline.js";

/** The `run` value for a run with no log entries. An empty value selects the latest run. */
const NEW_RUN = " ";
const SETTINGS_HINT =
  "The log does not store an agent's budget or dialect. If yours are not the defaults, set them above.";

export function renderViewTab(task) {
  const { budget, dialect = "delta", find, version } = getRoute();
  const stepsQuery = useStepsQuery(task, "steps", {});
  if (!stepsQuery.data) return renderQuery(stepsQuery);
  const runs = listAgentRuns(stepsQuery.data.steps);
  const selectedRun = getRoute().run ?? "";
  const run = selectedRun || (runs[0] ?? NEW_RUN);
  const parameters = { budget, dialect, find, version, run: run === NEW_RUN ? null : run };
  const runIds = [...new Set([...runs, selectedRun])].filter((id) => id.trim()).sort();
  const runOptions = [
    ["", runs.length ? `Latest run (${truncateText(runs[0], 40)})` : "Latest run"],
    ...runIds.map((id) => [id, `Run ${truncateText(id, 40)}`]),
    [NEW_RUN, "A new run"],
  ];
  return [
    h(
      "div.row.toolbar.settings",
      null,
      renderRouteSelect("As seen by", "run", selectedRun, runOptions),
      renderRouteSelect("Dialect", "dialect", dialect, [
        ["delta", "delta"],
        ["snapshot", "snapshot"],
      ]),
      h(
        "label",
        null,
        "Budget in tokens",
        renderRouteInput("budget", { inputmode: "numeric", placeholder: 1500 }),
      ),
      h(
        "label",
        null,
        "Look-up",
        renderRouteInput("find", { type: "search", placeholder: "None" }),
      ),
    ),
    renderQuery(task.useQuery("view", "view", parameters), ({ text, shown: viewId }) => [
      version && h("div.toolbar", null, renderPastVersionNotice(task, viewId)),
      h("pre.view-text", null, text),
      h("p.pager.muted", null, SETTINGS_HINT),
    ]),
  ];
}

/** Lists the runs with a model update or an attempt. Any other run gets a new run's view. */
function listAgentRuns(steps) {
  const isAgentEntry = ({ by = "caller", update }) =>
    by !== "caller" || update.start || update.claim || update.begin || update.renew;
  return steps
    .filter(({ entry }) => entry.run && isAgentEntry(entry))
    .map(({ entry }) => entry.run);
}

function renderRouteSelect(label, parameter, currentValue, options) {
  const onchange = ({ target }) => navigateTo(buildLinkWithChanges({ [parameter]: target.value }));
  const renderOption = ([value, text]) =>
    h("option", { key: value, value, selected: value === currentValue }, text);
  return h("label", null, label, h("select", { onchange }, options.map(renderOption)));
}

function renderPastVersionNotice(task, { version, at: timestampSeconds }) {
  return renderNotice(
    "claimed",
    `As it was after step ${formatNumber(version)} of ${formatNumber(task.version)},`,
    `on ${formatDate(timestampSeconds)}. `,
    h("a", { href: buildLinkWithChanges({ version: null }) }, "Show the latest"),
  );
}
