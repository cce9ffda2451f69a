from dataclasses import replace
from pathlib import Path

import pytest
import torch
from conftest import CPU, tiny

from kvgpt import model as m
from kvgpt.lab import check, compare, compare_report, notebook
from kvgpt.lab.recall import examples, recall, small_design
from kvgpt.options import CheckOptions
from kvgpt.size import size
from kvgpt.storage import checkpoint
from kvgpt.tokens.tokenizer import Tokenizer


def test_the_shipped_variants_keep_the_contract(kvgpt):
    result = kvgpt.json("check", "--device", "cpu")
    assert result["ok"]
    assert len(result["results"]) == 2 * len(m.VARIANTS) * len(check.CHECKS)


class WrongOffset(m.GroupedAttention):
    def forward(self, x, pos, rope, cache):
        return super().forward(x, pos, m.Rotary(self.config, pos - pos[:, :1]), cache)


class SeesAhead(m.GroupedAttention):
    def visible(self, pos, key_pos):
        return super().visible(pos + 1, key_pos)


class StaleSlot(m.GroupedAttention):
    def visible(self, pos, key_pos):  # forgets that an empty slot has a negative position
        return key_pos[:, None, None, :] <= pos[:, None, :, None]


class OverDeclares(m.GroupedAttention):
    def remember(self, cache, pos, k, v):
        return super().remember(cache, pos, k[:, :1], v[:, :1])


class DeadWeight(m.GroupedAttention):
    def __init__(self, config, layer):
        super().__init__(config, layer)
        self.unused = torch.nn.Parameter(torch.ones(1))


class Unsaved(m.GroupedAttention):
    def __init__(self, config, layer):
        super().__init__(config, layer)
        self.mix = torch.randn(config.n_embd)

    def forward(self, x, *rest):
        return super().forward(x * self.mix, *rest)


class Branches(m.GroupedAttention):
    def forward(self, x, pos, *rest):
        return super().forward(x if pos.max() >= 0 else -x, pos, *rest)


class Blind(m.GroupedAttention):
    def visible(self, pos, key_pos):
        return key_pos[:, None, None, :] == pos[:, None, :, None]


@pytest.mark.parametrize(
    ("bug", "caught_by", "cause"),
    [
        (WrongOffset, "cached_chunks", "position offset"),
        (SeesAhead, "causality", "looks ahead"),
        (StaleSlot, "stale_slots", "stale slot"),
        (OverDeclares, "declared_bytes", "streams"),
        (DeadWeight, "gradients", "unused"),
        (Unsaved, "round_trip", "not saved"),
        (Branches, "fast_paths", "branch"),
        (Blind, "memorises", "nothing useful"),
    ],
)
def test_planted_bugs_are_caught_and_explained(monkeypatch, bug, caught_by, cause):
    monkeypatch.setitem(m.VARIANTS, "mine", bug)
    result = check.check(CheckOptions(attention="mine", window=0, device="cpu"))
    assert not result["ok"]
    assert cause in next(
        row["cause"] or "" for row in result["results"] if row["check"] == caught_by
    )
    assert "FAIL" in check.show(result)


def test_looking_beyond_the_window_is_named_as_the_cause(monkeypatch):
    class Sinks(m.GroupedAttention):
        def visible(self, pos, key_pos):
            return super().visible(pos, key_pos) | (key_pos == 0)[:, None, None, :]

    monkeypatch.setitem(m.VARIANTS, "mine", Sinks)
    lines = check.show(check.check(CheckOptions(attention="mine", device="cpu"))).splitlines()
    assert [line.split(":")[0].strip() for line in lines] == [
        "ok    mine", "kernels", "FAIL  mine with a window", "window_kept", "likely cause",
        "also failing",
    ]  # fmt: skip


def test_size_gives_a_variant_its_own_name_and_no_made_up_alternatives(monkeypatch):
    class Tapered(m.GroupedAttention):
        def __init__(self, config, layer):
            super().__init__(replace(config, n_kv_head=[6, 2][layer]), layer)

    monkeypatch.setitem(m.VARIANTS, "tapered", Tapered)
    checkpoint.save(Path("run"), tiny(attention="tapered"), Tokenizer())
    found = size("run")
    assert (found["kind"], found["bytes_per_token"], found["alternatives"]) == ("tapered", 256, [])


def test_a_flag_that_one_variant_cannot_take_is_not_called_a_bug(kvgpt):
    result = kvgpt.json("check", "--set", "qk_norm=true", "--window", 2)
    assert (result["ok"], list(result["skipped"])) == (True, ["latent"])


def test_recall_answers_are_the_planted_values():
    tokens, answers = examples(4, 16, torch.manual_seed(0))
    for row, expected in zip(tokens.tolist(), answers.tolist(), strict=True):
        facts, questions = (
            dict(divmod(x, 257) for x in row[:16]),
            [divmod(x, 257) for x in row[16:]],
        )
        assert [facts[key] for key, _ in questions] == expected
        assert (len(facts), {value for _, value in questions}) == (16, {256})


def test_recall_shows_what_fewer_heads_and_a_window_lose():
    base = m.GPTConfig(n_layer=2, n_head=8, context=128)
    mha, mqa, window = (
        recall(small_design(replace(base, **changes), base), 400, 0.02, 7, False, CPU)
        for changes in ({}, {"n_kv_head": 1}, {"window": 32})
    )
    assert mha[0] > 0.9 > mha[-1]
    assert sum(mha) / 5 > sum(mqa) / 5 + 0.1
    assert window[0] > 0.7 > 0.05 > window[-1]


def test_a_baseline_at_chance_or_the_ceiling_tells_nothing():
    def verdict(first, other):
        rows = [{"recall": notebook.spread([x, x + 0.001])} for x in (first, other)]
        rows[1]["recall_difference"] = notebook.difference(rows[1]["recall"], rows[0]["recall"])
        return compare_report._against_first(rows[1], rows[0], "recall", ".0%").partition("(")[2]

    assert [verdict(x, x) for x in (0.004, 0.6, 0.995)] == [
        "tells nothing)",
        "no difference)",
        "tells nothing)",
    ]
    assert verdict(0.995, 0.2) == "-80%)"


def test_a_difference_within_the_spread_is_none():
    a, b, c = map(notebook.spread, ([1.0, 1.2], [1.15, 1.25], [1.5, 1.6]))
    assert notebook.difference(b, a) is None
    assert notebook.difference(c, a) == pytest.approx(0.45)


def test_a_comparison_resumes_and_can_match_parameters(kvgpt, text, monkeypatch):
    Path("c.toml").write_text("batch_size = 2\n[model]\nn_layer = 1\nn_embd = 32\ncontext = 32\n")
    monkeypatch.setattr(compare, "LONG", 256)
    flags = [
        "compare",
        "--config",
        "c.toml",
        "--data",
        text,
        "--steps",
        5,
        "--seeds",
        2,
        "--out",
        "c",
    ]
    flags += ["--recall-steps", 2, "--variants", "all", "--match-parameters", "--dtype", "float32"]
    trained = []

    def interrupted(options, train=notebook.train):
        trained.append(options.out)
        if len(trained) == 3:
            raise KeyboardInterrupt
        return train(options)

    monkeypatch.setattr(notebook, "train", interrupted)
    assert kvgpt(*flags)[0] == 130
    rows = {row["name"]: row for row in kvgpt.json(*flags)["rows"]}
    assert len(trained) == len(set(trained)) + 1
    assert [rows[name]["cache_bytes_per_token"] for name in ("mha", "gqa", "mqa", "int8")] == [
        256,
        128,
        64,
        48,
    ]
    assert all(abs(row["parameters"] - rows["mha"]["parameters"]) <= 256 for row in rows.values())
    assert "recalls at chance, so the test tells nothing" in kvgpt(*flags)[1]
    assert {row["rate_factor"] for row in rows.values()} <= {0.5, 1, 2}
    assert "change --out" in kvgpt.refuses(*flags, "--steps", 6)


def test_bench_sweeps_heads_context_and_batch(kvgpt):
    flags = [
        "--n-layer",
        1,
        "--n-embd",
        64,
        "--contexts",
        16,
        64,
        "--new-tokens",
        4,
        "--device",
        "cpu",
    ]
    result = kvgpt.json("bench", *flags, "--dtype", "float32")
    assert [row["kv_heads"] for row in result["rows"]] == [8] * 4 + [2] * 4 + [1] * 4
    assert result["rows"][3]["cache_bytes"] == 8 * 69 * 2 * 8 * 8 * 4
    assert {row["path"] for row in result["rows"]} == {"cpu-graph"}
    assert Path(result["plot"]).exists()
