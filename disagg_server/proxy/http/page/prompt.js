// The box that sends a prompt, and then looks up that request's way through the cluster.

const LOOKUPS = 10;
const LOOKUP_PAUSE_MS = 200;

let model = null;
let sending = null; // aborts the answer that is streaming
let latestId = null;

$("#prompt").onkeydown = (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey) && !sending) {
    $("#prompt-form").requestSubmit();
  }
};

$("#prompt-form").onsubmit = async (event) => {
  event.preventDefault();
  if (sending) return sending.abort();
  const id = (latestId = newRequestId());
  sending = new AbortController();
  setText($("#send"), "Stop");
  for (const part of ["#answer", "#prompt-error", "#way"]) $(part).replaceChildren();
  $("#answer").hidden = false;
  try {
    await streamAnswer(id, sending.signal);
  } catch (error) {
    const message =
      error instanceof TypeError ? "The connection to the proxy failed." : error.message;
    if (!sending.signal.aborted) setText($("#prompt-error"), message);
  }
  sending = null;
  setText($("#send"), "Send");
  $("#answer").hidden = !$("#answer").textContent;
  const way = await findWay(id);
  if (id === latestId) $("#way").replaceChildren(way);
};

// Not crypto.randomUUID, which browsers withhold from plain HTTP.
function newRequestId() {
  const bytes = [...crypto.getRandomValues(new Uint8Array(8))];
  return `page-${bytes.map((byte) => byte.toString(16).padStart(2, "0")).join("")}`;
}

async function streamAnswer(id, signal) {
  const [text, answer] = [$("#prompt").value, $("#answer")];
  const chat = $("#route").value === "chat";
  const body = {
    model: model ?? undefined,
    ...(chat ? { messages: [{ role: "user", content: text }] } : { prompt: text }),
    max_tokens: $("#max-tokens").valueAsNumber,
    stream: true,
    stream_options: { include_usage: true },
  };
  const response = await call(chat ? "v1/chat/completions" : "v1/completions", {
    method: "POST",
    headers: { "content-type": "application/json", "x-request-id": id },
    body: JSON.stringify(body),
    signal,
  });
  for await (const event of events(response)) {
    const { text: plain, delta } = event.choices?.[0] ?? {};
    const following = answer.scrollHeight - answer.scrollTop - answer.clientHeight < 8;
    const thought = delta?.reasoning_content ?? delta?.reasoning;
    if (thought) answer.append(el("span", "muted", thought));
    answer.append(plain ?? delta?.content ?? "");
    if (following) answer.scrollTop = answer.scrollHeight;
  }
}

// The record closes a moment after the last event, or after the proxy sees that we left.
async function findWay(id) {
  for (let tries = 0; tries < LOOKUPS; tries++) {
    const status = await getStatus(id).catch(() => null);
    if (status?.recent.length) return waterfall(status.recent[0]);
    await sleep(LOOKUP_PAUSE_MS);
  }
  const why = "Another replica may have served it, or newer requests have replaced it.";
  return el("p", "muted", `No record of this request was found. ${why}`);
}
