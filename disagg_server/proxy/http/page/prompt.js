// The box that sends a prompt, and then looks up that request's way through the cluster.

const LOOKUPS = 10;
const LOOKUP_PAUSE_MS = 200;

let sending = null; // aborts the answer that is streaming
let latestId = null;

function offerModels({ models, model }) {
  const select = $("#model");
  const names = Object.keys(models).filter(Boolean);
  const offered = [...select.options].map((option) => option.value);
  if (JSON.stringify(names) === JSON.stringify(offered)) return;
  const chosen = names.includes(select.value) ? select.value : (model ?? names[0]);
  select.replaceChildren(...names.map((name) => new Option(name, name, false, name === chosen)));
  select.hidden = names.length < 2;
}

// Neither button is ever `disabled`, which would drop the keyboard's focus.
function setSending(controller) {
  sending = controller;
  $("#send").ariaDisabled = Boolean(sending);
  $("#stop").ariaDisabled = !sending;
}

$("#prompt").onkeydown = (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) $("#prompt-form").requestSubmit();
};
$("#send").onclick = (event) => {
  if (sending || event.detail > 1) event.preventDefault(); // a double click sends once
};
$("#stop").onclick = () => sending?.abort();

$("#prompt-form").onsubmit = async (event) => {
  event.preventDefault();
  if (sending) return;
  const id = (latestId = newRequestId());
  setSending(new AbortController());
  for (const part of ["#answer", "#prompt-error", "#way"]) $(part).replaceChildren();
  $("#answer").hidden = false;
  try {
    await streamAnswer(id, sending.signal);
  } catch (error) {
    const message =
      error instanceof TypeError ? "The connection to the proxy failed." : error.message;
    if (!sending.signal.aborted) setChildren($("#prompt-error"), unbroken(message));
  }
  setSending(null);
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
    model: $("#model").value || undefined,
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
  let status;
  for (let tries = 0; tries < LOOKUPS; tries++) {
    try {
      status = await getStatus({ request: id });
    } catch (error) {
      return el("p", "muted", `This request could not be looked up. ${whyNoStatus(error)}`);
    }
    if (status.recent.length) return waterfall(status.recent[0]);
    await sleep(LOOKUP_PAUSE_MS);
  }
  if (status.running.length) return waterfall(status.running[0]);
  const { unasked } = clusterOf(status, readings);
  return el("p", "muted", `The proxy has no record of this request. ${unasked}`);
}
