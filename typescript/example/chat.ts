/** An ordinary OpenAI chat, but for the line that makes the client. All text is shown as text. */

import OpenAI from "openai";
import { createFetch, failure, receipt, type Report } from "underseal";

const find = <T extends HTMLElement>(selector: string) => document.querySelector<T>(selector)!;
const [status, fields, input] = [
  find("#status"),
  find<HTMLFieldSetElement>("fieldset"),
  find<HTMLInputElement>("input"),
];

function add(parent: HTMLElement, tag: string, text = "", className = ""): HTMLElement {
  return parent.appendChild(
    Object.assign(document.createElement(tag), { textContent: text, className }),
  );
}

function explain(error: unknown): string {
  return (failure(error) ?? (error as Error)).message;
}

function show({ nodes, trusted }: Report): void {
  for (const [place, node] of nodes.entries()) {
    const details = add(find("#report"), "details");
    details.toggleAttribute("open", !place || !node.ok);
    add(details, "summary", `${node.name}: ${node.ok ? "verified" : "refused"}`);
    if (node.unreachable) add(details, "p", node.unreachable, "failed");
    const list = add(details, "dl");
    for (const { name, ok, detail } of node.checks) {
      add(list, "dt", `${ok ? "✓" : "✗"} ${name}`, ok ? "passed" : "failed");
      add(list, "dd", detail);
    }
  }
  for (const { party, could } of trusted)
    add(find("#report"), "p", `This page trusts the ${party}: ${could}.`);
}

async function start(): Promise<void> {
  const service = await (await fetch("service.toml")).text();
  const sealed = createFetch(service);
  // The key is not used, and never leaves the page.
  const openai = new OpenAI({
    baseURL: "https://underseal.invalid/v1",
    fetch: sealed,
    apiKey: "unused",
    dangerouslyAllowBrowser: true,
  });

  find("#simulated").hidden = !sealed.simulated;
  const report = await sealed.report();
  show(report);
  const passed = report.nodes.filter((node) => node.ok).length;
  if (!passed) {
    const [node] = report.nodes;
    const check = node?.checks.find(({ ok }) => !ok);
    throw new Error(check ? `the ${check.name} check failed: ${check.detail}` : node?.unreachable);
  }
  const model = (await openai.models.list()).data[0]?.id ?? "";
  status.textContent = `${passed} of ${report.nodes.length} nodes passed all ten checks.`;
  status.className = "passed";

  const messages: OpenAI.ChatCompletionMessageParam[] = [];
  async function ask(content: string): Promise<void> {
    const question = { role: "user", content } as const;
    add(find("#messages"), "p", content, "user");
    const answer = add(find("#messages"), "p", "", "assistant");
    const { data, response } = await openai.chat.completions
      .create({ model, messages: [...messages, question], stream: true })
      .withResponse();
    for await (const chunk of data) answer.append(chunk.choices[0]?.delta.content ?? "");
    messages.push(question, { role: "assistant", content: answer.textContent });
    const { node, release, log_entry } = receipt(response)!;
    add(
      find("#messages"),
      "p",
      `${model} on ${node}, release ${release}, log entry ${log_entry}`,
      "receipt",
    );
    input.value = "";
  }

  find("form").addEventListener("submit", (event) => {
    event.preventDefault();
    fields.disabled = true;
    ask(input.value)
      .catch((error: unknown) =>
        add(find("#messages"), "p", `No whole answer came: ${explain(error)}`, "failed"),
      )
      .finally(() => ((fields.disabled = false), input.focus()));
  });
  fields.disabled = false;
  input.focus();
}

start().catch((error: unknown) => {
  status.textContent = `Nothing can be sent: ${explain(error)}`;
  status.className = "failed";
});
