// The output of an item's attempts: its error, result, step results and approval request.

import {
  renderExpandableText,
  renderFieldList,
  renderNotice,
  renderUserText,
  renderValue,
} from "./components.js";
import { h } from "./dom.js";
import { formatCount } from "./format.js";

export function renderError({ id, stage, error, failure_count: failureCount }) {
  if (error === null) return null;
  const title = stage === "failed" ? "Failed" : "Last error";
  const suffix = failureCount ? `, after ${formatCount(failureCount, "unsuccessful attempt")}` : "";
  const variant = stage === "failed" ? "failed" : "neutral";
  return renderNotice(variant, `${title}${suffix}:`, renderExpandableText(`error ${id}`, error));
}

export function renderApproval({ id, approval }) {
  if (!approval) return null;
  const title = approval.is_approved ? "Approved call of " : "Requested call of ";
  return h(
    "section.stack.compact",
    { "aria-label": "Tool call" },
    h("h3", null, title, h("code", null, renderUserText(approval.tool))),
    renderFieldList(`arguments ${id}`, approval.arguments),
  );
}

export function renderResults({ id, result, step_results: stepResults }) {
  const renderSection = (title, content) =>
    h("section.stack.compact", { key: title, "aria-label": title }, h("h3", null, title), content);
  return [
    result !== null &&
      renderSection(
        "Result",
        h("p.card.padded", null, renderValue(result, { expandKey: `result ${id}` })),
      ),
    stepResults.size > 0 &&
      renderSection("Finished steps", renderFieldList(`steps ${id}`, stepResults)),
  ];
}
