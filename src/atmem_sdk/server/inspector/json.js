// Lossless JSON parsing and formatting for user data. JSON.parse would round large numbers, turn
// 12.50 into 12.5, and move integer-like keys such as "2027" to the front of an object.

/** A number's source text, without the "E0" suffix with which the store marks some Decimals. */
class RawNumber {
  constructor(text) {
    this.text = text.replace(/E0$/, "");
  }
}

const USER_DATA_KEYS = new Set(["values", "result", "results", "step_results", "arguments"]);

/** Parses JSON. Under USER_DATA_KEYS, objects become Maps and numbers become RawNumbers. */
export function parseJson(text) {
  const tokenPattern = /["[\]{}]|[^\s",:[\]{}]+/g;

  function readToken() {
    const match = tokenPattern.exec(text);
    if (!match) throw new SyntaxError("Unexpected end of JSON input.");
    if (match[0] !== '"') return match[0];
    let end = match.index + 1;
    while (end < text.length && text[end] !== '"') end += text[end] === "\\" ? 2 : 1;
    tokenPattern.lastIndex = end + 1;
    return text.slice(match.index, end + 1);
  }

  function parseElements(closingToken, parseElement) {
    const elements = [];
    for (let token = readToken(); token !== closingToken; token = readToken()) {
      elements.push(parseElement(token));
    }
    return elements;
  }

  function parseValue(token, isUserData) {
    if (token === "[")
      return parseElements("]", (firstToken) => parseValue(firstToken, isUserData));
    if (token !== "{") {
      return isUserData && /^[-\d]/.test(token) ? new RawNumber(token) : JSON.parse(token);
    }
    const entries = parseElements("}", (key) => [
      JSON.parse(key),
      parseValue(readToken(), isUserData || USER_DATA_KEYS.has(key.slice(1, -1))),
    ]);
    return isUserData ? new Map(entries) : Object.fromEntries(entries);
  }

  return parseValue(readToken(), false);
}

/** Formats a parsed value as JSON: on one line, or on several if `indent` is a string. */
export function formatJson(value, indent = null) {
  if (value instanceof RawNumber) return value.text;
  if (value === null || typeof value !== "object") return JSON.stringify(value);
  const childIndent = indent === null ? null : `${indent}  `;
  const [open, close] = value instanceof Map ? "{}" : "[]";
  const elements = [...value.entries()].map(
    ([key, child]) =>
      (open === "{" ? `${JSON.stringify(key)}: ` : "") + formatJson(child, childIndent),
  );
  if (indent === null || !elements.length) return open + elements.join(", ") + close;
  return `${open}\n${childIndent}${elements.join(`,\n${childIndent}`)}\n${indent}${close}`;
}
