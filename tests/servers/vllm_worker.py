"""Stands in for vLLM's kernels, which its wheel has for GPUs alone. vLLM's own Python loads it.

It picks a random token that the grammar allows. Routes, parsers, grammars, the scheduler and the
prefix cache's bookkeeping are vLLM's own.
"""

from unittest.mock import MagicMock

import numpy as np
import torch
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import AttentionSpec
from vllm.v1.outputs import LogprobsLists, ModelRunnerOutput
from vllm.v1.worker.gpu.sample import bad_words, logit_bias, logprob
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase

# On a GPU each new request is added to these, and an error there ends the engine.
SAMPLER = (logit_bias.LogitBiasState, bad_words.BadWordsState, logprob.LogprobTokenIdsState)


class Worker(WorkerBase):
    def init_device(self):
        self._random = np.random.default_rng(0)
        self._prompts = {}
        self._tensors = MagicMock(prompt_len_np=np.ones(1))

    def load_model(self, **_):
        pass

    def initialize_from_config(self, config):
        pass

    def get_supported_tasks(self):
        return ("generate",)

    def get_kv_cache_layer_configs(self):
        spec = AttentionSpec(block_size=16, num_kv_heads=1, head_size=64, dtype=torch.float16)
        return {"layer": FullAttentionManager.layer_config(spec)}

    def get_supported_kv_cache_layouts(self):
        return ["LBHNC"]

    def determine_available_memory(self):
        return 32 << 20

    def compile_or_warm_up_model(self):
        return CompilationTimes(0, 0)

    def execute_model(self, step):
        for name in step.finished_req_ids:
            self._prompts.pop(name, None)
        cached = step.scheduled_cached_reqs
        read = dict(zip(cached.req_ids, cached.num_computed_tokens, strict=True))
        for new in step.scheduled_new_reqs:
            for part in SAMPLER:
                part.add_request(self._tensors, 0, new.sampling_params)
            self._tensors.reset_mock()
            self._prompts[new.req_id] = new
            read[new.req_id] = new.num_computed_tokens
        self._due = {
            name: read[name] + count >= len(self._prompts[name].prefill_token_ids)
            for name, count in step.num_scheduled_tokens.items()
        }
        return None if self._due else ModelRunnerOutput([])

    def sample_tokens(self, grammars):
        masks = {}
        if grammars:
            masks = dict(zip(grammars.structured_output_request_ids, grammars.grammar_bitmask))  # noqa: B905
        tokens = [[self._pick(masks.get(name))] if due else [] for name, due in self._due.items()]
        shape = len(tokens), 21
        ids = np.array([each or [0] for each in tokens]) + np.zeros(shape, int)
        logprobs = LogprobsLists(ids, np.zeros(shape), np.ones(len(tokens), int))
        return ModelRunnerOutput(list(self._due), tokens, logprobs)

    def _pick(self, mask):
        if mask is None:
            return int(self._random.integers(100, self.vocab_size))
        allowed = np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little"))
        if self._random.random() < 0.5:  # Signs come first, so white space does not go on and on.
            allowed = allowed[:1]
        return int(self._random.choice(allowed)) if len(allowed) else 0
