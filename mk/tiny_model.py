"""Writes a model of one small layer, with SmolLM2's tokenizer, into the folder given.

Its weights are random, so it writes nonsense, but a server parses and samples as for any model.
A second argument keeps only so many of the tokens, which makes each request cheaper.
"""

import json
import shutil
import sys
from pathlib import Path

import gguf
import numpy as np
import smollm2_to_gguf as smollm2
from huggingface_hub import hf_hub_download

WIDTH = 64
SIZES = {
    "num_hidden_layers": 1,
    "hidden_size": WIDTH,
    "intermediate_size": WIDTH,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "max_position_embeddings": 32768,
}
_random = np.random.default_rng(0)


def noise(*shape):
    return _random.normal(0, 0.1, shape).astype(np.float32)


def weights(vocabulary):
    matrices = [f"self_attn.{name}_proj" for name in "qkvo"]
    matrices += [f"mlp.{name}_proj" for name in ("gate", "up", "down")]
    norms = "layers.0.input_layernorm", "layers.0.post_attention_layernorm", "norm"
    return {
        "model.embed_tokens.weight": noise(vocabulary, WIDTH),
        **{f"model.layers.0.{name}.weight": noise(WIDTH, WIDTH) for name in matrices},
        **{f"model.{name}.weight": np.ones(WIDTH) for name in norms},
    }


def write_projector(path):
    """Writes the second file of a vision model: an image encoder of one layer."""
    writer = gguf.GGUFWriter(path, "clip")
    writer.add_clip_has_vision_encoder(True)
    writer.add_clip_projector_type("gemma3")
    writer.add_vision_image_size(32)
    writer.add_vision_patch_size(8)
    writer.add_vision_embedding_length(WIDTH)
    writer.add_vision_feed_forward_length(WIDTH)
    writer.add_vision_projection_dim(WIDTH)
    writer.add_vision_block_count(1)
    writer.add_vision_head_count(1)
    writer.add_vision_attention_layernorm_eps(1e-6)
    writer.add_vision_image_mean([0.5] * 3)
    writer.add_vision_image_std([0.5] * 3)
    writer.add_tensor("v.patch_embd.weight", noise(WIDTH, 3, 8, 8))
    writer.add_tensor("v.position_embd.weight", noise(16, WIDTH))
    for name in ("attn_q", "attn_k", "attn_v", "attn_out", "ffn_up", "ffn_down"):
        writer.add_tensor(f"v.blk.0.{name}.weight", noise(WIDTH, WIDTH))
    for name in ("v.blk.0.ln1", "v.blk.0.ln2", "mm.soft_emb_norm"):
        writer.add_tensor(f"{name}.weight", np.ones(WIDTH, np.float32))
    writer.add_tensor("mm.input_projection.weight", noise(WIDTH, WIDTH))
    smollm2.finish(writer)


def first_tokens(count):
    tokenizer = smollm2.settings("tokenizer.json")
    model = tokenizer["model"]
    kept = model["vocab"] = {token: n for token, n in model["vocab"].items() if n < count}
    model["merges"] = [
        merge
        for merge in model["merges"]
        if {*merge.split(), merge.replace(" ", "")} <= kept.keys()
    ]
    return tokenizer


def main(folder, count=None):
    folder.mkdir(parents=True, exist_ok=True)
    config = smollm2.settings("config.json") | SIZES
    config["vocab_size"] = count = int(count or config["vocab_size"])
    tokenizer = first_tokens(count)
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    name = "tokenizer_config.json"
    shutil.copyfile(hf_hub_download(smollm2.REPOSITORY, name), folder / name)
    write_projector(folder / "mmproj.gguf")
    smollm2.write(folder / "model.gguf", config, tokenizer, weights(count))


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
