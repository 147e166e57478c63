"""Tiny transformers with random weights and a byte-level tokenizer."""

from pathlib import Path

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{{ '\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant{{ '\n' }}{% endif %}"
)
EXPERTS = {"num_experts_per_tok": 2}
ALTERNATING = {"sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"] * 2}
ARCHITECTURES = {
    "llama": {},
    "qwen2": {},
    "qwen3": {},
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 16, **EXPERTS},
    "mistral": {"sliding_window": 12},
    "mixtral": {"num_local_experts": 4, "sliding_window": 12, **EXPERTS},
    "gemma": {},
    "gemma2": ALTERNATING,
    "gemma3_text": ALTERNATING,
    "gpt2": {},
    "olmo2": {},
    "phi3": {"sliding_window": 12},
    "granite": {"logits_scaling": 2.0, "attention_multiplier": 0.2},
    "granitemoehybrid": {
        "layer_types": ["attention"] * 4,
        "position_embedding_type": "rope",
        "num_local_experts": 0,
        "shared_intermediate_size": 64,
        "mamba_n_heads": 8,
        "embedding_multiplier": 12,
        "residual_multiplier": 0.26,
        "attention_multiplier": 0.2,
        "logits_scaling": 4,
    },
    "smollm3": {},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
}


def byte_tokenizer(template=CHATML, special=()):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    symbols = ["<|pad|>", "<|im_start|>", "<|im_end|>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = Tokenizer(models.BPE({symbol: id for id, symbol in enumerate(symbols)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        pad_token="<|pad|>",
        bos_token="<|im_start|>",
        eos_token="<|im_end|>",
        extra_special_tokens=list(special),
        chat_template=template,
    )


def save_tiny_model(folder: Path, architecture="llama", seed=0, tokenizer=None, **overrides) -> str:
    """Four layers, 32 wide, with a context of 4,096 bytes."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    tokenizer = tokenizer or byte_tokenizer()
    settings = {
        "vocab_size": len(tokenizer),
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 4,
        "num_attention_heads": 4,
        "num_key_value_heads": 4 if architecture == "gpt2" else 2,
        "head_dim": 8,
        "max_position_embeddings": 4096,
        "initializer_range": 0.15,
        "pad_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    config = AutoConfig.for_model(architecture, **settings | ARCHITECTURES[architecture] | overrides)
    torch.manual_seed(seed)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def save_clear_model(folder: Path) -> str:
    """A tiny model whose blocks add nothing, so that a token's state is its embedding, of length 1."""
    from safetensors.numpy import load_file, save_file

    folder = save_tiny_model(folder)
    file = Path(folder) / "model.safetensors"
    weights = {name: value * ("proj" not in name) for name, value in load_file(file).items()}
    embeddings = weights["model.embed_tokens.weight"]
    embeddings /= (embeddings**2).sum(1, keepdims=True) ** 0.5 + 1e-9
    save_file(weights, file, {"format": "pt"})
    return folder
