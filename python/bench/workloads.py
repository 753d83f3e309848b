"""The PyTorch programs that the bundled traces were recorded from.

They have random weights, and download nothing. Each is a generator that yields one float (a loss or
a checksum) per step.
"""

import random
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers as tf

DEV = "cuda"


def build(cls: Any, config: Any, dtype: Any = torch.float32) -> Any:
    with torch.device(DEV):
        return cls(config).to(dtype)


def tokens(batch: int, length: int, vocab: int) -> Any:
    return torch.randint(0, vocab, (batch, length), device=DEV)


def train(model: Any, losses: Callable[[], Any], steps: int) -> Iterator[float]:
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-4)
    model.train()
    for _ in range(steps):
        with torch.autocast(DEV, torch.bfloat16):
            loss = losses()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none=True)
        yield loss.item()


def llama(layers: int = 12) -> Any:
    return tf.LlamaConfig(
        hidden_size=1536,
        intermediate_size=4096,
        num_hidden_layers=layers,
        num_attention_heads=12,
        num_key_value_heads=4,
        vocab_size=32000,
        max_position_embeddings=8192,
    )


def gpt2_train() -> Iterator[float]:
    """Fixed shapes."""
    model = build(tf.GPT2LMHeadModel, tf.GPT2Config())

    def loss() -> Any:
        x = tokens(8, 1024, 50257)
        return model(x, labels=x).loss

    yield from train(model, loss, 8)


def llama_varlen_train() -> Iterator[float]:
    """A new sequence length every step, with activation checkpointing."""
    model = build(tf.LlamaForCausalLM, llama())
    model.gradient_checkpointing_enable()

    def loss() -> Any:
        x = tokens(8, random.randint(200, 2048), 32000)
        return model(x, labels=x, use_cache=False).loss

    yield from train(model, loss, 16)


def moe_train() -> Iterator[float]:
    """Expert batches whose sizes depend on the data."""
    config = tf.MixtralConfig(
        hidden_size=1024,
        intermediate_size=2048,
        num_hidden_layers=4,
        num_attention_heads=8,
        num_key_value_heads=4,
        vocab_size=32000,
    )
    config._experts_implementation = "eager"
    model = build(tf.MixtralForCausalLM, config)

    def loss() -> Any:
        x = tokens(8, 1024, 32000)
        return model(x, labels=x, use_cache=False).loss

    yield from train(model, loss, 10)


def resnet50_train() -> Iterator[float]:
    """Convolution workspaces beside activations."""
    import torchvision

    model = torchvision.models.resnet50().to(DEV)

    def loss() -> Any:
        x = torch.randn(128, 3, 224, 224, device=DEV)
        return torch.nn.functional.cross_entropy(model(x), tokens(128, 1, 1000)[:, 0])

    yield from train(model, loss, 8)


def llama_generate() -> Iterator[float]:
    """A key-value cache that grows by one token at a time."""
    model = build(tf.LlamaForCausalLM, llama(6), torch.bfloat16).eval()
    for _ in range(5):
        x = tokens(random.randint(16, 64), random.randint(100, 1500), 32000)
        out = model.generate(
            x,
            attention_mask=torch.ones_like(x),
            max_new_tokens=32,
            min_new_tokens=32,
            do_sample=False,
            pad_token_id=0,
        )
        yield float(out.sum())


def bert_serve() -> Iterator[float]:
    """Inference with a new batch size and length for every request."""
    model = build(tf.BertModel, tf.BertConfig(), torch.float16).eval()
    for _ in range(150):
        with torch.no_grad():
            x = tokens(random.randint(1, 256), random.randint(8, 512), 30522)
            yield model(x).pooler_output.float().sum().item()


def gnn_train() -> Iterator[float]:
    """A new graph every step."""
    from torch_geometric.nn import GAT

    model = GAT(128, 256, 3, 47, heads=4).to(DEV)

    def loss() -> Any:
        nodes = random.randint(20_000, 120_000)
        edges = torch.randint(0, nodes, (2, nodes * random.randint(4, 12)), device=DEV)
        out = model(torch.randn(nodes, 128, device=DEV), edges)
        return torch.nn.functional.cross_entropy(out, tokens(nodes, 1, 47)[:, 0])

    yield from train(model, loss, 40)


def streams_serve() -> Iterator[float]:
    """Requests dealt to four streams in turn."""
    model = build(tf.BertModel, tf.BertConfig(), torch.float16).eval()
    streams = [torch.cuda.Stream() for _ in range(4)]
    torch.cuda.synchronize()
    for request in range(100):
        with torch.no_grad(), torch.cuda.stream(streams[request % 4]):
            x = tokens(random.randint(1, 256), random.randint(8, 512), 30522)
            yield model(x).pooler_output.float().sum().item()


ALL = [
    gpt2_train,
    llama_varlen_train,
    moe_train,
    resnet50_train,
    llama_generate,
    bert_serve,
    gnn_train,
    streams_serve,
]
