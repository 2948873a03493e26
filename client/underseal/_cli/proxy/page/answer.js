// Calls the proxy, and reads a streamed answer. An error's message is fit to show.

function parsed(text) {
  try {
    return JSON.parse(text);
  } catch {
    return null;
  }
}

const failure = (error) => Object.assign(new Error(error.message ?? String(error)), { code: error.code });

export async function call(path, options) {
  // The page's own address may hold a password, which fetch refuses.
  const url = new URL(path, location.origin + location.pathname);
  const response = await fetch(url, options).catch(() => {
    throw new Error("the proxy is not running");
  });
  if (response.ok) return response;
  throw failure(parsed(await response.text())?.error ?? `the model’s server failed with status ${response.status}`);
}

// Gives `show` each piece of text and of reasoning, and returns why the model ended.
export async function read(response, show) {
  const unreadable = new Error("the model’s server sent something other than an answer");
  if (response.headers.get("content-type") !== "text/event-stream") throw unreadable;
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  let ending = null;
  try {
    // The proxy sends whole events, with each one's data on a single line.
    for (let piece; !(piece = await reader.read().catch(() => ({ done: true }))).done; ) {
      const lines = (rest + piece.value).split("\n");
      rest = lines.pop();
      for (const line of lines.filter((each) => each.startsWith("data:"))) {
        const data = line.slice("data:".length).trim();
        if (data === "[DONE]") return ending;
        const event = parsed(data);
        if (!event) throw unreadable;
        if (event.error) throw failure(event.error);
        const { delta, finish_reason } = event.choices?.[0] ?? {};
        ending = finish_reason ?? ending;
        show(delta?.content ?? "", delta?.reasoning_content ?? delta?.reasoning ?? "");
      }
    }
  } finally {
    reader.cancel().catch(() => {});
  }
  throw new Error("it was cut short");
}
