"""Ollama's trial is as long as the prompt that it stands for, so that Ollama never cuts that."""

import json
import random

import pytest

import underseal
from servers import real
from underseal_core import minimal
from underseal_core.protocol.manifest import Model
from underseal_gateway.request.fitting import for_server, overflow

pytestmark = pytest.mark.parametrize("server", ["ollama"], indirect=True)

CALLS = "{{ range .ToolCalls }}{{ .ID }} {{ .Function.Name }} {{ .Function.Arguments }}{{ end }}"
TURNS = {
    "all": f"<think>{{{{ .Thinking }}}}</think>{{{{ .Content }}}} {CALLS}",
    "either": f"{{{{ if .Content }}}}{{{{ .Content }}}}{{{{ else }}}}{CALLS}{{{{ end }}}}",
}
DOCUMENT = {
    "type": "document",
    "source": {"type": "text", "media_type": "text/plain", "data": "Hi"},
}


class Conversations(random.Random):
    def text(self):
        return " ".join(self.choices("abcd", k=self.choice((0, 1, 3, 9))))

    def some(self, *makers):
        return [self.choice(makers)() for _ in range(self.randint(1, 4))]

    def role(self):
        return self.choice(("user", "assistant", "assistant", "system"))

    def name(self):
        return "f" + " g" * self.randrange(5)

    def arguments(self):
        return json.dumps({"a": self.text()})

    def content(self, kind, *others):
        parts = self.some(lambda: {"type": kind, "text": self.text() or "e"}, *others)
        return self.choice((self.text() or "e", parts))

    def chat(self):
        def call():
            function = {"name": self.name(), "arguments": self.arguments()}
            return {"id": self.choice("xyz"), "function": function}

        def turn(role, **more):
            return {"role": role, "content": self.content("text"), **more}

        return {
            "messages": self.some(
                lambda: turn(self.role()),
                lambda: turn("assistant", reasoning=self.text()),
                lambda: turn("assistant", reasoning=self.text(), tool_calls=self.some(call)),
                lambda: {"role": "assistant", "tool_calls": self.some(call)},
                lambda: turn("tool", tool_call_id=self.choice("xyz")),
                lambda: turn("tool", name=self.name()),
            )
        }

    def messages(self):
        blocks = (
            lambda: DOCUMENT,
            lambda: {"type": "thinking", "thinking": self.text()},
            lambda: {"type": "tool_use", "id": "x", "name": self.name(), "input": {"a": "b c"}},
            lambda: {"type": "tool_result", "tool_use_id": "x", "content": self.content("text")},
        )
        turns = self.some(lambda: {"role": self.role(), "content": self.content("text", *blocks)})
        return {"system": self.content("text"), "messages": turns}

    def responses(self):
        def step(kind, **more):
            return {"type": kind, "call_id": self.choice("xy"), **more}

        items = self.some(
            lambda: {"role": self.role(), "content": self.content("input_text")},
            lambda: {"type": "reasoning", "summary": [], "encrypted_content": self.text() or "e"},
            lambda: step("function_call", name=self.name(), arguments=self.arguments()),
            lambda: step("function_call_output", output=self.content("input_text")),
        )
        return {"instructions": self.text() or "e", "input": items}


@pytest.mark.parametrize("template", TURNS)
@pytest.mark.parametrize("api", ["chat", "messages", "responses"])
def test_a_trial_has_just_the_tokens_of_its_prompt(server, api, template, monkeypatch):
    monkeypatch.setattr(overflow, "SHORT_PROMPT", 0)
    monkeypatch.setattr(overflow, "_MARGIN", "")
    turn = (
        f"<|im_start|>{{{{ .Role }}}} {{{{ .ToolName }}}} {{{{ .ToolCallID }}}}\n{TURNS[template]}"
    )
    made = {"from": real.MODEL, "template": f"{{{{ range .Messages }}}}{turn}\n{{{{ end }}}}>"}
    server.http.post("/api/create", json={"model": template, **made}).raise_for_status()
    path = "/v1/chat/completions" if api == "chat" else f"/v1/{api}"
    limit = {"max_output_tokens" if api == "responses" else "max_tokens": 1}
    for seed in range(25):
        body = json.dumps({"model": template, **limit, **getattr(Conversations(seed), api)()})
        call = minimal.parse("POST", path, [], body.encode())
        fitted = for_server(call, Model(template, "0" * 64, "ollama"))
        tried = server.http.post(fitted.trial.path, content=fitted.trial.body)
        answer = server.http.post(path, content=fitted.body)
        assert (tried.status_code, answer.status_code) == (200, 200), (
            body,
            tried.text,
            answer.text,
        )
        usage = answer.json()["usage"]
        read = usage.get("input_tokens", usage.get("prompt_tokens"))
        assert tried.json()["prompt_eval_count"] == read, body


@pytest.mark.parametrize(
    "beside", [DOCUMENT, {"type": "search_result", "source": "https://a.test"}]
)
def test_a_long_prompt_is_refused_whatever_stands_beside_it(service, beside):
    content = [beside, {"type": "text", "text": "a b c d " * real.CONTEXT}]
    body = {
        "model": real.MODEL,
        "max_tokens": 1,
        "messages": [{"role": "user", "content": content}],
    }
    with underseal.Client(service.service, allow_shared_cache=True) as client:
        answer = client.post("/v1/messages", json=body)
    assert (answer.status_code, "too long" in answer.text) == (400, True)
