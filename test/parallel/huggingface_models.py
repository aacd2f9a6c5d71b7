"""Tiny models of transformers, their data, and what one process makes of them in plain PyTorch."""

import contextlib
import random

import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

VOCABULARY, SEED, RATE = 23, 7, 0.02


def gpt2(seed=0):
    """The stock Trainer divides its loss by a count that includes each row's first token."""
    torch.manual_seed(seed)
    sizes = {"n_positions": 16, "n_embd": 16, "n_layer": 1, "n_head": 2}
    dropout = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    tokens = {"vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": 0}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, **dropout, **tokens))


def language_model(seed=0):
    model = gpt2(seed)
    model.loss_type = "ForCausalLM"
    return model


def classifier(seed=0):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    config = transformers.BertConfig(
        vocab_size=VOCABULARY, intermediate_size=16, initializer_range=0.3, **sizes, **dropout
    )
    return transformers.BertForSequenceClassification(config)


def with_lora(seed=0):
    import peft

    config = peft.LoraConfig(r=2, fan_in_fan_out=True, task_type="CAUSAL_LM")
    return peft.get_peft_model(language_model(seed), config)


def sentences(count, has_classes=False):
    """Of very different lengths, so that a mean of means is far from the mean."""
    rng = random.Random(count)
    rows = [rng.choices(range(1, VOCABULARY), k=rng.choice([2, 3, 12])) for _ in range(count)]
    return [{"input_ids": row, "labels": row[0] % 2 if has_classes else row} for row in rows]


def collate(samples):
    ids = pad_sequence([torch.tensor(each["input_ids"]) for each in samples], batch_first=True)
    labels = [each["labels"] for each in samples]
    labels = torch.tensor(labels) if isinstance(labels[0], int) else ids.masked_fill(ids == 0, -100)
    return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": labels}


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return iter(self.samples)


def adamw(model):
    """A large epsilon, or the rounding in a gradient of zero would move its weight."""
    trained = [param for param in model.parameters() if param.requires_grad]
    return torch.optim.AdamW(trained, lr=RATE, eps=1e-2, weight_decay=0.0)


def arguments(folder, **changes):
    settings = {
        "learning_rate": RATE,
        "adam_epsilon": 1e-2,
        "num_train_epochs": 2,
        "seed": SEED,
        "logging_steps": 1,
        "save_strategy": "no",
        "disable_tqdm": True,
        "dataloader_pin_memory": False,
    }
    return transformers.TrainingArguments(str(folder), **settings | changes)


def batches_of(samples, size, epochs=2, shuffles=True):
    for epoch in range(epochs):
        generator = torch.Generator().manual_seed(SEED + epoch)
        order = torch.randperm(len(samples), generator=generator) if shuffles else None
        ordered = samples if order is None else [samples[index] for index in order]
        yield from (collate(ordered[i : i + size]) for i in range(0, len(samples), size))


def train_plainly(model, batches, max_norm=1.0, decays=True, autocast=None, then=None):
    """Returns each update's loss and norm. `then` edits the gradients after the clip."""
    batches, optimizer, history = list(batches), adamw(model), []
    for step, batch in enumerate(batches):
        optimizer.param_groups[0]["lr"] = RATE * (1 - decays * step / len(batches))
        with torch.autocast("cpu", autocast) if autocast else contextlib.nullcontext():
            loss = model(**batch).loss
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), max_norm)
        if then:
            then(model.parameters())
        optimizer.step()
        optimizer.zero_grad()
        history.append((loss.item(), norm.item()))
    return history


def history_of(trainer):
    return [(row["loss"], row["grad_norm"]) for row in trainer.state.log_history if "loss" in row]


def assert_alike(model, expected, tolerance=1e-5):
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=tolerance)
