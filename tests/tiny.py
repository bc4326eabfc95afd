"""Tiny checkpoints with random weights, in the shapes of real architectures."""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
SHAPE = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
GROUPED = SHAPE | {"num_key_value_heads": 2, "head_dim": 8, "max_position_embeddings": 512}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
SHAPES = {
    "llama": GROUPED,
    "qwen2": GROUPED,
    "qwen3": GROUPED,
    "mistral": GROUPED | {"sliding_window": None},
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 512},
    "gemma2": GROUPED | {"sliding_window": 16, "final_logit_softcapping": 3.0, "attn_logit_softcapping": 0.5},
    "gemma3_text": GROUPED | {"sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"]},
    "olmo2": GROUPED,
    "smollm3": GROUPED | {"no_rope_layers": [1, 0]},
    "granite": GROUPED | {"logits_scaling": 4.0, "attention_multiplier": 0.1, "embedding_multiplier": 3.0},
    "phi3": GROUPED | {"sliding_window": 40},
    "phi": SHAPE | {"max_position_embeddings": 512},
    "qwen2_moe": GROUPED | EXPERTS | {"shared_expert_intermediate_size": 24},
    "qwen3_moe": GROUPED | EXPERTS,
    # These two fail the check: one has attention sinks, and the other a convolution along the text.
    "gpt_oss": GROUPED | {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 16},
    "lfm2": GROUPED | {"layer_types": ["conv", "full_attention"]},
}


def byte_tokenizer(template=TEMPLATE):
    """A token a byte, so every non-ASCII character takes several. It adds a start token, as Llama's does."""
    words = ["<pad>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({word: i for i, word in enumerate(words)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>", pad_token="<pad>")
    tokenizer.chat_template = template
    return tokenizer


def save_tiny(folder, kind="llama", template=TEMPLATE, seed=0, generation=None, **changes):
    torch.manual_seed(seed)
    tokens = {"vocab_size": 259, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    config = AutoConfig.for_model(kind, initializer_range=0.3, **tokens, **SHAPES[kind] | changes)
    network = AutoModelForCausalLM.from_config(config).eval()
    network.generation_config.update(**generation or {})
    network.save_pretrained(folder)
    byte_tokenizer(template).save_pretrained(folder)
    return network
