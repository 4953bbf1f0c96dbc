// Describes the update of one log entry in sentences. The server truncates long lists, and reports
// their original lengths in `sizes`.

import { renderExpandableText, renderUserText, renderValue } from "./components.js";
import { h } from "./dom.js";
import { formatCount, formatDuration, formatNumber } from "./format.js";
import { buildLinkWithChanges } from "./router.js";

const MAX_INLINE_FIELDS = 6;
/** Maps a failure kind to [variant, text before the item, text after the item]. */
const FAILURE_TEMPLATES = {
  permanent: ["failed", "Failed ", ""],
  retryable: ["backoff", "An attempt on ", " failed with no effect"],
  in_doubt: ["in_doubt", "An attempt on ", " ended in doubt"],
  verified_not_done: ["neutral", "Verified that the attempt on ", " had no effect"],
};

export function renderItemLink(id, props) {
  return h("a", { href: buildLinkWithChanges({ item: id }), ...props }, renderUserText(id, 512));
}

/** Renders one line per change. The item `currentItemId` is written as "it", without a link. */
export function renderChanges({ entry: { update, version }, sizes }, currentItemId, hasToolSteps) {
  const lines = [];
  const addLine = (variant, ...content) =>
    lines.push(h("p.change.dot", { class: variant }, h("span", null, content)));
  const renderQuote = (text) =>
    h("q", null, renderExpandableText(`${version} ${lines.length}`, text, 300));
  const renderItem = (id) => (id === currentItemId ? "it" : renderItemLink(id));
  const renderName = (name) => h("strong", null, renderUserText(name));
  const countOmitted = (key) => (sizes[key] ?? update[key].length) - update[key].length;

  /** Adds one line for the list `update[key]`: "Finished 40 items: a, b, c and 37 more". */
  function addListLine(key, variant, verb, noun, renderElement) {
    if (!update[key]) return;
    const omittedCount = countOmitted(key);
    const totalCount = update[key].length + omittedCount;
    const singularPrefix = noun === "item" ? "" : `the ${noun} `;
    const prefix = totalCount > 1 ? `${formatCount(totalCount, noun)}: ` : singularPrefix;
    const elements = update[key].map((element, index) => [
      index ? ", " : "",
      renderElement(element),
    ]);
    const suffix = omittedCount ? ` and ${formatNumber(omittedCount)} more` : "";
    addLine(variant, `${verb} ${prefix}`, elements, suffix);
  }

  /** Adds a line per element of `update[key]`. `describeElement` returns [variant, ...content]. */
  function addLinePerElement(key, verb, noun, describeElement) {
    if (!update[key]) return;
    for (const element of update[key]) addLine(...describeElement(element));
    if (!countOmitted(key)) return;
    const [variant] = describeElement(update[key][0]);
    addLine(variant, `${verb} ${formatCount(countOmitted(key), `more ${noun}`)}`);
  }

  const describeWithReason =
    (variant, prefix, renderId) =>
    ({ id, reason }) => [variant, prefix, renderId(id), ": ", renderQuote(reason)];
  const renderAddedItem = ({ id, values }) => [
    renderItem(id),
    update.add.length === 1 && renderInlineFields(" with ", values),
  ];
  const renderFinishedItem = (id) => [
    renderItem(id),
    update.results?.has(id) && [" with the result ", renderValue(update.results.get(id))],
  ];
  const renderBinding = ({ name, step, requires_approval: requiresApproval }) => [
    renderName(name),
    step && [" as the step ", renderName(step)],
    requiresApproval && " (requires approval)",
  ];

  if (update.goal) addLine("neutral", "Set the goal: ", renderQuote(update.goal));
  if (update.environment)
    addLine("neutral", "Began in the environment ", renderQuote(update.environment));
  if (update.item_schema) addLine("neutral", "Set the items' type");
  if (update.retry_policy) {
    const policy = new Map(Object.entries(update.retry_policy));
    const settings = policy.size ? renderInlineFields(" to ", policy) : " to the default";
    addLine("neutral", "Set the retry policy", settings);
  }
  addListLine("unbind", "neutral", "Unbound", "tool", renderName);
  addListLine("bind", "neutral", "Bound", "tool", renderBinding);
  addLinePerElement("constraints", "Added", "constraint", (constraint) => [
    "neutral",
    "Added the constraint ",
    renderQuote(constraint),
  ]);
  addListLine("sources", "neutral", "Listed", "source", renderName);
  addListLine("fields", "neutral", "Declared", "field", renderName);
  if (update.widen) {
    const fields = renderName(update.widen.fields.join(", "));
    addLine("neutral", "Widened the fields by ", fields, ": ", renderQuote(update.widen.reason));
  }
  addListLine("add", "neutral", "Added", "item", renderAddedItem);
  addLinePerElement("amend", "Amended", "item", ({ id, values }) => [
    "neutral",
    ["Amended ", renderItem(id), renderInlineFields(" to ", values)],
  ]);
  if (update.lock) addLine("neutral", "Locked the fields");
  addLinePerElement(
    "reopen",
    "Reopened",
    "item",
    describeWithReason("neutral", "Reopened ", renderItem),
  );
  addLinePerElement("resolve", "Resolved", "item", ({ id, done }) => [
    done ? "finished" : "neutral",
    ["Resolved ", renderItem(id), done ? " as done" : " as not done"],
  ]);
  addListLine("approve", "neutral", "Approved the call for", "item", renderItem);
  addLinePerElement(
    "reject",
    "Rejected",
    "call",
    describeWithReason("skipped", "Rejected the call for ", renderItem),
  );
  // A finish with an attempt token may finish one tool step instead of the item.
  const finishVerb = hasToolSteps && update.attempt_tokens ? "Finished an attempt on" : "Finished";
  addListLine("finish", "finished", finishVerb, "item", renderFinishedItem);
  addLinePerElement("fail", "Recorded", "failure", ({ id, error, kind = "permanent" }) => {
    const [variant, prefix, suffix] = FAILURE_TEMPLATES[kind];
    return [variant, prefix, renderItem(id), `${suffix}: `, renderQuote(error)];
  });
  addLinePerElement(
    "skip",
    "Skipped",
    "item",
    describeWithReason("skipped", "Skipped ", renderItem),
  );
  addListLine("release", "neutral", "Released", "item", renderItem);
  addLinePerElement("request_approval", "Requested", "approval", (request) => [
    "awaiting_approval",
    ["Requested approval to call ", renderName(request.tool), " for ", renderItem(request.id)],
    request.arguments && renderInlineFields(" with ", request.arguments),
  ]);
  addListLine("read", "read", "Read", "source", renderName);
  addLinePerElement(
    "skip_sources",
    "Skipped",
    "source",
    describeWithReason("skipped", "Skipped the source ", renderName),
  );
  if (update.phase) addLine("neutral", `Moved to the ${update.phase} phase`);
  addListLine("start", "claimed", "Started", "item", renderItem);
  for (const [lease, prefix] of [
    [update.claim, "Claimed "],
    [update.renew, "Renewed the claim on "],
  ]) {
    if (lease)
      addLine("claimed", prefix, renderItem(lease.id), ` for ${formatDuration(lease.seconds)}`);
  }
  addLinePerElement("begin", "Began", "attempt", ({ id, tool, kind }) => [
    "claimed",
    tool
      ? ["Called ", renderName(tool), " for "]
      : kind === "reservation"
        ? "Reserved "
        : "Started ",
    renderItem(id),
  ]);
  if (update.complete) addLine("neutral", "Marked the task complete");
  if (update.find) addLine("neutral", "Looked up ", renderQuote(update.find));
  if (update.ask) addLine("warning", "Asked the user: ", renderQuote(update.ask));
  if (update.give_up) addLine("error", "Gave up: ", renderQuote(update.give_up));
  return lines;
}

function renderInlineFields(prefix, values) {
  const fields = [...values]
    .slice(0, MAX_INLINE_FIELDS)
    .map(([field, value], index) => [
      index ? ", " : prefix,
      h("span.muted", null, renderUserText(field), ": "),
      renderValue(value),
    ]);
  const omittedCount = values.size - MAX_INLINE_FIELDS;
  return [fields, omittedCount > 0 && ` and ${formatCount(omittedCount, "more field")}`];
}
