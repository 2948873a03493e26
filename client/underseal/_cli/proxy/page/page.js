// Whatever comes from the service or the model enters the page as a text node, never as markup.

import { call, read } from "./answer.js";

const QUESTIONS = {
  hardware: "Is it genuine protected hardware, with the required patches?",
  freshness: "Was the proof made just now?",
  key: "Can only this machine open a sealed prompt?",
  release: "Does it run exactly the published software?",
  node: "Is it one of the service’s own machines?",
  log: "Is the list of software public, recent and witnessed?",
  consistency: "Does that list agree with what this computer saw before?",
  backend: "Is the model’s own server protected too?",
  gpu: "Is any graphics card that it uses protected?",
  model: "Is the model one that was published?",
};

const $ = (id) => document.getElementById(id);
let facts = null; // Those of the last check that ended.
let checking = false;
let asking = null; // The controller of the prompt that is under way.
let failed = null; // A finding about the last prompt, which puts the last check in doubt.

function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

// A button that is truly disabled loses the keyboard's focus.
const enable = (id, on) => $(id).setAttribute("aria-disabled", !on);
const row = (term, ...value) => [element("dt", "", term), element("dd", "", ...value)];
const count = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;
const canSend = () => Boolean(facts?.can_ask && $("model").value) && !checking && !asking;

function showFindings([first, ...others]) {
  $("verdict").className = `verdict ${first.tone}`;
  $("headline").textContent = first.title;
  $("summary").textContent = first.text;
  $("step").textContent = first.step ?? "";
  $("findings").replaceChildren(...others.map(({ tone, title, text, step }) =>
    element("li", tone, element("h2", "", title), element("p", "", text), element("p", "step", step))));
}

function showBanner() {
  $("can-ask").textContent = $("tally").textContent = "";
  if (checking) {
    showFindings([{ tone: "", title: "Checking the service…", text: "Each machine is being asked to prove which software it runs." }]);
    return;
  }
  const found = facts?.findings ?? [];
  const rank = ({ tone }) => ["danger", "stopped", "caution"].indexOf(tone);
  showFindings(failed ? [...found.filter(({ reassures }) => !reassures), failed].sort((a, b) => rank(a) - rank(b)) : found);
  $("can-ask").textContent = !facts?.can_ask ? "No prompt will be sent." : failed ? "" : "You can ask.";
  if (!facts) return;
  const { nodes } = facts.report;
  const passed = nodes.filter((node) => !node.unreachable && node.checks.every(({ ok }) => ok)).length;
  const time = new Date(facts.checked * 1000).toLocaleTimeString();
  const left = facts.tokens?.left;
  const tokens = !facts.tokens ? "" : left !== null ? `${count(left, "token")} left in the wallet.`
    : facts.can_ask ? "Each prompt fetches its own token, so only a prompt shows whether your account has one." : "";
  const checked = failed ? "Last checked" : `${passed} of ${count(nodes.length, "machine")} passed`;
  $("tally").textContent = `${tokens} ${checked} at ${time}.`;
}

function nodeCard(node, index) {
  const { simulated } = facts.report;
  const tones = facts.tones[node.name];
  const stale = checking || failed;
  const shown = (tone, pretend) => (tone !== "good" ? tone : stale ? "stale" : pretend ? "caution" : tone);
  const checks = node.checks.map(({ name, ok, detail }, place) =>
    element("li", shown(tones[place], simulated && name === "hardware"),
      element("p", "", QUESTIONS[name] ?? name, element("span", "unseen", ok ? " Passed." : " Failed.")),
      element("p", "quiet", element("code", "", name), ": ", detail)));
  if (node.unreachable) {
    checks.push(element("li", "stopped", element("p", "", "It could not be reached"), element("p", "quiet", node.unreachable)));
  }
  const tone = node.unreachable ? "stopped" : tones.find((each) => each !== "good") ?? "good";
  const word = checking ? "checking…" : node.unreachable ? "unreachable"
    : { danger: "failed", stopped: "not used" }[tone] ?? (failed ? "not checked since" : simulated ? "passed, simulated" : "passed");
  const badge = element("span", `badge ${checking ? "stale" : shown(tone, simulated)}`, word);
  const card = element("details", "card",
    element("summary", "", `Machine ${node.name} `, badge), element("ul", "checks", ...checks));
  card.open = tone === "danger" || (index === 0 && facts.report.ok);
  return card;
}

function copyable(name, text, note = "") {
  const code = element("code", "", text);
  const button = element("button", "plain", "Copy");
  button.setAttribute("aria-label", `Copy ${text}`);
  button.onclick = async () => {
    try {
      await navigator.clipboard.writeText(text);
      button.textContent = "Copied";
      $("copied").textContent = `Copied ${text}`;
      setTimeout(() => (button.textContent = "Copy"), 2000);
    } catch { // Browsers lend the clipboard only to loopback and HTTPS.
      getSelection().selectAllChildren(code);
    }
  };
  return row(name, element("span", "", code, note && element("div", "quiet", note)), button);
}

function showSettings() {
  const { origin, hostname } = location;
  const { keyed, models = [] } = facts ?? {};
  $("settings").replaceChildren(
    ...copyable("OpenAI base URL", `${origin}/v1`),
    ...copyable(keyed ? "Anthropic base URL" : "Anthropic or Ollama", origin),
    ...(keyed ? copyable("Ollama base URL", `${origin}/key/KEY`, "Put the key in place of KEY.") : []),
    ...models.flatMap(({ name }) => copyable("Model", name)),
    ...row("API key", keyed ? "The one in the proxy’s key file." : "Anything. It never leaves this computer."),
    ...copyable("Behind a web proxy", `NO_PROXY=${hostname.replace(/[[\]]/g, "")}`,
      "Set this, or the app will hand its prompts to that proxy unsealed."));
}

function releaseCard(release) {
  const model = ({ name, weights_sha256, backend, shared_cache }) => row("Model", name,
    element("div", "quiet", backend && !backend.pins_weights
      ? "Known by name only: the release does not fix its weights."
      : element("code", "", `weights ${weights_sha256}`)),
    shared_cache ? element("div", "quiet", "Its server shares a prompt cache between users.") : "");
  return element("div", "card", element("h3", "", `Release ${release.name}`), element("dl", "",
    ...release.models.flatMap(model),
    ...row("Source commit", release.source_commit ? element("code", "", release.source_commit) : "Not stated"),
    ...row("Accepted until", new Date(release.expires * 1000).toLocaleString([], { dateStyle: "long", timeStyle: "short" }))));
}

// Shows what a check or a prompt changes while it runs.
function showState() {
  showBanner();
  const nodes = facts?.report.nodes ?? [];
  $("nodes").replaceChildren(...nodes.map(nodeCard));
  $("checked").hidden = !nodes.length;
  enable("again", !checking);
  enable("send", canSend());
}

function showService() {
  const { report, releases = [], models = [], issuer } = facts ?? {};
  $("trusted").replaceChildren(...(report?.trusted ?? []).map(({ party, could }) =>
    element("li", "", element("b", "", `The service’s ${party}.`), ` You accepted that ${could}.`)));
  $("pretend").hidden = !report?.simulated;
  $("issuer").hidden = $("issuer-trust").hidden = !issuer;
  $("releases").replaceChildren(...releases.map(releaseCard));
  $("published").hidden = !releases.length;
  const chosen = $("model").value;
  $("model").replaceChildren(...models.filter(({ chat }) => chat).map(({ name }) => new Option(name, name, false, name === chosen)));
  $("trial").hidden &&= !$("model").length; // Once shown, it stays, with what was typed.
  if (!$("model").length) $("model").append(new Option("None", ""));
  showSettings();
}

async function check() {
  if (checking) return;
  checking = true;
  showState();
  try {
    facts = await (await call("status.json")).json();
    failed = null;
  } catch (error) {
    facts = null;
    failed = { tone: "stopped", title: "The service could not be checked", text: `The reason: ${error.message}.`, step: "Put that right, and check again." };
  }
  checking = false;
  showService();
  showState();
}

function showOutcome(tone, text) {
  $("outcome").className = tone;
  $("outcome").textContent = text;
}

function outcomeOf(ending, source) {
  const [answered, reasoned] = [$("answer"), $("thoughts")].map((part) => part.textContent.trim());
  const limit = ending === "length" ? "reached its length limit" : "stopped";
  if (!answered) return ["caution", `No answer: the model ${limit} ${reasoned ? "while it was reasoning" : "before it wrote any"}.`];
  if (ending === "length") return ["caution", `Cut short: the model ${limit}. From ${source}.`];
  return ["quiet", `Answered by ${source}.`];
}

async function ask(event) {
  event.preventDefault();
  if (!canSend()) return;
  const model = $("model").value;
  const { signal } = (asking = new AbortController());
  enable("send", false);
  enable("stop", true);
  $("result").hidden = $("reasoning").hidden = true;
  for (const id of ["answer", "thoughts"]) $(id).replaceChildren();
  showOutcome("quiet", "Waiting for the answer…");
  try {
    const response = await call("v1/chat/completions", {
      method: "POST",
      headers: { "content-type": "application/json" },
      body: JSON.stringify({ model, stream: true, messages: [{ role: "user", content: $("prompt").value }] }),
      signal,
    });
    const ending = await read(response, (text, thought) => {
      $("answer").append(text);
      $("thoughts").append(thought);
      $("result").hidden &&= !text && !thought;
      $("reasoning").hidden &&= !thought;
    });
    showOutcome(...outcomeOf(ending, `${model}, from release ${response.headers.get("underseal-release")}`));
    if (failed?.tone !== "danger") failed = null;
  } catch (error) {
    if (signal.aborted) showOutcome("quiet", "Stopped.");
    else {
      const tone = error.code === "verification_failed" ? "danger" : "stopped";
      showOutcome(tone, `No complete answer: ${error.message}`);
      failed = { tone, title: "The last prompt failed", text: `The reason: ${error.message}`, step: "Check again, to see how the service stands now." };
    }
  }
  enable("stop", false);
  // This counts the tokens again, and asks nothing of the service.
  facts &&= await call("latest.json").then((response) => response.json()).catch(() => facts);
  asking = null;
  showState();
}

$("again").addEventListener("click", check);
$("try").addEventListener("submit", ask);
$("stop").addEventListener("click", () => asking?.abort());
// An answer can end between the two clicks of a double click.
$("send").addEventListener("click", (event) => event.detail > 1 && event.preventDefault());
showService();
check();
