// Calls to the proxy that served this page, under whatever prefix it has.

const BASE = location.origin + location.pathname.replace(/\/?$/, "/");
const KEY_ITEM = `api-key ${BASE}`;
const STATUS_TIMEOUT_MS = 4000;

class ApiError extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

// A browser may forbid storage. The key then lasts until the page is reloaded.
let apiKey = null;
try {
  apiKey = sessionStorage.getItem(KEY_ITEM);
} catch {}

function setKey(key) {
  apiKey = key;
  try {
    if (key) sessionStorage.setItem(KEY_ITEM, key);
    else sessionStorage.removeItem(KEY_ITEM);
  } catch {}
}

async function call(path, options) {
  const headers = { ...options.headers };
  if (apiKey) headers.authorization = `Bearer ${apiKey}`;
  const response = await fetch(BASE + path, { ...options, headers });
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  throw new ApiError(
    response.status,
    `${response.status}: ${body?.error?.message ?? "no reason given"}`,
  );
}

async function getStatus(query) {
  const path = `status?${new URLSearchParams(query)}`;
  const response = await call(path, { signal: AbortSignal.timeout(STATUS_TIMEOUT_MS) });
  return JSON.parse(await response.text(), withoutPrototype);
}

// Keys are names that users chose, and a tenant may be called "constructor".
const withoutPrototype = (_, value) =>
  value && typeof value === "object" && !Array.isArray(value)
    ? Object.setPrototypeOf(value, null)
    : value;

// The requests in the answer to a look-up by id. One that ended just then is in both lists.
function lookedUp({ running, recent }) {
  const ended = new Set(recent.map((request) => request.key));
  return [...running.filter((request) => !ended.has(request.key)), ...recent];
}

function whyNoStatus(error) {
  if (error instanceof ApiError) return `The proxy's status failed with ${error.message}`;
  if (error.name === "TimeoutError") return "The proxy does not answer.";
  return "The proxy cannot be reached.";
}

// Yields each server-sent event, and throws unless the stream ends well.
async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let pending = "";
  for (;;) {
    const { value, done } = await reader.read();
    if (done) throw new Error("The answer was cut short.");
    const lines = (pending + value).split("\n");
    pending = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data:"))) {
      const data = line.slice("data:".length).trim();
      if (data === "[DONE]") return;
      const event = JSON.parse(data);
      if (event.error) throw new Error(event.error.message ?? "The answer failed.");
      yield event;
    }
  }
}

const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));
