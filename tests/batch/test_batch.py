import json
import random
from collections import Counter
from pathlib import Path

import pytest
import torch
from conftest import tiny
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from kvgpt.batch.blocks import BlockManager, Sequence
from kvgpt.batch.engine import Engine, batch
from kvgpt.batch.scheduler import Job, Scheduler
from kvgpt.cache.kinds import Kind
from kvgpt.cache.paged import Pool
from kvgpt.common.errors import UserError
from kvgpt.generate import generate
from kvgpt.load import load
from kvgpt.size import size
from kvgpt.storage import checkpoint
from kvgpt.tokens.tokenizer import Tokenizer

BYTES, PER_TOKEN = Tokenizer(), 256
requests = st.fixed_dictionaries(
    {
        "prompt": st.builds(
            str.__add__,
            st.sampled_from(["", "a common beginning, ", "abcd"]),
            st.text("ab", max_size=9),
        ),
        "max_new_tokens": st.integers(0, 18),
        "temperature": st.sampled_from([0.0, 1.0]),
        "num_samples": st.integers(1, 2),
    }
)


def served(model, rows, tokens, **more):
    return batch(
        model,
        BYTES,
        rows,
        **{"cache_memory": str(tokens * PER_TOKEN), "block_size": 4, "seed": 3} | more,
    )


def ids(result):
    return [row["token_ids"] for row in result["completions"]]


@settings(max_examples=25)
@given(
    st.lists(requests, min_size=1, max_size=6),
    st.integers(48, 120),
    st.sampled_from([{}, {"window": 5}, {"attention": "latent"}, {"context": 16}]),
    st.booleans(),
)
def test_each_request_gets_the_tokens_it_gets_alone(rows, pool, shape, fast):
    model = tiny(**shape)
    alone = [generate(model, BYTES, seed=3, **row).completions for row in rows]
    assert ids(served(model, rows, pool, compile=fast)) == [
        c.token_ids for found in alone for c in found
    ]


@pytest.mark.parametrize("window", [0, 37])
def test_a_full_pool_pauses_and_nothing_changes(window):
    rows = [{"prompt": f"request {i}", "max_new_tokens": 40, "ignore_eos": True} for i in range(6)]
    rows += [rows[0] | {"num_beams": 3, "max_new_tokens": 16}] * 2
    tight, roomy = (served(tiny(window=window), rows, tokens) for tokens in (72, 2000))
    assert (tight["preemptions"] > 0, roomy["preemptions"]) == (True, 0)
    assert ids(tight) == ids(roomy)
    assert tight["cache_bytes_allocated"] == 72 * PER_TOKEN


@pytest.mark.parametrize("setting", [{"num_samples": 4}, {"num_beams": 4}])
def test_samples_and_beams_share_the_prompt(setting):
    result = served(
        tiny(), [{"prompt": "x" * 81, "max_new_tokens": 8, "ignore_eos": True} | setting], 2000
    )
    assert result["prefill_tokens"] == 80
    assert result["saved_by_sharing"] > 0.6


def test_a_window_takes_only_its_own_blocks():
    model, settings = tiny(window=8), {"max_new_tokens": 90, "ignore_eos": True}
    result = served(model, [{"prompt": str(i)} for i in range(8)], 8 * 12, **settings)
    assert (result["peak_concurrency"], result["preemptions"]) == (8, 0)
    assert (
        ids(result)[7] == generate(model, BYTES, "7", seed=3, **settings).completions[0].token_ids
    )


def test_chats_at_once_agree_with_size():
    checkpoint.save(Path("run"), tiny(), BYTES)
    rows = [{"prompt": f"{i:<30}", "max_new_tokens": 3, "ignore_eos": True} for i in range(20)]
    predicted = size("run", tokens=32, dtype="float32", cache_memory=str(300 * PER_TOKEN))[
        "sequences"
    ]
    assert served(tiny(), rows, 300, block_size=16)["peak_concurrency"] == predicted == 9
    assert served(tiny(), rows, 300, block_size=16, reserve=True)["peak_concurrency"] == 2


@pytest.mark.hub
def test_beam_search_matches_transformers_on_gpt2():
    transformers, name = pytest.importorskip("transformers"), "openai-community/gpt2"
    (model, tokenizer), prompts = (
        load(name, "cpu", "float32"),
        ["The meaning of life is", "Thanks for reading!\n"],
    )
    rows = [{"prompt": prompt, "num_beams": 3, "max_new_tokens": 14} for prompt in prompts]
    theirs = transformers.AutoModelForCausalLM.from_pretrained(name)
    for prompt, ours in zip(
        prompts, ids(batch(model, tokenizer, rows, cache_memory="20MB")), strict=True
    ):
        tokens = torch.tensor([tokenizer.encode(prompt)])
        assert (
            ours
            == theirs.generate(tokens, num_beams=3, max_new_tokens=14)[
                0, tokens.shape[1] :
            ].tolist()
        )


GROWING, STATE = Kind(2), Kind(2, capacity=2, slots=[0, 1] * 6)
RING = Kind(2, capacity=3, slots=[0] + [1, 2] * 6)  # one sink, and a window of two


class Serving(RuleBasedStateMachine):
    """The real scheduler over a mock pool, in which each slot remembers the text up to it."""

    @initialize(
        kinds=st.sampled_from([[GROWING], [RING], [STATE, GROWING], [GROWING, RING, STATE]])
    )
    def start(self, kinds):
        counts = [3 * kind.blocks_for(10) + 1 for kind in kinds]
        self.blocks, self.patch = BlockManager(kinds, counts, self.copy), pytest.MonkeyPatch()
        self.patch.setattr("kvgpt.batch.scheduler.SHORTEST_SNAPSHOT", 1)
        self.scheduler, self.slots, self.arrivals = Scheduler(self.blocks, 6, chunk=5), {}, 0

    def copy(self, copies):
        self.slots |= {
            (kind, target, i): self.slots.get((kind, source, i))
            for kind, source, target in copies
            for i in range(2)
        }

    def places(self, sequence, at):
        for number, kind in enumerate(self.blocks.kinds):
            block, within = divmod(kind.slots[at] if kind.capacity else at, 2)
            yield number, sequence.tables[number][block], within

    def write(self, sequence, at, writers):
        """Only `writers` may point at the block, and all that went before must be there."""
        newest = {place: i for i in range(at) for place in self.places(sequence, i)}
        assert all(self.slots[place] == sequence.tokens[: i + 1] for place, i in newest.items())
        for kind, block, within in self.places(sequence, at):
            holders = self.blocks.each[kind].holders[block]
            assert holders == sum(block in s.tables[kind] for s in writers)
            self.slots[kind, block, within] = sequence.tokens[: at + 1]

    @rule(prompt=st.lists(st.integers(0, 1), min_size=1, max_size=7), width=st.integers(1, 3))
    def arrive(self, prompt, width):
        self.scheduler.add(Job(self.arrivals, [Sequence(prompt)], 10, width))
        self.arrivals += 1

    @rule(rng=st.randoms(use_true_random=False))
    def step(self, rng):
        for sequence, end in self.scheduler.prefills():
            (job,) = [job for job in self.scheduler.running if sequence in job.sequences]
            for at in range(sequence.stored, end):
                self.write(sequence, at, job.sequences)  # paused beams wait for this very write
        for job in self.scheduler.decodes():
            for s in job.sequences:
                self.write(s, s.stored, [s])
                self.blocks.mark_stored(s, s.stored + 1)
            parents = job.sequences
            job.sequences = [self.blocks.fork(rng.choice(parents)) for _ in range(job.width)]
            for child in job.sequences:
                child.tokens.append(rng.randint(0, 1))
            for parent in parents:
                self.blocks.release(parent)
            if len(parents[0].tokens) == 10:
                self.scheduler.remove(job)

    @invariant()
    def no_block_leaks_or_is_freed_twice(self):
        sequences = [s for job in self.scheduler.running for s in job.sequences]
        sequences += filter(None, [self.scheduler.snapshot])
        for kind, blocks in enumerate(self.blocks.each):
            held = Counter(block for s in sequences for block in s.tables[kind])
            assert blocks.holders == [held[block] for block in range(blocks.count)]
            assert set(blocks.free) == set(range(blocks.count)) - set(held)

    def teardown(self):  # nothing starves
        if hasattr(self, "patch"):
            for _ in range(20 * self.arrivals):
                self.step(random.Random(0))
            self.patch.undo()
            assert self.scheduler.running == self.scheduler.waiting == []
            assert all(len(blocks.free) == blocks.count for blocks in self.blocks.each)


TestServing = Serving.TestCase
TestServing.settings = settings(max_examples=80)


def test_a_long_prompt_does_not_stall_the_others():
    scheduler = Scheduler(BlockManager([Kind(4)], [100], lambda _: None), 8, chunk=16)
    short, long = Job(0, [Sequence([1, 2])], 9), Job(1, [Sequence([3] * 200)], 210)
    scheduler.add(short)
    scheduler.add(long)
    assert [end for _, end in scheduler.prefills()] == [1, 15]
    assert scheduler.decodes() == [short]


def test_a_request_larger_than_the_pool_is_told_what_it_needs():
    with pytest.raises(UserError, match=rf"request 2 needs 10 blocks.*{40 * PER_TOKEN}"):
        served(tiny(), [{"prompt": "a"}, {"prompt": "x" * 36}], 20, max_new_tokens=5)


@pytest.mark.parametrize(
    "line",
    [
        "{",
        "[]",
        '{"text": "a"}',
        '{"prompt": "a", "max_tokens": 1}',
        '{"prompt": "a", "temperature": NaN}',
    ],
)
def test_a_malformed_line_is_refused_before_any_work(kvgpt, run, line):
    Path("r.jsonl").write_text(f'{{"prompt": "a"}}\n\n{line}\n')
    assert "r.jsonl line 3" in kvgpt.refuses("batch", run, "r.jsonl", "--out", "out.jsonl")
    assert not Path("out.jsonl").exists()


def test_results_are_written_as_they_finish_and_a_run_resumes(kvgpt, run):
    lines = [json.dumps({"prompt": "the", "max_new_tokens": n, "id": n}) for n in (20, 2, 9)]
    Path("r.jsonl").write_bytes(("\ufeff" + "\r\n".join(lines)).encode())
    flags = [
        "batch",
        run,
        "r.jsonl",
        "--cache-memory",
        "1MB",
        "--seed",
        0,
        "--ignore-eos",
        "--out",
        "out.jsonl",
    ]
    whole, out = kvgpt.json(*flags), Path("out.jsonl")
    assert [row["id"] for row in whole["completions"]] == [20, 2, 9]
    assert [json.loads(line)["id"] for line in out.read_text().splitlines()] == [2, 9, 20]
    assert "--resume" in kvgpt.refuses(*flags)
    complete = out.read_text()
    out.write_text(complete[:-10])
    again = kvgpt.json(*flags, "--resume")
    assert (again["completions"], again["tokens"], out.read_text()) == (
        whole["completions"],
        20,
        complete,
    )
    assert "does not hold results" in kvgpt.refuses(*flags, "--resume", "--temperature", 0)
    assert "does not hold results" in kvgpt.refuses(*flags[:-1], "r.jsonl", "--resume")


def test_results_of_other_weights_or_of_another_writer_are_never_mixed_in(kvgpt, monkeypatch):
    checkpoint.save(Path("run"), tiny(), BYTES)
    Path("r.jsonl").write_text('{"prompt": "a", "max_new_tokens": 2}')
    flags = ["batch", "run", "r.jsonl", "--cache-memory", "1MB", "--out", "o.jsonl", "--resume"]
    second = []
    with monkeypatch.context() as patch:
        patch.setattr("kvgpt.cli.batch.note", lambda _: second.append(kvgpt.refuses(*flags)))
        kvgpt.json(*flags)
    assert "another batch is writing" in second[0]
    assert "does not hold results" in kvgpt.refuses(*flags, "--int8-cache")
    checkpoint.save(Path("run"), tiny(), BYTES, step=1)
    assert "does not hold results" in kvgpt.refuses(*flags)


def test_a_rush_fits_more_with_fewer_heads_and_with_paging(kvgpt, monkeypatch):
    monkeypatch.setattr(
        "kvgpt.lab.rush.SMALL",
        tiny(n_head=8, n_kv_head=8, n_embd=64, n_layer=1, context=1024).config,
    )
    rows = kvgpt.json("rush", "--chats", 9, "--device", "cpu")["rows"]
    assert [row["peak_concurrency"] for row in rows[::2]] == [2, 8, 9]
    assert rows[1]["peak_concurrency"] > 2
    assert Path("runs/rush.png").exists()


def test_a_newcomer_waits_rather_than_take_blocks_that_others_are_about_to_need():
    rows = [{"prompt": str(i), "max_new_tokens": 14, "ignore_eos": True} for i in range(9)]
    result = served(tiny(), rows, 3 * 16)
    assert (result["peak_concurrency"], result["preemptions"]) == (3, 0)


@pytest.mark.parametrize("fast", [False, True])
def test_a_step_that_is_cut_into_passes_gives_the_same_tokens(monkeypatch, fast):
    model, widths, decode_pass = tiny(context=2048), [], Engine.decode_pass
    rows = [{"prompt": "ab" * n, "max_new_tokens": 6} for n in (2, 600, 5, 40, 1, 3)]
    rows[2]["num_beams"] = 3
    whole = ids(served(model, rows, 4000, compile=fast))

    def watched(self, sequences):
        widths.append(len(sequences) * max(s.stored for s in sequences))
        return decode_pass(self, sequences)

    monkeypatch.setattr(Engine, "decode_pass", watched)
    monkeypatch.setattr(Pool, "slots_per_pass", lambda *_, **__: 2048)
    assert ids(served(model, rows, 4000, compile=fast)) == whole
    assert max(widths) <= 2048
