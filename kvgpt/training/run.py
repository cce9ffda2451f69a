"""Everything around train.py's loop: its set-up, its batches, its records and its end."""

import math
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from kvgpt.cache.describe import attention_kind, growth, token_bytes
from kvgpt.common.console import note, progress
from kvgpt.common.device import choose_dtype, clock, device_name, dtype_name, peak_memory
from kvgpt.common.display import Shown, in_notebook
from kvgpt.common.errors import UserError
from kvgpt.common.processes import Processes
from kvgpt.common.tidy import leaving_no_trace, training_on
from kvgpt.common.units import counted
from kvgpt.data.corpus import hold_out_chats, prepare, training_batch
from kvgpt.evaluate import Score
from kvgpt.fast.paths import PLAIN
from kvgpt.options import TrainOptions
from kvgpt.storage import checkpoint
from kvgpt.storage.manifest import Training, read_manifest
from kvgpt.storage.weights import count_parameters
from kvgpt.training import setup
from kvgpt.training.chats import at_full_length, in_passes, reply_tokens
from kvgpt.training.loss import BatchLoss, Loss
from kvgpt.training.metrics import Metrics, flops_per_token, summary, utilisation
from kvgpt.training.optim import Optimizer, new_scaler, scaler_state
from kvgpt.training.speed import choose_path

LOG_EVERY = 10  # reading the loss makes the CPU wait for the GPU, so it is not done at every step


@contextmanager
def start_run(options: TrainOptions, batch_loss: BatchLoss) -> Iterator["Run"]:
    processes = Processes(options.device)
    if options.batch_size % processes.size:
        raise UserError(f"batch_size must divide evenly among the {processes.size} processes")
    folder = setup.choose_folder(options)
    with leaving_no_trace(), training_on(processes.device), processes.joined(), ExitStack() as held:
        processes.from_lead(lambda: held.enter_context(checkpoint.claim(folder, options.resume)))
        plan = processes.from_lead(lambda: setup.make_plan(options, folder))
        run = Run(plan, folder, processes, batch_loss)
        with (
            processes.deferring_signals(),
            progress("training", run.steps, run.steps_done) as run.advance,
            ThreadPoolExecutor(1) as run.loader,
        ):
            yield run
        if processes.lead:
            run.finish()


class Run:
    advance: Any  # moves the progress bar
    loader: ThreadPoolExecutor

    def __init__(
        self, plan: setup.Plan, folder: Path, processes: Processes, batch_loss: BatchLoss
    ) -> None:
        # The data.
        corpus = prepare(plan.options, plan.tokenizer)
        if corpus.chats:
            plan = setup.for_chats(plan, corpus.whole())
            self.train_text, self.val_text = hold_out_chats(
                corpus.whole().chats_within(plan.context)
            )
        else:
            self.train_text, self.val_text = corpus.split()
        self.plan, self.folder, self.processes = plan, folder, processes
        self.options, self.tokenizer, self.device = plan.options, plan.tokenizer, processes.device
        self.dtype = setup.training_dtype(plan, self.device)  # the weights themselves stay in fp32
        self.checksum = corpus.checksum
        setup.check_data(plan, self.train_text, self.val_text, self.checksum)
        self.steps = setup.count_steps(plan, self.train_text)
        self.steps_done = self.first_step = plan.saved.latest.step if plan.saved else 0
        self.rows = self.options.batch_size // processes.size
        row_tokens = len(self.train_text) // len(self.train_text.starts) if plan.chats else None
        self.step_tokens = self.options.batch_size * (row_tokens or plan.context)
        self.upcoming: dict[int, Future[Tensor]] = {}

        # The model and its optimiser.
        teacher = setup.load_teacher(plan, self.device)
        memory = setup.plan_memory(plan, self.rows, len(self.val_text), self.dtype, self.device)
        self.model = setup.new_model(plan, self.device)
        self.optimizer = Optimizer(self.model, self.options, self.dtype, plan.optimizer)
        self.scaler = new_scaler(self.device, self.dtype, plan.optimizer)
        note(
            f"{count_parameters(self.model):,} parameters, {attention_kind(self.model)}; "
            f"{self.steps:,} steps of {self.describe_data()}; {device_name(self.device)}"
        )

        # The fastest way to compute the loss.
        plain = Loss(self.model, self.dtype, batch_loss, teacher, plan.chats)
        sample = self.cut_batch(0)[: self.rows]
        if plan.chats:
            sample = at_full_length(sample, plan.context)
        self.choice = choose_path(plain, sample, self.options, memory, self.steps, self.steps_done)
        self.loss = processes.parallel(self.choice.loss)
        self.reply_tokens_per_row = 0.0  # in this step's chats, over all processes
        fused = self.choice.path != PLAIN and self.device.type == "cuda"
        self.val_settings: dict[str, Any] = {
            "context": plan.context,
            "max_tokens": self.options.val_tokens,
            "compile": None if fused else False,
        }

        # The records.
        self.metrics = Metrics(folder if processes.lead else None, self.steps_done)
        self.result: dict[str, Any] = plan.saved.training["result"] if plan.saved else {}
        self.signal = 0  # the one that asked us to stop, if any has
        self.seconds = 0.0  # spent on steps, and not on validating or saving
        self.timed_from = 0.0
        self.steps_logged = self.steps_done

    def describe_data(self) -> str:
        if not self.plan.chats:
            return f"{self.step_tokens:,} tokens from {len(self.train_text):,}"
        chats = f"{counted(self.options.batch_size, 'chat')} from {len(self.train_text.starts):,}"
        if self.val_text is self.train_text:
            return f"{chats}, too few to hold any out, so validation is on them too"
        return f"{chats}, with {len(self.val_text.starts):,} more held out"

    def remaining_steps(self) -> Iterator[int]:
        self.timed_from = clock(self.device)
        while self.steps_done < self.steps and not self.signal:
            # Dropout then depends only on the step, and so is the same after a resume.
            self.processes.seed(self.options.seed, self.steps_done)
            self.steps_done += 1
            yield self.steps_done - 1

    def cut_batch(self, step: int) -> Tensor:
        options, context = self.options, self.plan.context
        tokens = training_batch(
            self.train_text, step, options.batch_size, context, options.seed, self.tokenizer.prefix
        )
        batch = torch.from_numpy(tokens)
        return batch.pin_memory() if self.device.type == "cuda" else batch

    def get_batch(self, step: int) -> Tensor:
        """Every process cuts the same batch, and takes its own rows. The next is cut meanwhile."""
        ready = self.upcoming.pop(step, None)
        batch = ready.result() if ready else self.cut_batch(step)
        self.upcoming = {step + 1: self.loader.submit(self.cut_batch, step + 1)}
        if self.plan.chats:
            self.reply_tokens_per_row = int(reply_tokens(batch)) / len(batch)
        mine = batch[self.processes.rank * self.rows :][: self.rows]
        # Only from pinned memory is it safe not to wait for the copy.
        return mine.to(self.device, non_blocking=self.device.type == "cuda")

    def micro_batches(self, batch: Tensor) -> Iterator[Tensor]:
        parts = list(batch.split(self.choice.micro_batch))
        if self.plan.chats:
            parts = in_passes(batch, room=self.choice.micro_batch * self.plan.context)
        for part in parts:
            with self.processes.accumulating(self.loss, more_to_come=part is not parts[-1]):
                yield part

    def batch_loss(self, part: Tensor) -> Tensor:
        loss: Tensor = self.loss(part)
        if self.plan.chats:  # each token of a reply counts alike, whichever part it is in
            loss = loss * (reply_tokens(part) / len(part) / self.reply_tokens_per_row)
        return loss

    @property
    def tokens_per_second(self) -> float:
        return (self.steps_done - self.first_step) * self.step_tokens / self.seconds

    def saving(self) -> bool:
        last = bool(self.signal) or self.steps_done == self.steps
        return last or self.steps_done % self.options.save_every == 0

    def time_to_save(self) -> bool:
        return self.saving() and self.processes.lead

    def log(self, loss: Tensor) -> None:
        """After every step. It is also where a Ctrl-C is noticed."""
        self.signal, done = self.processes.told_to_stop(), self.steps_done
        if not (self.saving() or done % LOG_EVERY == 0 or done == self.first_step + 1):
            return
        value = self.require_finite(self.processes.mean(loss))
        self.seconds += clock(self.device) - self.timed_from
        rate = self.tokens_per_second
        self.metrics.add(step=done, train_loss=value, tokens_per_second=rate)
        self.advance(
            done - self.steps_logged, f"step {done:,}  loss {value:.3f}  {rate:,.0f} tokens/s"
        )
        self.steps_logged, self.timed_from = done, clock(self.device)

    def require_finite(self, loss: float) -> float:
        if not math.isfinite(loss):
            raise UserError(
                f"the loss is {loss} at step {self.steps_done}. Nothing was saved over the last "
                "good checkpoint. Start a new run with a lower --muon-lr and --adam-lr"
            )
        return loss

    def save(self, score: Score) -> None:
        step = self.steps_done
        self.metrics.add(step=step, val_loss=self.require_finite(score.loss))
        self.result = self.measured(score)
        record: Training = {
            "options": self.options.shareable() | {"steps": self.steps},
            "context": self.plan.context,
            "tokens": step * self.step_tokens,
            "checksum": self.checksum,
            "result": self.result,
        }
        state = self.optimizer.state | scaler_state(self.scaler)
        checkpoint.save(self.folder, self.model, self.tokenizer, step, score.loss, state, record)
        self.timed_from = clock(self.device)

    def measured(self, score: Score) -> dict[str, Any]:
        cache_dtype = choose_dtype(self.options.dtype, self.device)  # what generate.py would use
        flops = flops_per_token(self.model, self.plan.context) * self.tokens_per_second
        return {
            "val_loss": score.loss,
            "val_bits_per_byte": score.bits_per_byte,
            "val_tokens": score.tokens,
            "tokens_per_second": self.tokens_per_second,
            "mfu": utilisation(flops / self.processes.size, self.device),
            "parameters": count_parameters(self.model),
            "cache_bytes_per_token": token_bytes(self.model, dtype=cache_dtype),
            "cache_growth": growth(self.model, dtype=cache_dtype),
            "cache_dtype": dtype_name(cache_dtype),
            "peak_memory_bytes": peak_memory(self.device),
            "estimated_memory_bytes": self.choice.estimated_bytes,
            "micro_batch": self.choice.micro_batch,
            "dtype": dtype_name(self.dtype),
            "path": self.choice.path,
            "step": self.steps_done,
        }

    def finish(self) -> None:
        best = read_manifest(self.folder).best
        self.result |= {"best_step": best.step, "best_val_loss": best.val_loss}
        self.result |= {"out": str(self.folder), "signal": self.signal}
        note(summary(self.result))
        if self.signal:
            note(f"to go on: kvgpt train --out {self.folder} --resume")
        elif self.options.plot:
            self.metrics.plot(self.folder / "loss.png")
        if in_notebook():
            self.result = Shown(self.result, f"saved in {self.folder}", self.folder / "loss.png")
