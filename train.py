"""Train a GPT to predict the next token.

    python train.py configs/quick.toml --data my.txt --n-kv-head 1
    torchrun --nproc-per-node 8 train.py configs/gpt2-124m.toml

or from Python:

    result = train(TrainOptions.from_file("quick", data="my.txt", n_kv_head=1))

Each step takes a batch of text, computes the model's logits and their cross-entropy, runs the
backward pass, and updates the weights. Now and then the model is evaluated and saved. The set-up,
and the work of resuming and of sharing a run among GPUs, is in kvgpt/training/.
"""

if __name__ == "__main__":  # This comes first, so that --help need not wait for torch.
    from kvgpt.cli.main import script

    script("train")

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kvgpt.evaluate import evaluate
from kvgpt.model import GPT
from kvgpt.options import TrainOptions
from kvgpt.training.loss import MeanOverTokens
from kvgpt.training.optim import schedule
from kvgpt.training.run import Run, start_run


def batch_loss(model: GPT, batch: Tensor, mean_over_tokens: MeanOverTokens) -> Tensor:
    """How badly the model predicts a batch, which is B rows of T + 1 consecutive tokens."""
    # The model reads the first T tokens of a row. At each one, the right answer is the next one.
    inputs = batch[:, :-1]  # (B, T)
    targets = batch[:, 1:]  # (B, T)
    features = model.features(inputs)  # (B, T, C)

    # The logits of a whole batch can take gigabytes, so this calls `token_loss` on some of the
    # tokens at a time. In a chat, it takes only the tokens of the replies.
    return mean_over_tokens(token_loss, model, features, targets)


def token_loss(model: GPT, features: Tensor, targets: Tensor) -> Tensor:
    """The cross-entropy: the mean of -log(the probability that the model gave the right token)."""
    logits = model.logits(features)  # (tokens, vocab_size)
    return F.cross_entropy(logits.float(), targets)


def train_step(run: Run, batch: Tensor, step: int) -> Tensor:
    """Update the weights once, and return the batch's loss."""
    # A large batch goes through the model in parts. Their gradients add up.
    total = torch.zeros((), device=batch.device)
    for part in run.micro_batches(batch):
        # This is `batch_loss`, in 16 bits and compiled where that is faster.
        loss = run.batch_loss(part) * (len(part) / len(batch))

        # The backward pass finds how each weight would change the loss. Small gradients vanish in
        # float16, so there the scaler multiplies the loss first. Otherwise it does nothing.
        run.scaler.scale(loss).backward()
        total += loss.detach()

    # Undo the scaling, and shrink the gradients if they are unusually large.
    run.scaler.unscale_(run.optimizer)
    torch.nn.utils.clip_grad_norm_(run.optimizer.weights, max_norm=1.0)

    # Move every weight a little, in the direction that lowers the loss.
    run.optimizer.lr_multiplier = schedule(step, run.steps, run.options.warmup, run.options.decay)
    run.scaler.step(run.optimizer)
    run.scaler.update()
    run.optimizer.zero_grad()
    return total


def train(options: TrainOptions) -> dict[str, Any]:
    """Train and save. Returns what `--json` prints (under torchrun, on the first process)."""
    with start_run(options, batch_loss) as run:
        for step in run.remaining_steps():
            batch = run.get_batch(step)
            loss = train_step(run, batch, step)
            run.log(loss)

            if run.time_to_save():
                # The loss on text that it has never trained on shows what the model has learned.
                score = evaluate(run.model, run.tokenizer, run.val_text, **run.val_settings)
                run.save(score)
    return run.result
