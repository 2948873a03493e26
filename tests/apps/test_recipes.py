"""Each real app follows its recipe, and finishes a loop of two tool calls through the product."""

from functools import partial
from pathlib import Path

import pytest

from apps import model
from apps.user import ANSWER
from support import llama
from support.recipes import recipes
from support.service import scripted_model
from underseal_sandbox import Sandbox

pytestmark = pytest.mark.timeout(300)

RECIPES = recipes()
ON_OLLAMA = [title for title in RECIPES if "Ollama" in title or "--oss" in title]
ELSEWHERE = [title for title in RECIPES if title not in ON_OLLAMA]


@pytest.fixture(scope="module")
def llama_cpp():
    template = Path(__file__).with_name("dictation.jinja")
    flags = (*llama.PRIVATE, "--chat-template-file", template, "--top-k", "1")
    with (
        llama.serve(flags) as origin,
        Sandbox() as sandbox,
        scripted_model(sandbox, partial(model.dictated, origin)),
    ):
        yield sandbox.service


@pytest.fixture(scope="module")
def vllm():
    with Sandbox() as sandbox, scripted_model(sandbox, model.scripted):
        yield sandbox.service


@pytest.mark.parametrize("title", RECIPES)
def test_on_a_scripted_vllm(user, vllm, title):
    assert ANSWER in user.follow(RECIPES[title], vllm)


@pytest.mark.parametrize("title", ELSEWHERE)
def test_on_the_real_llama_cpp(user, llama_cpp, title):
    assert ANSWER in user.follow(RECIPES[title], llama_cpp)
