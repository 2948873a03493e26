"""A machine that needs more than one core runs a gateway under each of several names."""

import underseal
from support.service import CHAT, Standard, chat, message
from support.tokens import token_for
from underseal_sandbox import Sandbox
from underseal_sandbox.hardware import Factory


def test_two_gateways_on_one_machine_both_serve_and_take_a_token_once(monkeypatch):
    chip_id = Factory.chip_id
    monkeypatch.setattr(Factory, "chip_id", lambda self, cpu, _: chip_id(self, cpu, "the machine"))
    with Sandbox(nodes=2, own_models=True, tokens=True, relay_rate=0) as sandbox:
        assert len({node.hardware_id for node in sandbox.publisher.manifest().nodes}) == 1
        models = [sandbox.parties[name] for name in ("model-1", "model-2")]

        def both_served():
            return all(any(seen.method == "POST" for seen in each.received) for each in models)

        with underseal.Client(sandbox.service, api_key=sandbox.api_key) as client:
            for _ in range(3):  # Often enough for twins to show.
                assert [node.checks[-1].ok for node in client.verify().nodes] == [True, True]
            for _ in range(40):
                if not both_served():
                    assert client.post(CHAT, json=chat()).status_code == 200
        assert both_served()

        prompt = message(chat(), fields=[("authorization", token_for(sandbox.plan))])
        assert Standard(sandbox, "node-1").ask(prompt).status == 200
        assert Standard(sandbox, "node-2").ask(prompt).code == "token_spent"
