// HTTP client for the service. URLs are relative, so the page works behind a path prefix.

import { parseJson } from "./json.js";
import { encodeQuery } from "./router.js";
import { discardToken, session } from "./session.js";

const TIMEOUT_MS = 60_000;

/**
 * A failed request. `status` is 0 after a network error, and `code` is the server's error code.
 * A write may have been applied unless `isClientError` is true.
 */
class ApiError extends Error {
  constructor(message, status, code) {
    super(message);
    this.code = code;
    this.isUnavailable = [0, 429, 502, 503, 504].includes(status);
    this.isClientError = status >= 400 && status < 500;
  }
}

export async function getJson(path, parameters, abortSignal) {
  const signal = AbortSignal.any([abortSignal, AbortSignal.timeout(TIMEOUT_MS)]);
  return parseJson(await (await sendRequest(path, parameters, { signal })).text());
}

export async function postJson(path, parameters, body, idempotencyKey) {
  const responseBody = await sendRequest(path, parameters, {
    method: "POST",
    headers: { "Content-Type": "application/json", "Idempotency-Key": idempotencyKey },
    body: JSON.stringify(body),
    signal: AbortSignal.timeout(TIMEOUT_MS),
  });
  return responseBody.size ? parseJson(await responseBody.text()) : null;
}

export async function downloadFile(path, parameters, filename) {
  const link = document.createElement("a");
  link.href = URL.createObjectURL(await sendRequest(path, parameters, {}));
  link.download = filename;
  link.click();
  setTimeout(URL.revokeObjectURL, TIMEOUT_MS, link.href);
}

/** Sends an authenticated request. Returns the body as a Blob, or throws ApiError. */
async function sendRequest(path, parameters, options) {
  const { token } = session;
  const headers = { ...options.headers, Authorization: `Bearer ${token}` };
  const url = `v1/${path}?${encodeQuery(parameters)}`;
  let response, body;
  try {
    response = await fetch(url, { ...options, headers, redirect: "error" });
    body = await response.blob();
  } catch {
    throw new ApiError("The server cannot be reached.", 0);
  }
  if (response.ok) return body;
  const { message, code } = await parseErrorBody(response.status, body);
  if (response.status === 401) {
    discardToken(token, "That token is not valid. It may have been revoked.");
  }
  throw new ApiError(message, response.status, code);
}

/** Returns {message, code}. A reverse proxy may send an HTML error page instead of JSON. */
async function parseErrorBody(status, body) {
  const error = body.type.startsWith("application/json") && JSON.parse(await body.text());
  return error?.message ? error : { message: `The server responded with status ${status}.` };
}
