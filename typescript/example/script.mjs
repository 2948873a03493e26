// An ordinary OpenAI app, but for the line that makes the client: node script.mjs SERVICE_FILE
import { readFileSync } from "node:fs";
import OpenAI from "openai";
import { createFetch, receipt } from "underseal";

const fetch = createFetch(readFileSync(process.argv[2], "utf8"));
const openai = new OpenAI({ baseURL: "https://underseal.invalid/v1", fetch, apiKey: "unused" });

const [{ id: model }] = (await openai.models.list()).data;
const { data, response } = await openai.chat.completions
  .create({ model, messages: [{ role: "user", content: "Hello" }], stream: true })
  .withResponse();
for await (const chunk of data) process.stdout.write(chunk.choices[0]?.delta.content ?? "");
console.log(`\nVerified: ${receipt(response).node} runs release ${receipt(response).release}.`);
