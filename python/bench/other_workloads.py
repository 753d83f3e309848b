"""Programs like those of `workloads`, from which no trace was recorded and nothing was tuned."""

import random
from collections.abc import Iterator
from typing import Any

import torch
import torchvision
import transformers as tf
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import cross_entropy
from workloads import DEV, build, tokens, train

# cuDNN's attention makes a plan for each new shape, which takes longer than the step.
ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def vit_train() -> Iterator[float]:
    """Fixed shapes, in many activations of a few sizes."""
    with torch.device(DEV):
        model = torchvision.models.vit_b_16()

    def loss() -> Any:
        x = torch.randn(128, 3, 224, 224, device=DEV)
        return cross_entropy(model(x), tokens(128, 1, 1000)[:, 0])

    yield from train(model, loss, 12)


def t5_train() -> Iterator[float]:
    """Sources and targets whose lengths vary apart."""
    model = build(tf.T5ForConditionalGeneration, tf.T5Config(decoder_start_token_id=0))

    def loss() -> Any:
        lengths = random.randint(64, 512), random.randint(16, 256)
        source, target = (tokens(32, length, 32128) for length in lengths)
        with sdpa_kernel(ATTENTION):
            return model(source, labels=target, use_cache=False).loss

    yield from train(model, loss, 16)


def lstm_train() -> Iterator[float]:
    """cuDNN's large workspaces, for a new length every step."""
    with torch.device(DEV):
        embed, head = torch.nn.Embedding(20000, 1024), torch.nn.Linear(1024, 20000)
        lstm = torch.nn.LSTM(1024, 1024, 3)

    def loss() -> Any:
        x = tokens(random.randint(50, 400), 64, 20000)
        return cross_entropy(head(lstm(embed(x))[0]).flatten(0, 1), x.roll(-1, 0).flatten())

    yield from train(torch.nn.ModuleList([embed, lstm, head]), loss, 24)


def segmentation_train() -> Iterator[float]:
    """Convolutions, on crops of several sizes."""
    with torch.device(DEV):
        model = torchvision.models.segmentation.fcn_resnet50(weights_backbone=None)

    def loss() -> Any:
        side = random.choice([320, 384, 448, 512])
        x, classes = torch.randn(16, 3, side, side, device=DEV), tokens(16, side * side, 21)
        return cross_entropy(model(x)["out"].flatten(2), classes)

    yield from train(model, loss, 16)


def whisper_serve() -> Iterator[float]:
    """An encoder and a decoder, for a new batch size and length in every request."""
    model = build(tf.WhisperModel, tf.WhisperConfig(), torch.float16).eval()
    for _ in range(100):
        with torch.no_grad(), sdpa_kernel(ATTENTION):
            batch = random.randint(1, 96)
            sound = torch.randn(batch, 80, 3000, device=DEV, dtype=torch.float16)
            text = tokens(batch, random.randint(8, 448), 51865)
            hidden = model(sound, decoder_input_ids=text).last_hidden_state
        yield hidden.float().square().mean().item()


ALL = [vit_train, t5_train, lstm_train, segmentation_train, whisper_serve]
