// A polling cache of GET responses. A component declares its queries on every render and gets the
// cached result. Stale queries are fetched again, and those that a render did not use are evicted.

import { getJson } from "./api.js";
import { renderInBackground } from "./render_loop.js";

const MIN_POLL_INTERVAL_MS = 1000;
const MAX_POLL_INTERVAL_MS = 10_000;
const SLOW_REQUEST_MS = 5000;
const queries = new Map();

/** Declares a GET query. It is fetched when `revision` changes, or polled if that is undefined. */
export function useQuery(name, path, parameters, revision) {
  return useCustomQuery(name, parameters, revision, (signal) => getJson(path, parameters, signal));
}

/**
 * Declares a query and returns {data, error, isLoading}. While `isLoading`, `data` is the result
 * for the previous parameters. `fetchData` receives an AbortSignal, and the last result for the
 * same parameters if there is one.
 */
export function useCustomQuery(name, parameters, revision, fetchData) {
  const query = queries.get(name) ?? {};
  const cacheKey = JSON.stringify(parameters);
  queries.set(name, query);
  query.isUsed = true;
  if (query.cacheKey !== cacheKey) {
    cancelFetch(query);
    Object.assign(query, { cacheKey, isLoading: true });
  }
  const shouldRetry = query.error && !query.error.isClientError;
  const isStale =
    query.isLoading || shouldRetry || revision === undefined || revision !== query.revision;
  if (isStale && !query.controller && performance.now() >= query.nextFetchAt) {
    fetchQuery(query, revision, fetchData);
  }
  return query;
}

async function fetchQuery(query, revision, fetchData) {
  const { signal } = (query.controller = new AbortController());
  query.startedAt = performance.now();
  const result = await fetchData(signal, query.isLoading ? undefined : query.data).then(
    (data) => ({ data, error: null, fetchedAtSeconds: Date.now() / 1000 }),
    (error) => ({ data: error.isUnavailable && !query.isLoading ? query.data : undefined, error }),
  );
  if (signal.aborted) return;
  // A slow query is polled less often, which limits the load of an open page on the server.
  const elapsedMs = performance.now() - query.startedAt;
  const intervalMs = Math.min(Math.max(MIN_POLL_INTERVAL_MS, 4 * elapsedMs), MAX_POLL_INTERVAL_MS);
  Object.assign(query, result, { revision, controller: null, isLoading: false });
  query.nextFetchAt = performance.now() + intervalMs;
  renderInBackground();
}

/** Aborts the request in flight, and lets the query be fetched again without delay. */
function cancelFetch(query) {
  query.controller?.abort();
  Object.assign(query, { controller: null, nextFetchAt: 0 });
}

export function invalidateQueries() {
  queries.forEach(cancelFetch);
}

/** Evicts the queries that the current render did not use. Call it once, at the end of a render. */
export function evictUnusedQueries() {
  for (const [name, query] of queries) {
    if (!query.isUsed) {
      cancelFetch(query);
      queries.delete(name);
    }
    query.isUsed = false;
  }
}

export function getConnectionStatus() {
  const activeQueries = [...queries.values()];
  const isSlow = (query) =>
    query.controller && performance.now() - query.startedAt > SLOW_REQUEST_MS;
  return {
    failedQuery: activeQueries.find((query) => query.error?.isUnavailable),
    isSlow: activeQueries.some(isSlow),
  };
}
