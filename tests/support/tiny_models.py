"""Small random checkpoints, one for each Llama variant that the default model does not cover.

`scripts/record-reference` runs the very same files through transformers.
"""

import json

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

BASE = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 32,
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-5,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
# Name: the weights' type, the number of shards, and what config.json adds.
VARIANTS = {
    "f32-untied": (np.float32, 1, {"tie_word_embeddings": False}),
    "f16-sharded-linear-rope": (
        np.float16,
        3,
        {
            "tie_word_embeddings": False,
            "num_key_value_heads": 1,
            "rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 500.0},
        },
    ),
    "bf16-llama3-rope": (
        ml_dtypes.bfloat16,
        1,
        {
            "tie_word_embeddings": True,
            "num_key_value_heads": 2,
            "head_dim": 16,
            "rope_theta": 1000.0,
            "rope_scaling": LLAMA3_ROPE,
        },
    ),
}
SPECIAL = ["<unk>", "<s>", "</s>"]
LETTERS = "abcdefghijklmnopqrstuvwxyz"
PIECES = [
    *SPECIAL,
    *(f"<0x{byte:02X}>" for byte in range(256)),
    "▁",
    *LETTERS,
    *(f"▁{letter}" for letter in LETTERS),
]
TEMPLATE = """\
{{ bos_token }}{% for message in messages %}
    {% if message.role == 'narrator' %}{{ raise_exception('no narrators') }}{% endif %}
{{ message.role }}: {{ message.content | tojson }}
{% endfor %}
{% if add_generation_prompt %}assistant:{% endif %}"""


def write_model(folder, variant, seed=0, **config_changes):
    dtype, shards, extra = VARIANTS[variant]
    config = {**BASE, "vocab_size": len(PIECES), **extra}
    tensors = {name: value.astype(dtype) for name, value in _tensors(config, seed).items()}
    folder.mkdir(parents=True)
    files = {
        "config.json": config | config_changes,
        "tokenizer.json": _tokenizer(),
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "bos_token": {"__type": "AddedToken", "content": "<s>"},
            "eos_token": "</s>",
        },
    }
    if shards == 1:
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    else:
        homes = {name: f"model-{n % shards}.safetensors" for n, name in enumerate(tensors)}
        for shard in set(homes.values()):
            part = {name: tensors[name] for name in tensors if homes[name] == shard}
            save_file(part, folder / shard, {"format": "pt"})
        files["model.safetensors.index.json"] = {"metadata": {}, "weight_map": homes}
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


def _tensors(config, seed):
    hidden, inner, heads = (
        config[key] for key in ("hidden_size", "intermediate_size", "num_attention_heads")
    )
    head_dim = config.get("head_dim", hidden // heads)
    queries, keys = heads * head_dim, config.get("num_key_value_heads", heads) * head_dim
    shapes = {"model.embed_tokens": (len(PIECES), hidden), "model.norm": (hidden,)}
    if not config["tie_word_embeddings"]:
        shapes["lm_head"] = (len(PIECES), hidden)
    layer = {
        "input_layernorm": (hidden,),
        "self_attn.q_proj": (queries, hidden),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden),
        "self_attn.o_proj": (hidden, queries),
        "post_attention_layernorm": (hidden,),
        "mlp.gate_proj": (inner, hidden),
        "mlp.up_proj": (inner, hidden),
        "mlp.down_proj": (hidden, inner),
    }
    for index in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{index}.{name}": shape for name, shape in layer.items()}
    random = np.random.RandomState(seed)  # the one generator whose stream numpy never changes
    return {
        f"{name}.weight": random.normal(1 if len(shape) == 1 else 0, 0.25, shape)
        for name, shape in shapes.items()
    }


def _tokenizer():
    """Like Llama 2's: a BOS, a space that vanishes at the start, and bytes for the unknown."""
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    bos = {"SpecialToken": {"id": "<s>", "type_id": 0}}
    first, second = ({"Sequence": {"id": id, "type_id": 0}} for id in "AB")
    return {
        "version": "1.0",
        "truncation": None,
        "padding": None,
        "added_tokens": [
            {"id": id, "content": content, "special": True, **flags}
            for id, content in enumerate(SPECIAL)
        ],
        "normalizer": None,
        "pre_tokenizer": {
            "type": "Metaspace",
            "replacement": "▁",
            "prepend_scheme": "first",
            "split": False,
        },
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [bos, first],
            "pair": [bos, first, second],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}},
        },
        "decoder": {
            "type": "Sequence",
            "decoders": [
                {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
                {"type": "ByteFallback"},
                {"type": "Fuse"},
                {"type": "Strip", "content": " ", "start": 1, "stop": 0},
            ],
        },
        "model": {
            "type": "BPE",
            "unk_token": "<unk>",
            "fuse_unk": True,
            "byte_fallback": True,
            "vocab": {piece: id for id, piece in enumerate(PIECES)},
            "merges": [["▁", letter] for letter in LETTERS],
        },
    }
