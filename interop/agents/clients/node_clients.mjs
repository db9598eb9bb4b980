// Runs in the clients' environment: `node node_clients.mjs MODEL CLIENT`.
// The client runs a tool loop, whole and then streamed, and prints one JSON line for each.
import { createAnthropic } from "@ai-sdk/anthropic";
import { createOpenAI } from "@ai-sdk/openai";
import Anthropic from "@anthropic-ai/sdk";
import { generateText, stepCountIs, streamText, tool } from "ai";
import OpenAI from "openai";
import { z } from "zod";

const [model, client] = process.argv.slice(2);
const url = process.env.ANTHROPIC_BASE_URL;
const question = "What is the weather in Paris?";
const schema = { type: "object", properties: { q: { type: "string" } }, required: ["q"] };
let calls = [];

function lookUp({ q }) {
  calls.push(q);
  return "It is sunny.";
}

// It chains its turns with previous_response_id.
async function openai(stream) {
  const { responses } = new OpenAI({ baseURL: `${url}/v1` });
  const tools = [{ type: "function", name: "look_up", parameters: schema }];
  let request = { model, tools, input: question };
  for (;;) {
    const response = await (stream ? responses.stream(request).finalResponse() : responses.create(request));
    const input = response.output
      .filter((item) => item.type === "function_call")
      .map(({ call_id, arguments: given }) => ({ type: "function_call_output", call_id, output: lookUp(JSON.parse(given)) }));
    if (!input.length) return response.output.at(-1).content[0].text;
    request = { model, tools, input, previous_response_id: response.id };
  }
}

async function anthropic(stream) {
  const { messages } = new Anthropic({ baseURL: url });
  const tools = [{ name: "look_up", input_schema: schema }];
  const request = { model, tools, max_tokens: 1024, messages: [{ role: "user", content: question }] };
  for (;;) {
    const { content } = await (stream ? messages.stream(request).finalMessage() : messages.create(request));
    const results = content
      .filter((block) => block.type === "tool_use")
      .map(({ id, input }) => ({ type: "tool_result", tool_use_id: id, content: lookUp(input) }));
    if (!results.length) return content.at(-1).text;
    request.messages.push({ role: "assistant", content }, { role: "user", content: results });
  }
}

// With OpenAI's provider it sends earlier turns as item references.
async function aiSdk(create, stream) {
  const request = {
    model: create({ baseURL: `${url}/v1` })(model),
    prompt: question,
    tools: { look_up: tool({ inputSchema: z.object({ q: z.string() }), execute: lookUp }) },
    stopWhen: stepCountIs(5),
  };
  if (!stream) return (await generateText(request)).text;
  // It reports a stream's error to this callback, and does not throw.
  const errors = [];
  const text = await streamText({ ...request, onError: ({ error }) => errors.push(error) }).text;
  if (errors.length) throw errors[0];
  return text;
}

const clients = {
  "openai (JS)": openai,
  "@anthropic-ai/sdk": anthropic,
  "ai/responses": (stream) => aiSdk(createOpenAI, stream),
  "ai/messages": (stream) => aiSdk(createAnthropic, stream),
};

for (const stream of [false, true]) {
  calls = [];
  const text = await clients[client](stream);
  console.log(JSON.stringify({ text, calls }));
}
