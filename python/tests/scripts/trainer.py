"""from_pretrained, then a transformers Trainer with its memory metrics on."""

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments, set_seed

set_seed(0)
config = LlamaConfig(
    vocab_size=16000,
    hidden_size=512,
    intermediate_size=1408,
    num_hidden_layers=2,
    num_attention_heads=8,
)
LlamaForCausalLM(config).save_pretrained("base")
model = LlamaForCausalLM.from_pretrained("base", device_map="auto")
rows = [torch.randint(16000, (512,)) for _ in range(48)]
data = [{"input_ids": row, "labels": row} for row in rows]
arguments = TrainingArguments(
    "out",
    per_device_train_batch_size=8,
    num_train_epochs=1,
    bf16=True,
    skip_memory_metrics=False,
    gradient_checkpointing=True,
    save_steps=6,
    report_to="none",
    disable_tqdm=True,
)
trainer = Trainer(model, arguments, train_dataset=data, eval_dataset=data[:16])
metrics = trainer.train().metrics | trainer.evaluate()
print(">", sorted(key for key in metrics if "mem_gpu" in key))
print(f"> loss {metrics['train_loss']:.5f}")
print(f"~ peak: {torch.cuda.max_memory_reserved() >> 20}")
