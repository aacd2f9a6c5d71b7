"""GPT-2 and ResNet-18 from `transformers`, as modules that return their own loss."""

import torch
import transformers
from torch import Tensor, nn

WORDS, TOKENS = 8192, 64
_CLASSES = 10


def gpt2() -> nn.Module:
    tokens = {"vocab_size": WORDS, "bos_token_id": 0, "eos_token_id": 0}
    config = transformers.GPT2Config(n_positions=TOKENS, n_embd=384, n_layer=4, n_head=6, **tokens)
    return transformers.GPT2LMHeadModel(config)


class Gpt2(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.net = gpt2()

    @staticmethod
    def batch() -> Tensor:
        return torch.randint(WORDS, (2, TOKENS))

    def forward(self, tokens: Tensor) -> Tensor:
        loss: Tensor = self.net(tokens, labels=tokens, use_cache=False).loss
        return loss


class ResNet18(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        config = transformers.ResNetConfig(
            layer_type="basic",
            depths=[2, 2, 2, 2],
            hidden_sizes=[64, 128, 256, 512],
            num_labels=_CLASSES,
        )
        self.net = transformers.ResNetForImageClassification(config)

    @staticmethod
    def batch() -> Tensor:
        return torch.randn(16, 3, 32, 32)

    def forward(self, images: Tensor) -> Tensor:
        loss: Tensor = self.net(images, labels=torch.arange(len(images)) % _CLASSES).loss
        return loss


MODELS: dict[str, type[Gpt2 | ResNet18]] = {"GPT-2": Gpt2, "ResNet-18": ResNet18}
