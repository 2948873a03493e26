// The Node half of record.py. It runs the tasks against the recorder, and prints its versions.
import { readFileSync } from "node:fs";
import { createAnthropic } from "@ai-sdk/anthropic";
import { createOpenAI } from "@ai-sdk/openai";
import Anthropic from "@anthropic-ai/sdk";
import { embed, generateText, stepCountIs, streamText, tool } from "ai";
import OpenAI from "openai";
import { z } from "zod";

const system = "Be brief.", ask = "What is the weather in Paris?", result = "Sunny", model = "m";
const name = "weather", description = "Tells the weather.";
const parameters = { type: "object", properties: { city: { type: "string" } }, required: ["city"] };
const user = { role: "user", content: ask }, chat = [{ role: "system", content: system }, user];
const streamed = (task) => (task === "stream" ? { stream: true } : {});

async function openaiChat(url, task) {
  const client = new OpenAI({ baseURL: `${url}/v1`, apiKey: "x" });
  const create = (more) => client.chat.completions.create({ model, messages: chat, ...more });
  if (task === "embedding") return client.embeddings.create({ model, input: ask });
  if (task !== "tool") return create(streamed(task));
  const tools = [{ type: "function", function: { name, description, parameters } }];
  const said = (await create({ tools })).choices[0].message;
  const answer = { role: "tool", tool_call_id: said.tool_calls[0].id, content: result };
  return create({ tools, messages: [...chat, said, answer] });
}

async function openaiResponses(url, task) {
  const client = new OpenAI({ baseURL: `${url}/v1`, apiKey: "x" });
  const create = (more) => client.responses.create({ model, instructions: system, input: ask, ...more });
  if (task !== "tool") return create(streamed(task));
  const tools = [{ type: "function", name, description, parameters }];
  const [said] = (await create({ tools })).output;
  const answer = { type: "function_call_output", call_id: said.call_id, output: result };
  return create({ tools, input: [user, said, answer] });
}

async function anthropic(url, task) {
  const client = new Anthropic({ baseURL: url, apiKey: "x" });
  const create = (more) => client.messages.create({ model, system, max_tokens: 100, messages: [user], ...more });
  if (task !== "tool") return create(streamed(task));
  const tools = [{ name, description, input_schema: parameters }];
  const { content } = await create({ tools });
  const answer = [{ type: "tool_result", tool_use_id: content[0].id, content: result }];
  return create({ tools, messages: [user, { role: "assistant", content }, { role: "user", content: answer }] });
}

const vercel = (api) => async (url, task) => {
  const provider = (api === "messages" ? createAnthropic : createOpenAI)({ baseURL: `${url}/v1`, apiKey: "x" });
  if (task === "embedding") return embed({ model: provider.embedding(model), value: ask });
  const call = { model: provider[api](model), system, prompt: ask };
  if (api === "messages") call.maxOutputTokens = 100;
  if (api === "responses") call.providerOptions = { openai: { store: false } };
  if (task === "stream") return streamText({ ...call, onError() {} }).text;
  if (task === "chat") return generateText(call);
  const weather = tool({ description, inputSchema: z.object({ city: z.string() }), execute: () => result });
  return generateText({ ...call, tools: { weather }, stopWhen: stepCountIs(2) });
};

globalThis.AI_SDK_LOG_WARNINGS = false;
for (const [sdk, run, embeds] of [
  ["openai-node", openaiChat, true],
  ["openai-node", openaiResponses],
  ["anthropic-node", anthropic],
  ...["chat", "responses", "messages"].map((api) => ["vercel-ai", vercel(api), api === "chat"]),
]) {
  for (const task of ["chat", "stream", "tool", ...(embeds ? ["embedding"] : [])]) {
    await run(`${process.argv[2]}/${sdk}/${task}`, task).catch((error) => console.error(sdk, task, `${error}`));
  }
}
const version = (of) => JSON.parse(readFileSync(new URL(`node_modules/${of}/package.json`, import.meta.url))).version;
const packages = ["openai", "@anthropic-ai/sdk", "ai", "@ai-sdk/openai", "@ai-sdk/anthropic"];
console.log(JSON.stringify(Object.fromEntries(packages.map((of) => [of, version(of)]))));
