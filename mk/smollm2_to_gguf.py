"""Downloads SmolLM2-135M-Instruct and writes it in llama.cpp's format to the path given.

llama.cpp's own converter needs PyTorch, and conda-forge's package leaves it out.
"""

import json
import sys
from pathlib import Path

import gguf
import ml_dtypes  # noqa: F401  Teaches NumPy bfloat16, in which the weights are stored.
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"


def settings(name):
    return json.loads(Path(hf_hub_download(REPOSITORY, name)).read_bytes())


def add_architecture(writer, config):
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])


def add_tokenizer(writer, config, tokenizer):
    ids = tokenizer["model"]["vocab"]
    special = {token["content"] for token in tokenizer["added_tokens"] if token["special"]}
    tokens = sorted(ids, key=ids.__getitem__)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types(
        [gguf.TokenType.CONTROL if token in special else gguf.TokenType.NORMAL for token in tokens]
    )
    writer.add_token_merges(tokenizer["model"]["merges"])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_chat_template(settings("tokenizer_config.json")["chat_template"])


def add_weights(writer, config, weights):
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    head = config["hidden_size"] // config["num_attention_heads"]
    # Transformers rotates row i of a head with row i + head/2; llama.cpp rotates neighbours.
    paired = np.arange(head).reshape(2, -1).T.ravel()
    for name, tensor in sorted(weights.items()):
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            tensor = tensor[np.arange(len(tensor)).reshape(-1, head)[:, paired].ravel()]
        # llama.cpp takes matrices in half precision, but norms only in single.
        precision = np.float16 if tensor.ndim == 2 else np.float32
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), tensor.astype(precision))


def write(path, config, tokenizer, weights):
    writer = gguf.GGUFWriter(path, "llama")
    add_architecture(writer, config)
    add_tokenizer(writer, config, tokenizer)
    add_weights(writer, config, weights)
    finish(writer)


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    weights = load_file(hf_hub_download(REPOSITORY, "model.safetensors"))
    write(sys.argv[1], settings("config.json"), settings("tokenizer.json"), weights)
