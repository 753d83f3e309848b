"""generate() with a static cache: compiled ("static"), or not ("static-eager")."""

import sys

import torch
from transformers import LlamaConfig, LlamaForCausalLM

torch.manual_seed(0)
config = LlamaConfig(
    vocab_size=8000,
    hidden_size=256,
    intermediate_size=512,
    num_hidden_layers=1,
    num_attention_heads=4,
)
model = LlamaForCausalLM(config).cuda().eval()
prompt = torch.randint(8000, (2, 16), device="cuda")
extra = {"disable_compile": True} if sys.argv[1] == "static-eager" else {}
for _ in range(2):
    tokens = model.generate(
        prompt,
        max_new_tokens=16,
        do_sample=False,
        cache_implementation="static",
        pad_token_id=0,
        **extra,
    )
print(f"> token sum {tokens.sum().item()}")
print(f"~ peak: {torch.cuda.max_memory_reserved() >> 20}")
