"""Fine-tunes a language model with LoRA and Trainer, with the same result on any number of ranks.

    mpirun -n 2 python examples/lora.py my_text.txt --batch 12 --micro-batch 2 --save adapter

Each line is one sample, as in finetune.py, which reads the file and downloads the model for this
example too. It needs the `huggingface` extra, and peft.
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import peft
import transformers
from finetune import PADDING, encode, fail, load_model, positive, read_lines
from torch import Tensor, nn

import distopt.torch as dist
from distopt.torch.huggingface import Trainer


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("text", type=Path, help="a file with one sample a line")
    add("--encoding", default="utf-8-sig", help="of the file; the default is UTF-8")
    add("--model", default="distilbert/distilgpt2", help="a Hugging Face name, or a folder")
    add("--batch", type=positive, default=12, help="lines per update, over all ranks")
    add("--micro-batch", type=positive, default=4, help="the most lines in one pass")
    add("--max-tokens", type=positive, default=64, help="longer lines are cut")
    add("--steps", type=positive, default=30, help="the number of updates")
    add("--lr", type=float, default=1e-3, help="the first learning rate, which falls to zero")
    add("--lora-rank", type=positive, default=8, help="the rank of the trained matrices")
    add("--save", type=Path, help="a folder for the adapter")
    return parser.parse_args()


def lines_per_pass(batch: int, most: int) -> int:
    """Trainer gives every pass on every rank as many."""
    own, rest = divmod(batch, dist.size())
    if rest:
        raise ValueError(f"--batch must be a multiple of the {dist.size()} ranks, not {batch}.")
    return max(count for count in range(1, min(own, most) + 1) if own % count == 0)


def with_lora(model: Any, rank: int) -> Any:
    # Without dropout, whose masks would depend on how the batch is divided.
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
    is_transposed = any(isinstance(each, transformers.Conv1D) for each in model.modules())
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=rank, fan_in_fan_out=is_transposed)
    transformers.set_seed(0)
    return peft.get_peft_model(model, config)


def main() -> None:
    args = parse_arguments()
    dist.init()
    try:
        if not 0 <= args.lr < float("inf"):
            raise ValueError(f"--lr must be zero or more, and finite, not {args.lr}.")
        lines = read_lines(args.text, args.encoding)
        size = lines_per_pass(args.batch, args.micro_batch)
        model, tokenizer = load_model(args.model, args.max_tokens)
        model = with_lora(model, args.lora_rank)
        if args.save and dist.rank() == 0:
            args.save.mkdir(parents=True, exist_ok=True)
    except (OSError, ValueError) as error:
        fail(error)

    def collate(batch: list[str]) -> dict[str, Tensor]:
        rows = encode(batch, tokenizer, args.max_tokens)[:, : args.max_tokens]
        return {"input_ids": rows.clamp(min=0), "attention_mask": rows != PADDING, "labels": rows}

    with tempfile.TemporaryDirectory() as unsaved:
        arguments = transformers.TrainingArguments(
            str(args.save or unsaved),
            per_device_train_batch_size=size,
            gradient_accumulation_steps=args.batch // (size * dist.size()),
            max_steps=args.steps,
            learning_rate=args.lr,
            logging_steps=1,
            save_strategy="no",
            disable_tqdm=True,
            dataloader_pin_memory=False,
        )
        trainer = Trainer(model, arguments, collate, lines)
        trainer.train()
        trainer.save_model()  # on rank 0


if __name__ == "__main__":
    main()
