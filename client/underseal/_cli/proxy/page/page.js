// Whatever comes from the service or the model enters the page as a text node, never as markup.

const QUESTIONS = {
  hardware: "Is it genuine, up-to-date protected hardware?",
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
let releases = [];

function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

function showVerdict(tone, headline, summary) {
  $("verdict").className = `verdict ${tone}`;
  $("headline").textContent = headline;
  $("summary").textContent = summary;
}

function verdict({ nodes, simulated, trusted }) {
  const passed = nodes.filter((node) => node.ok).length;
  const all = nodes.length === 1 ? "The machine" : `All ${nodes.length} machines`;
  const tally = `${passed === nodes.length ? all : `${passed} of ${nodes.length} machines`} passed every check`;
  const pretend = "The hardware is simulated, so there is no hardware protection.";
  if (!passed) {
    const failed = nodes.find((node) => !node.unreachable);
    const summary = failed
      ? `No machine passed every check. With ${failed.name}, ${failed.checks.find((check) => !check.ok).detail}.`
      : `No machine could be reached: ${nodes[0].unreachable}.`;
    return ["bad", `${failed ? "Not verified" : "Unreachable"}: no prompt will be sent`, simulated ? `${summary} ${pretend}` : summary];
  }
  if (simulated) return ["warn", "A test service: send nothing private", `${pretend} ${tally}, but only as a rehearsal.`];
  if (passed < nodes.length) return ["warn", "Some machines did not pass", `${tally}. Prompts go only to those.`];
  if (trusted.length) {
    const parties = [...new Set(trusted.map(({ party }) => party))].join(" and its ");
    return ["warn", `Verified, if you trust its ${parties}`, `${tally}, but ${trusted.map(({ could }) => could).join(". Also, ")}.`];
  }
  return ["good", "The service is verified", `${tally}. Prompts are sealed so that only published software can read them, and it is not told who asked.`];
}

function nodeCard(node, open, simulated) {
  const tone = (ok, pretend) => (!ok ? "bad" : pretend ? "warn" : "good");
  const checks = node.checks.map(({ name, ok, detail }) =>
    element("li", tone(ok, simulated && name === "hardware"),
      element("p", "", QUESTIONS[name] ?? name),
      element("p", "quiet", element("code", "", name), ": ", detail)));
  if (node.unreachable) {
    checks.push(element("li", "bad", element("p", "", "Could it be reached?"), element("p", "quiet", node.unreachable)));
  }
  const word = node.unreachable ? "unreachable" : !node.ok ? "failed" : simulated ? "passed, simulated" : "passed";
  const badge = element("span", `badge ${tone(node.ok, simulated)}`, word);
  const card = element("details", "card",
    element("summary", "", `Machine ${node.name} `, badge), element("ul", "checks", ...checks));
  card.open = open;
  return card;
}

function releaseCard(release) {
  const row = (term, ...value) => [element("dt", "", term), element("dd", "", ...value)];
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

async function call(path, options) {
  const response = await fetch(path, options).catch((error) => {
    throw error.name === "AbortError" ? error : new Error("the proxy is not running");
  });
  if (!response.ok) throw new Error(messageOf((await response.json()).error));
  return response;
}

const messageOf = (error) => error?.message ?? String(error);

async function check() {
  $("again").disabled = true;
  let report = { nodes: [], simulated: false, trusted: [] };
  releases = [];
  try {
    ({ report, releases } = await (await call("/status.json")).json());
    for (const node of report.nodes) node.ok = !node.unreachable && node.checks.every((check) => check.ok);
    showVerdict(...verdict(report));
  } catch (error) {
    showVerdict("bad", "The service could not be checked", `The reason: ${error.message}`);
  }
  $("trusted").replaceChildren(...report.trusted.map(({ party, could }) =>
    element("li", "", element("b", "", `The service’s ${party}.`), ` You accepted that ${could}.`)));
  $("pretend").hidden = !report.simulated;
  $("nodes").replaceChildren(...report.nodes.map((node, index) =>
    nodeCard(node, index === 0 || !node.ok, report.simulated)));
  $("releases").replaceChildren(...releases.map(releaseCard));
  $("published").hidden = !releases.length;
  const names = new Set(releases.flatMap((release) => release.models.map((model) => model.name)));
  const chosen = $("model").value;
  $("model").replaceChildren(...[...names].map((name) => new Option(name, name, false, name === chosen)));
  $("trial").hidden = !names.size && $("result").hidden;
  $("again").disabled = false;
}

// The proxy sends whole events, with each one's data on a single line.
async function* pieces(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let read; !(read = await reader.read()).done; ) {
    const lines = (rest + read.value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw new Error(messageOf(event.error));
      yield event.choices?.[0]?.delta?.content ?? "";
    }
  }
  throw new Error("it was cut short");
}

function showOutcome(tone, text) {
  $("outcome").className = `quiet ${tone}`;
  $("outcome").textContent = text;
}

async function ask(event) {
  event.preventDefault();
  const model = $("model").value;
  const stopper = new AbortController();
  $("stop").onclick = () => stopper.abort();
  $("send").disabled = true;
  $("stop").hidden = $("result").hidden = false;
  $("answer").replaceChildren();
  showOutcome("", "Waiting for the answer…");
  try {
    const response = await call("/v1/chat/completions", {
      method: "POST",
      headers: { "content-type": "application/json" },
      body: JSON.stringify({ model, stream: true, messages: [{ role: "user", content: $("prompt").value }] }),
      signal: stopper.signal,
    });
    for await (const piece of pieces(response)) $("answer").append(piece);
    showOutcome("", `Answered by ${model}, from release ${response.headers.get("underseal-release")}.`);
  } catch (error) {
    if (stopper.signal.aborted) showOutcome("", "Stopped.");
    else showOutcome("bad", `No complete answer: ${error.message}`);
  }
  $("stop").hidden = true;
  $("send").disabled = false;
}

$("origin").textContent = location.origin;
$("openai").textContent = `${location.origin}/v1`;
$("no-proxy").textContent = `NO_PROXY=${location.hostname.replace(/[[\]]/g, "")}`;
$("again").addEventListener("click", check);
$("try").addEventListener("submit", ask);
check();
