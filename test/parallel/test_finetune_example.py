"""examples/finetune.py, on a tiny model that is built from a config."""

import contextlib
import io
import random
import runpy
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

import distopt.torch as dist

EXAMPLE = Path(__file__).parents[2] / "examples" / "finetune.py"
WORDS = ["<end>", *"the a cat dog sees bites chases and then sleeps café".split()]  # noqa: SIM905
STEPS = 6


def write_inputs(folder):
    import tokenizers
    import transformers

    vocabulary = {word: number for number, word in enumerate(WORDS)}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<end>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>")
    tokenizer.save_pretrained(folder / "model")
    sizes = {"n_positions": 64, "n_embd": 16, "n_layer": 1, "n_head": 2}
    config = transformers.GPT2Config(vocab_size=len(WORDS), bos_token_id=0, eos_token_id=0, **sizes)
    torch.manual_seed(0)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder / "model")

    # 25 lines leave one for an epoch's last batch, so a rank has none.
    rng = random.Random(0)
    lines = [" ".join(rng.choices(WORDS[1:], k=rng.choice([1, 2, 9, 70]))) for _ in range(25)]
    (folder / "text.txt").write_text("\n".join(lines), encoding="utf-8")


def run_example(folder, *options):
    """The losses that it prints."""
    arguments = [folder / "text.txt", "--model", folder / "model", "--lr", 0.01, *options]
    with (
        mock.patch.object(sys, "argv", [str(EXAMPLE), f"--steps={STEPS}", *map(str, arguments)]),
        contextlib.redirect_stdout(io.StringIO()) as output,
    ):
        runpy.run_path(str(EXAMPLE), run_name="__main__")
    lines = dist.broadcast_object(output.getvalue().splitlines())
    return [float(line.split()[-1]) for line in lines if line.startswith("step")]


def train_plainly(folder):
    """One process, no distopt in the update, and no padding."""
    import transformers

    model = transformers.GPT2LMHeadModel.from_pretrained(folder / "model").eval()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    lines = (folder / "text.txt").read_text(encoding="utf-8").splitlines()
    rows = [torch.tensor([[0, *map(WORDS.index, line.split()), 0][:65]]) for line in lines]
    sampler = dist.BatchSampler(rows, dist.plan_batches(12, 12, world_size=1), rank=0)
    losses = []
    for [batch] in [*sampler.steps(), *sampler.steps()]:
        logits = torch.cat([model(rows[index][:, :-1]).logits[0] for index in batch])
        labels = torch.cat([rows[index][0, 1:] for index in batch])
        loss = torch.nn.functional.cross_entropy(logits, labels)
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        losses.append(loss.item())
    return losses


@pytest.mark.ranks(2, 1)
def test_the_losses_are_those_of_one_plain_process(tmp_path):
    if dist.rank() == 0:
        write_inputs(tmp_path)
    dist.barrier()
    expected = train_plainly(tmp_path)
    # 1 rank with 1 pass, and 2 ranks with 3.
    limit = ["--micro-batch", 12 if dist.size() == 1 else 2]
    losses = run_example(tmp_path, *limit, "--save", tmp_path / "tuned")
    assert losses == pytest.approx(expected, abs=1e-5)
    assert (tmp_path / "tuned" / "model.safetensors").exists()
    if dist.size() == 2:
        usual = run_example(tmp_path, *limit, "--mean-of-means")
        assert usual[0] == losses[0]
        assert usual != pytest.approx(expected, abs=1e-3)


@pytest.fixture(scope="module")
def read_lines():
    return runpy.run_path(str(EXAMPLE))["read_lines"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_text_is_read_as_editors_save_it(read_lines, tmp_path, encoding, newline):
    path = tmp_path / "text"
    path.write_bytes(newline.join(["", "a café ", "\t", "b", ""]).encode(encoding))
    named = "utf-8-sig" if encoding == "utf-8" else encoding  # the default
    assert read_lines(path, named) == ["a café", "b"]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b" \n\n", "has no text"),
        ("a\ncafé".encode("cp1252"), "Line 2 .* not utf-8.*--encoding"),
        ("a".encode("utf-16-le"), "NUL.*--encoding"),
        ("a".encode("utf-16"), "Line 1 .* not utf-8.*--encoding"),
        (None, "larger than 64 MiB"),
    ],
)
def test_text_that_cannot_be_read_is_explained(read_lines, tmp_path, content, words):
    path = Path("/dev/zero")
    if content is not None:
        path = tmp_path / "text"
        path.write_bytes(content)
    with pytest.raises(ValueError, match=words):
        read_lines(path, "utf-8")
