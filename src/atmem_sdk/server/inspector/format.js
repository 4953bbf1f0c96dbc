// Display labels, and formatting of numbers, times and text.

export const STAGE_LABELS = {
  remaining: "Remaining",
  claimed: "Claimed",
  in_doubt: "In doubt",
  backoff: "In backoff",
  awaiting_approval: "Awaiting approval",
  finished: "Finished",
  skipped: "Skipped",
  failed: "Failed",
};

/** Maps the outcome of a complete task to its badge's [variant, label]. */
export const OUTCOME_BADGES = {
  all_finished: ["complete", "Complete"],
  some_skipped: ["skipped", "Ended with skips"],
  some_failed: ["failed", "Ended with failures"],
};

const SECONDS_PER_UNIT = {
  year: 31_536_000,
  month: 2_592_000,
  day: 86_400,
  hour: 3600,
  minute: 60,
  second: 1,
};
const numberFormat = new Intl.NumberFormat("en");
const relativeTimeFormat = new Intl.RelativeTimeFormat("en");
const dateFormat = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "long" });

export const formatNumber = numberFormat.format;

export function formatCount(count, noun) {
  return `${formatNumber(count)} ${noun}${count === 1 ? "" : "s"}`;
}

export function formatDate(timestampSeconds) {
  return dateFormat.format(timestampSeconds * 1000);
}

/** Formats `seconds` as "in 2 minutes", or as "2 minutes ago" if it is negative. */
export function formatRelativeTime(seconds) {
  if (seconds <= 0 && seconds > -5) return "just now";
  const [unit, unitSeconds] = findLargestUnit((size) => Math.abs(seconds) >= size);
  return relativeTimeFormat.format(Math.trunc(seconds / unitSeconds), unit);
}

export function formatDuration(seconds) {
  const [unit, unitSeconds] = findLargestUnit((size) => seconds % size === 0);
  return `${seconds / unitSeconds} ${unit}${seconds === unitSeconds ? "" : "s"}`;
}

/** Returns [name, seconds] of the largest time unit whose length satisfies `predicate`. */
function findLargestUnit(predicate) {
  return Object.entries(SECONDS_PER_UNIT).find(([, size]) => predicate(size)) ?? ["second", 1];
}

/** Truncates `text` to `maxLength` UTF-16 code units, without splitting a surrogate pair. */
export function truncateText(text, maxLength) {
  if (text.length <= maxLength) return text;
  return `${text.slice(0, maxLength).replace(/[\ud800-\udbff]$/, "")}…`;
}
