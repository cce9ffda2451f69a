"""Train a GPT: data, model, optimiser, and then step, evaluate and save until done.

    python train.py configs/quick.toml --data my.txt --n-kv-head 1
    torchrun --nproc-per-node 8 train.py configs/gpt2-124m.toml

or from Python:

    result = train(TrainOptions.from_file("quick", data="my.txt", n_kv_head=1))
"""

if __name__ == "__main__":  # first, so that --help need not wait for torch
    from kvgpt.cli import script

    script("train")

import math
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from kvgpt import checkpoint
from kvgpt.anatomy import attention_kind, measure
from kvgpt.console import note, progress
from kvgpt.corpus import prepare, training_batch
from kvgpt.device import choose_dtype, clock, device_name, dtype_name, peak_memory
from kvgpt.errors import UserError
from kvgpt.evaluate import evaluate
from kvgpt.fast.training import choose_path
from kvgpt.loss import Loss
from kvgpt.metrics import Metrics, flops_per_token, summary, utilisation
from kvgpt.optim import Optimizer, schedule
from kvgpt.options import TrainOptions
from kvgpt.plan import (
    Plan,
    check_data,
    choose_folder,
    count_steps,
    load_teacher,
    make_plan,
    new_model,
    plan_memory,
    training_dtype,
)
from kvgpt.tidy import leaving_no_trace, training_on
from kvgpt.weights import count_parameters
from kvgpt.world import World

LOG_EVERY = 10  # reading the loss makes the CPU wait for the GPU, so not on every step


def train(options: TrainOptions) -> dict[str, Any]:
    """Train and save. Returns what `--json` prints (under torchrun, on the first process)."""
    world = World(options.device)
    if options.batch_size % world.size:
        raise UserError(f"batch_size must divide evenly among the {world.size} processes")
    folder = choose_folder(options)
    with leaving_no_trace(), training_on(world.device), world.joined(), ExitStack() as held:
        world.from_lead(lambda: held.enter_context(checkpoint.claim(folder, options.resume)))
        return run(world.from_lead(lambda: make_plan(options, folder)), folder, world)


def run(plan: Plan, folder: Path, world: World) -> dict[str, Any]:
    options, context, device = plan.options, plan.context, world.device
    dtype = training_dtype(plan, device)  # the weights themselves stay in fp32

    # Data. Every process cuts the same batch, and takes its own rows of it.
    corpus = prepare(options, plan.tokenizer)
    train_text, val_text = corpus.split()
    check_data(plan, train_text, val_text, corpus.checksum)
    steps, rows = count_steps(plan, train_text), options.batch_size // world.size

    def get_batch(step: int) -> Tensor:
        tokens = training_batch(
            train_text, step, options.batch_size, context, options.seed, plan.tokenizer.prefix
        )
        mine = torch.from_numpy(tokens[world.rank * rows :][:rows])
        return mine.pin_memory() if device.type == "cuda" else mine

    # Model and optimiser.
    teacher = load_teacher(plan, device)
    memory = plan_memory(plan, rows, len(val_text), dtype, device)
    model = new_model(plan, device)
    optimizer = Optimizer(model, options, dtype, plan.optimizer)
    step = first_step = plan.saved.latest.step if plan.saved else 0
    step_tokens, flops = options.batch_size * context, flops_per_token(model, context)
    note(
        f"{count_parameters(model):,} parameters, {attention_kind(model)}; {steps:,} steps "
        f"of {step_tokens:,} tokens from {len(train_text):,}; {device_name(device)}"
    )
    loss_of, path, micro_batch, estimate = choose_path(
        Loss(model, dtype, teacher), get_batch(0), options, memory, steps, step
    )
    parallel_loss_of = world.parallel(loss_of)
    metrics = Metrics(folder if world.lead else None, step)

    def train_step(batch: Tensor, step: int) -> Tensor:
        """Each row has T + 1 tokens: the model reads the first T, and must predict the last T.

        The loss is its surprise at the true tokens (cross-entropy, in kvgpt/loss.py).
        """
        world.seed(options.seed, step)  # so that dropout, too, is the same after a resume
        total, parts = torch.zeros((), device=device), batch.split(micro_batch)
        for part in parts:
            with world.accumulating(parallel_loss_of, more_to_come=part is not parts[-1]):
                loss = parallel_loss_of(part) * (len(part) / rows)
                optimizer.backward(loss)
            total += loss.detach()
        optimizer.step(schedule(step, steps, options.warmup, options.decay))
        return total

    def require_finite(loss: float, step: int) -> float:
        if not math.isfinite(loss):
            raise UserError(
                f"the loss is {loss} at step {step}. Nothing was saved over the last good "
                "checkpoint. Start a new run with a lower --muon-lr and --adam-lr"
            )
        return loss

    def evaluate_and_save(step: int, rate: float) -> dict[str, Any]:
        fused = None if path != "plain" and device.type == "cuda" else False
        score = evaluate(
            model, plan.tokenizer, val_text, context, options.val_tokens, compile=fused
        )
        metrics.add(step=step, val_loss=require_finite(score.loss, step))
        cache_dtype = choose_dtype(options.dtype, device)  # what generate.py would use
        result = {
            "val_loss": score.loss,
            "val_bits_per_byte": score.bits_per_byte,
            "val_tokens": score.tokens,
            "tokens_per_second": rate,
            "mfu": utilisation(flops * rate / world.size, device),
            "parameters": count_parameters(model),
            "cache_bytes_per_token": measure(model, 1, 1, dtype=cache_dtype),
            "cache_dtype": dtype_name(cache_dtype),
            "peak_memory_bytes": peak_memory(device),
            "estimated_memory_bytes": estimate,
            "micro_batch": micro_batch,
            "dtype": dtype_name(dtype),
            "path": path,
            "step": step,
        }
        record: checkpoint.Training = {
            "options": options.shareable() | {"steps": steps},
            "context": context,
            "tokens": step * step_tokens,
            "checksum": corpus.checksum,
            "result": result,
        }
        checkpoint.save(folder, model, plan.tokenizer, step, score.loss, optimizer.state, record)
        return result

    # The loop.
    result: dict[str, Any] = plan.saved.training["result"] if plan.saved else {}
    seconds, signal = 0.0, 0
    with (
        world.deferring_signals(),
        progress("training", steps, step) as advance,
        ThreadPoolExecutor(1) as loader,
    ):
        upcoming, start, logged = loader.submit(get_batch, step), clock(device), step
        while step < steps and not signal:
            batch, upcoming = upcoming.result(), loader.submit(get_batch, step + 1)
            loss = train_step(batch.to(device, non_blocking=device.type == "cuda"), step)
            step, signal = step + 1, world.told_to_stop()
            saving = signal or step == steps or step % options.save_every == 0
            if saving or step % LOG_EVERY == 0 or step == first_step + 1:
                value = require_finite(world.mean(loss), step)
                seconds += clock(device) - start
                rate = (step - first_step) * step_tokens / seconds
                metrics.add(step=step, train_loss=value, tokens_per_second=rate)
                advance(step - logged, f"step {step:,}  loss {value:.3f}  {rate:,.0f} tokens/s")
                if saving and world.lead:
                    result = evaluate_and_save(step, rate)
                start, logged = clock(device), step

    if world.lead:
        best = checkpoint.read_manifest(folder).best
        result |= {"best_step": best.step, "best_val_loss": best.val_loss}
        result |= {"out": str(folder), "signal": signal}
        note(summary(result))
        if signal:
            note(f"to go on: kvgpt train --out {folder} --resume")
        elif options.plot:
            metrics.plot(folder / "loss.png")
    return result
