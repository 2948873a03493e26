// Takes from Node what React Native lacks. It prints an answer, and then each unsafe setup's error.
import { readFileSync } from "node:fs";
import * as polyfill from "whatwg-fetch";

const { crypto, fetch, Response } = globalThis;
const setRandom = (getRandomValues) =>
  Object.defineProperty(globalThis, "crypto", { value: { getRandomValues } });
void Response; // Node's own fetch loads with it, and stands in for that of Expo.
setRandom((array) => crypto.getRandomValues(array));
for (const name of ["Headers", "Request", "Response", "fetch"]) globalThis[name] = polyfill[name];
delete process.getBuiltinModule;

const { createFetch } = await import("./node_modules/underseal/dist/index.js");
const { default: OpenAI } = await import("openai");
const [service, records] = [readFileSync(process.argv[2], "utf8"), new Map()];
const store = {
  get: async (name) => records.get(name),
  swap: async (name, old, value) => records.get(name) === old && !!records.set(name, value),
};

const sealed = createFetch(service, { fetch, store, apiKey: process.env.UNDERSEAL_API_KEY });
const openai = new OpenAI({ baseURL: "https://underseal.invalid/v1", fetch: sealed, apiKey: "-" });
const messages = [{ role: "user", content: "Hello" }];
console.log(await openai.chat.completions.stream({ model: "stand-in", messages }).finalContent());
sealed.close();

function refusal(options) {
  try {
    createFetch(service, options);
  } catch (error) {
    console.log(error.message);
  }
}

refusal({ fetch });
refusal({ store });
setRandom((array) => array.fill(1 + 255 * Math.random()));
refusal({ fetch, store });
