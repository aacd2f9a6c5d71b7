"""Fine-tunes a language model on a text file, with the same result on any number of ranks.

    mpirun -n 2 python examples/finetune.py my_text.txt --batch 12 --micro-batch 2

Each line is one sample, and blank lines are skipped. Lines differ in length, so a micro-batch is
weighted by its number of tokens. The default model is downloaded from Hugging Face.
"""

import argparse
import codecs
import sys
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

import distopt.torch as dist

MAX_FILE_MIB = 64  # every rank holds the whole text
PADDING = -100  # the label that cross_entropy ignores
# UTF-32's little-endian mark begins with UTF-16's.
BYTE_ORDER_MARKS = {
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("text", type=Path, help=f"a file of up to {MAX_FILE_MIB} MiB, with one sample a line")
    add("--encoding", default="utf-8", help="of the file, unless it has a byte order mark")
    add("--model", default="distilbert/distilgpt2", help="a Hugging Face name, or a folder")
    add("--batch", type=positive, default=12, help="lines per update, over all ranks")
    add("--micro-batch", type=positive, default=4, help="the most lines in one pass")
    add("--max-tokens", type=positive, default=64, help="longer lines are cut")
    add("--steps", type=positive, default=30, help="the number of updates")
    add("--lr", type=float, default=1e-4, help="the learning rate")
    add("--mean-of-means", action="store_true", help="weight all micro-batches alike, as is usual")
    add("--save", type=Path, help="a folder for the fine-tuned model")
    return parser.parse_args()


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number of 1 or more, not {text!r}")
    return int(text)


def read_lines(path: Path, encoding: str) -> list[str]:
    with path.open("rb") as file:
        data = file.read(MAX_FILE_MIB * 2**20 + 1)
    if len(data) > MAX_FILE_MIB * 2**20:
        raise ValueError(f"{path} is larger than {MAX_FILE_MIB} MiB. Use a part of it.")
    marked = (name for mark, name in BYTE_ORDER_MARKS.items() if data.startswith(mark))
    encoding = next(marked, encoding)
    remedy = "Save it as UTF-8, or name its encoding, as in --encoding cp1252 or utf-16-le."
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(f"Line {line} of {path} is not {encoding}. {remedy}") from None
    except LookupError:
        raise ValueError(f"--encoding {encoding!r} is not a text encoding. {remedy}") from None
    if "\0" in text:
        raise ValueError(f"{path} has NUL characters, so it is not {encoding} text. {remedy}")
    lines = [line.strip() for line in text.replace("\r", "\n").split("\n") if line.strip()]
    if not lines:
        raise ValueError(f"{path} has no text.")
    return lines


def load_model(name: str, max_tokens: int) -> tuple[Any, Any]:
    import transformers  # takes seconds, so after the arguments and the file are checked

    transformers.logging.disable_progress_bar()
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    except (OSError, ValueError) as error:
        raise ValueError(
            f"--model {name!r} must be a language model on Hugging Face, or a folder with one and "
            f"its tokenizer. {error}"
        ) from None
    longest = getattr(model.config, "max_position_embeddings", max_tokens)
    if max_tokens > longest:
        raise ValueError(f"--max-tokens is {max_tokens}, but {name} takes at most {longest}.")
    if tokenizer.eos_token_id is None:
        raise ValueError(f"The tokenizer of {name} has no end-of-text token. Use another model.")
    # Without dropout, whose masks would depend on how the batch is divided.
    return model.eval(), tokenizer


def encode(lines: list[str], tokenizer: Any, max_tokens: int) -> Tensor:
    """A row for each line, between end-of-text tokens, and padded to the longest."""
    end = [tokenizer.eos_token_id]
    encoded = tokenizer(lines, add_special_tokens=False, truncation=True, max_length=max_tokens)
    rows = [torch.tensor((end + ids + end)[: max_tokens + 1]) for ids in encoded["input_ids"]]
    return nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=PADDING)


def mean_loss(model: Any, rows: Tensor) -> tuple[Tensor, int]:
    """The mean loss of a micro-batch's tokens, and their number."""
    inputs, labels = rows[:, :-1], rows[:, 1:]
    logits = model(inputs.clamp(min=0), attention_mask=inputs != PADDING, use_cache=False).logits
    loss = nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())
    return loss, int((labels != PADDING).sum())


def train(args: argparse.Namespace, model: Any, loader: DataLoader[str], passes: int) -> None:
    optimizer = dist.DistributedOptimizer(
        torch.optim.AdamW(model.parameters(), lr=args.lr, fused=True),
        model.named_parameters(),
        backward_passes_per_step=passes,
        clip=dist.ClipNorm(1.0),
    )
    step = 0
    while True:
        for micro_batches in loader.batch_sampler.steps(loader):
            # The log has the true mean over the tokens, whichever way the update is weighted.
            logged = dist.WeightedMean()
            for rows in micro_batches:
                loss, tokens = mean_loss(model, rows)
                optimizer.backward(loss, weight=1 if args.mean_of_means else tokens)
                logged.add({"loss": loss}, weight=tokens)
            optimizer.step()
            optimizer.zero_grad()
            step += 1
            report(f"step {step} loss {logged.compute()['loss']:.6f}")
            if step == args.steps:
                return


def report(line: str) -> None:
    if dist.rank() == 0:
        print(line, flush=True)


def fail(error: Exception) -> NoReturn:
    sys.exit(f"rank {dist.rank()}: {error}")


def main() -> None:
    args = parse_arguments()
    dist.init()
    try:
        if not 0 <= args.lr < float("inf"):
            raise ValueError(f"--lr must be zero or more, and finite, not {args.lr}.")
        lines = read_lines(args.text, args.encoding)
        plan = dist.plan_batches(args.batch, args.micro_batch)
        model, tokenizer = load_model(args.model, args.max_tokens)
        if args.save and dist.rank() == 0:
            args.save.mkdir(parents=True, exist_ok=True)
    except (OSError, ValueError) as error:
        fail(error)

    report(f"lines {len(lines)}, ranks {dist.size()}, passes {plan.passes}")
    loader = DataLoader(
        lines,
        batch_sampler=dist.BatchSampler(lines, plan),
        collate_fn=lambda batch: encode(batch, tokenizer, args.max_tokens),
    )
    train(args, model, loader, plan.passes)
    if args.save and dist.rank() == 0:
        model.save_pretrained(args.save)
        tokenizer.save_pretrained(args.save)


if __name__ == "__main__":
    main()
