// The notice that explains an item's current stage.

import { renderExpandableText, renderNotice, renderUserText } from "./components.js";
import { h } from "./dom.js";
import { formatRelativeTime } from "./format.js";
import { useStepsQuery } from "./timeline.js";

export function renderItemStatus(task, { id, stage, attempt, reason, available_at: availableAt }) {
  const run = attempt && renderRunWithActor(task, id, attempt.run);
  const leaseExpiry = attempt?.until && formatRelativeTime(attempt.until - task.now);
  const step = attempt?.step && [" for the step ", h("code", null, renderUserText(attempt.step))];
  const toolCall = attempt?.tool && [
    " It called ",
    h("code", null, renderUserText(attempt.tool)),
    step,
    ".",
  ];
  if (stage === "claimed") {
    const lease = ` holds a lease that ends ${leaseExpiry}.`;
    return renderNotice(stage, "A worker has claimed it.", "Run ", run, lease, toolCall);
  }
  if (stage === "backoff") {
    const backoffEnd = formatRelativeTime(availableAt - task.now);
    return renderNotice(stage, "It will be retried.", `Backoff ends ${backoffEnd}.`);
  }
  if (stage === "awaiting_approval") {
    return renderNotice(stage, "It needs approval.", "Its tool call has not run.");
  }
  if (stage === "in_doubt") {
    const cause = leaseExpiry
      ? ` claimed it, and the lease expired ${leaseExpiry}.`
      : " started it without a lease, and may have crashed or may still be running.";
    return renderNotice(stage, "It may already be done.", "Run ", run, cause, toolCall);
  }
  const title = stage === "skipped" ? "Skipped because:" : "Reopened because:";
  return reason && renderNotice(stage, title, renderExpandableText(`reason ${id}`, reason));
}

/** Renders a run ID, which is often random, with the actor that identifies the worker. */
function renderRunWithActor(task, id, run) {
  const steps = useStepsQuery(task, `steps of ${id}`, { item: id }).data?.steps ?? [];
  const actor = steps.find(({ entry }) => entry.run === run)?.entry.actor;
  return h(
    "span",
    null,
    h("code", null, renderUserText(run)),
    actor && [" of ", renderUserText(actor)],
  );
}
