"""Honest load through one relay worker and one gateway."""

import asyncio
from collections import Counter

import pytest

from stress.load import Answer, Light, a_few_at_once, honest_requests, outcome
from stress.model import UNTIL_RELEASED, Prompt
from stress.watch import SERVERS, memory, model_state, peaks, ran, tell_model, until
from underseal_core.ohttp import hpke
from underseal_gateway.request import memory as budget

pytestmark = pytest.mark.timeout(3600)

MEMORY = 400  # MiB.


@pytest.mark.parametrize(
    ("covered", "streams", "gap"), [(True, 500, 0.05), (False, 2000, 1.0)], ids=["covered", "plain"]
)
async def test_simultaneous_streams(deploy, size, report, covered, streams, gap):
    service = deploy()
    async with Light(service) as light, asyncio.TaskGroup() as readers:

        async def begin():
            answer = await light.begin(Prompt(pieces=UNTIL_RELEASED, gap=gap), covered)
            readers.create_task(answer.finish())
            return answer

        await tell_model(service, "pause")
        answers = await a_few_at_once(begin() for _ in range(streams))
        await tell_model(service, "resume")
        # With all of them open, each must go on for some seconds' worth of pieces.
        more = size(2, 30) / gap * len(Prompt().piece(0))
        goals = {answer: len(answer.content) + more for answer in answers}
        await until(lambda: all(len(each.content) >= goal for each, goal in goals.items()), 0.5)
        assert (await model_state(service))["active"] == streams
        await tell_model(service, "release")

    report(f"{streams:,} whole; peak MiB {peaks(service)}")
    assert max(peaks(service).values()) < MEMORY


async def test_memory_is_flat_over_many_requests(deploy, size, report):
    service, each = deploy(), size(2000, 50_000)
    rounds, resident, used = 4, [], set()
    async with Light(service) as light:

        async def work(numbers):
            for number in numbers:
                await light.ask(Prompt(stream=number % 4 == 0), covered=number % 3 == 0)

        for _ in range(rounds):
            used.add(light.keys[hpke.XWING].public_key)
            numbers = iter(range(each))
            await asyncio.gather(*(work(numbers) for _ in range(64)))
            await light.fetch_keys()
            resident.append({name: round(memory(service, name, "VmRSS"), 1) for name in SERVERS})

    report(f"{len(ran(service)):,} whole; MiB after each quarter {resident}")
    assert len(ran(service)) == rounds * each
    assert len(used) == 1  # Load does not force the keys out.
    for name in SERVERS:
        assert resident[-1][name] - resident[1][name] < 4


async def test_large_requests_at_once_stay_in_bounded_memory(deploy, size, report):
    service, count = deploy(), size(12, 24)
    async with Light(service) as light:

        def sealed(covered):
            prompt = Prompt(stream=False, padding=32 << 20)
            return prompt, covered, *light.seal(prompt, covered)

        async def ask(prompt, covered, request, opener):
            await Answer(await light.post(request, covered), opener, prompt).finish()

        # Sealing takes long, so none of it happens while a connection waits.
        requests = [sealed(number % 2) for number in range(count)]
        ended = Counter(await asyncio.gather(*(outcome(ask(*each)) for each in requests)))
        report(f"{count} of 32 MiB: {dict(ended)}; peak MiB {peaks(service)}")
        assert ended.keys() <= {"whole", "503 overloaded"}
        assert ended["whole"] == len(ran(service)) > 0
        await ask(*sealed(covered=True))  # The budget was given back.
    await honest_requests(service, 1)
    assert peaks(service)["relay"] < MEMORY
    # A request is held as it came, as a document, and as it goes to the model.
    assert peaks(service)["node-1"] < 4 * (budget.MAX_BUFFERED >> 20)
