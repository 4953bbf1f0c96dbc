// Operator actions on an item or a task, and their confirmation dialog.

import { postJson } from "./api.js";
import { formatUnfinishedCounts, renderNotice, renderUserText, sumCounts } from "./components.js";
import { h } from "./dom.js";
import { renderApproval, renderError } from "./execution.js";
import { STAGE_LABELS, formatCount, formatNumber, truncateText } from "./format.js";
import { renderItemStatus } from "./item_status.js";
import { invalidateQueries } from "./queries.js";
import { renderApp, showToast } from "./render_loop.js";

/** `route` defaults to the action's name. An action with no `stages` applies to the whole task. */
const ACTIONS = {
  resolve: {
    label: "Resolve",
    successPrefix: "Resolved",
    stages: ["in_doubt"],
    description:
      "Check in the external system whether the action took effect, then select the result.",
    renderInput: renderResolutionInput,
  },
  approve: {
    label: "Approve",
    successPrefix: "Approved",
    stages: ["awaiting_approval"],
    description: "The call will run with exactly these arguments when a worker next makes it.",
  },
  reject: {
    label: "Reject",
    successPrefix: "Rejected",
    stages: ["awaiting_approval"],
    description: "The call will not run, and the item will be skipped.",
    renderInput: renderReasonInput,
  },
  retry: {
    label: "Retry",
    successPrefix: "Queued a retry of",
    stages: ["failed"],
    description: "The item will be remaining again, and its failure count will be reset.",
    route: "reopen",
    body: { reason: "Retried after a failure" },
  },
  skip: {
    label: "Skip",
    successPrefix: "Skipped",
    stages: ["remaining", "claimed", "in_doubt", "backoff", "failed"],
    description: "Workers will not claim the item, and it will not block the task's completion.",
    renderInput: renderReasonInput,
  },
  reopen: {
    label: "Reopen",
    successPrefix: "Reopened",
    stages: ["finished", "skipped"],
    description: "The item will be remaining again, and any worker may claim it.",
    renderInput: renderReasonInput,
  },
  "retry-failed": {
    label: "Retry",
    successPrefix: "Queued a retry of",
    description: "Each item will be remaining again, and its failure count will be reset.",
  },
};

const UNKNOWN_RESULT_MESSAGE =
  "The change may or may not have been made. Sending it again is safe.";

let pendingAction = null;

const createIdempotencyKey = () => crypto.getRandomValues(new Uint32Array(4)).join("-");

export function dismissAction() {
  pendingAction = null;
}

/** Opens the dialog. The server refuses the action if its subject is newer than `version`. */
function openDialog(task, name, { subject, version, item }) {
  pendingAction = { name, subject, version, item, uid: task.uid, idempotencyKeys: new Map() };
  renderApp();
}

export function renderActionButtons(task, item, sizeClass) {
  if (task.identity.read_only) return [];
  const renderButton = ([name, { label }]) => {
    const onclick = () => openDialog(task, name, { subject: item.id, version: item.version, item });
    return h(
      "button",
      { key: name, class: sizeClass, onclick, "aria-label": `${label} ${item.id}` },
      label,
    );
  };
  return Object.entries(ACTIONS)
    .filter(([, { stages }]) => stages?.includes(item.stage))
    .map(renderButton);
}

export function renderRetryFailedButton(task) {
  if (task.identity.read_only || !task.counts.failed) return null;
  const subject = formatCount(task.counts.failed, "failed item");
  const onclick = () => openDialog(task, "retry-failed", { subject, version: task.version });
  return h("button", { key: "retry-failed", onclick }, "Retry all failed");
}

/** Renders "Mark complete". If an operator closes the last item, no worker completes the task. */
export function renderCompleteButton({ identity, complete, counts, sources, taskParameters }) {
  const closedCount = counts.finished + counts.skipped + counts.failed;
  const canComplete = !sources.unread && closedCount > 0 && closedCount === sumCounts(counts);
  if (identity.read_only || complete || !canComplete) return null;
  const onclick = async () => {
    await postJson("task/complete", taskParameters, {}, createIdempotencyKey()).then(
      (progress) => showToast(`Marked the task complete${formatOutcome(progress)}.`),
      ({ message }) => showToast(message),
    );
    invalidateQueries();
    renderApp();
  };
  return h("button.primary", { key: "complete", onclick }, "Mark complete");
}

function formatOutcome({ outcome, counts }) {
  if (outcome === "all_finished") return "";
  const unfinishedSuffix = formatUnfinishedCounts(counts) || " and a skipped source";
  return `, with ${formatNumber(counts.finished)} finished${unfinishedSuffix}`;
}

export function renderActionDialog(task) {
  if (pendingAction?.uid !== task.uid || task.identity.read_only) return null;
  const action = pendingAction;
  const { name, subject, item, isSending, errorNotice } = action;
  const { label, description, renderInput } = ACTIONS[name];
  const latestItem =
    item && (task.useQuery(`action on ${item.id}`, "item", { id: item.id }).data ?? item);
  const closeDialog = () => {
    dismissAction();
    renderApp();
  };
  const oncancel = (event) => (isSending ? event.preventDefault() : closeDialog());
  const onsubmit = (event) => {
    event.preventDefault();
    if (!isSending) submitAction(task, action, new FormData(event.target));
  };
  const actor = renderUserText(task.identity.name);
  return h(
    "dialog.action-dialog",
    { key: "action", "aria-labelledby": "action-title", oncancel },
    h(
      "form.stack",
      { onsubmit },
      h("h2", { id: "action-title" }, `${label} `, renderUserText(subject, 512)),
      item && renderItemStatus(task, latestItem),
      // These show the version that the action is sent with, not the latest one.
      item && renderError(item),
      item && renderApproval(item),
      h("p", null, description),
      renderInput?.(item),
      item && renderChangeWarning(item, latestItem),
      errorNotice,
      h("p.muted", null, "The timeline will show that ", actor, " did this."),
      h(
        "footer.row",
        null,
        h("button", { type: "button", onclick: closeDialog, disabled: isSending }, "Cancel"),
        h(
          "button.primary",
          { "aria-disabled": Boolean(isSending) },
          isSending ? "Sending…" : label,
        ),
      ),
    ),
  );
}

function renderResolutionInput({ attempt }) {
  const subject = attempt?.step ? "Its step" : "It";
  const renderOption = (value, title, description) =>
    h(
      "label.radio-option",
      null,
      h("input", { type: "radio", name: "done", value, required: true }),
      h("span", null, h("strong", null, title), h("p.muted", null, description)),
    );
  return h(
    "fieldset.stack.compact",
    { "aria-label": "Result of the attempt" },
    renderOption("yes", "It was done", `${subject} becomes finished, and is not tried again.`),
    renderOption("no", "It was not done", "It becomes remaining, and the next worker will try it."),
  );
}

function renderReasonInput() {
  const onkeydown = ({ key, ctrlKey, metaKey, target }) => {
    if (key === "Enter" && (ctrlKey || metaKey)) target.form.requestSubmit();
  };
  const props = { name: "reason", rows: 3, required: true, autofocus: true, onkeydown };
  return h("label", null, "Reason", h("textarea", props));
}

function renderChangeWarning(originalItem, latestItem) {
  const details = `It is now ${STAGE_LABELS[latestItem.stage].toLowerCase()}.`;
  const hasChanged =
    latestItem.version > originalItem.version || latestItem.stage !== originalItem.stage;
  return hasChanged && renderNotice("warning", "It changed while this was open.", details);
}

async function submitAction(task, action, formData) {
  const { name, subject, version, item, idempotencyKeys } = action;
  const { label, successPrefix, route = name, body: constantFields } = ACTIONS[name];
  const body = { id: item?.id, ...constantFields, expected_version: version };
  if (formData.has("done")) body.done = formData.get("done") === "yes";
  if (formData.has("reason")) body.reason = formData.get("reason");
  // An identical body reuses its idempotency key, so a retry cannot be applied twice.
  const bodyJson = JSON.stringify(body);
  if (!idempotencyKeys.has(bodyJson)) idempotencyKeys.set(bodyJson, createIdempotencyKey());
  Object.assign(action, { isSending: true, errorNotice: null });
  renderApp();
  try {
    await postJson(`task/${route}`, task.taskParameters, body, idempotencyKeys.get(bodyJson));
    if (pendingAction === action) dismissAction();
    showToast(`${successPrefix} ${truncateText(subject, 60)}.`);
  } catch ({ isClientError, message, code }) {
    const cause = code === "version_conflict" ? formatConflict(item) : message;
    action.errorNotice = isClientError
      ? renderNotice("error", "Refused, and nothing changed.", cause)
      : renderNotice("error", cause, UNKNOWN_RESULT_MESSAGE);
    if (pendingAction !== action) showToast(`${label} ${truncateText(subject, 60)}: ${cause}`);
  }
  action.isSending = false;
  invalidateQueries();
  renderApp();
}

function formatConflict(item) {
  const change = item ? "This item changed" : "An item failed";
  return `${change} after you opened this dialog. Cancel, review the change, and try again.`;
}
