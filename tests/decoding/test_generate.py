import json

import pytest
import torch
from conftest import process, random_tokens, tiny
from hypothesis import given
from hypothesis import strategies as st

from kvgpt.common.errors import UserError
from kvgpt.decoding.completion import Completion
from kvgpt.decoding.session import Session
from kvgpt.decoding.texts import Texts
from kvgpt.generate import decode_step, generate, generation_loop, sample
from kvgpt.options import GenerateOptions, Sampling
from kvgpt.tokens.tokenizer import Tokenizer, byte_level_bpe

BYTES = Tokenizer()


def ids(model, prompts, **settings):
    settings = {"max_new_tokens": 20, "ignore_eos": True, "seed": 1} | settings
    return [row.token_ids for row in generate(model, BYTES, prompts, **settings).completions]


def test_temperature_0_is_argmax_of_the_uncached_model():
    model, tokens = tiny(), list(b"hello")
    for _ in range(20):
        tokens.append(int(model(torch.tensor([tokens]))[0, -1].argmax()))
    assert ids(model, "hello", temperature=0) == [tokens[5:]]


@pytest.mark.parametrize("shape", [{}, {"window": 5}, {"attention": "latent"}, {"context": 16}])
def test_each_row_equals_its_solo_run_with_or_without_a_cache(shape):
    model, prompts = tiny(**shape), ["a", "", "a much longer prompt than the rest"]
    together = ids(model, prompts, stop=["e"])
    assert together == [ids(model, prompt, stop=["e"])[0] for prompt in prompts]
    assert together == ids(model, prompts, stop=["e"], cache=False)


def test_samples_differ_and_a_seed_repeats_them():
    first = ids(tiny(), "x", num_samples=3)
    assert len({tuple(row) for row in first}) == 3
    assert first == ids(tiny(), "x", num_samples=3) == ids(tiny(), "x", num_samples=3, cache=False)
    assert first != ids(tiny(), "x", num_samples=3, seed=2)
    assert ids(tiny(), "x", seed=None) != ids(tiny(), "x", seed=None)


@pytest.mark.parametrize("shape", [{}, {"window": 4}])
def test_a_second_prompt_equals_a_fresh_run(shape):
    model = tiny(**shape)
    options = GenerateOptions(max_new_tokens=20, ignore_eos=True, seed=1)
    session = Session(model, BYTES, options, 1, 100, decode_step)

    def run(prompt):
        return generation_loop(session, Texts(session, [list(prompt)], None))

    first = run(b"the first prompt").completions[0]
    assert [run(b"the first one").completions[0].token_ids] == ids(model, "the first one")
    run(b"the first prompt")
    assert run([*first.tokens, 65]).prefill_tokens == 2  # the rest is still cached


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("texts.append(tokens)", "texts.append(tokens := tokens * 0 + 65)"),
        (
            "return logits[:, 0]",
            "return logits[:, 0].index_fill(1, torch.tensor(65), 999)",
        ),
        ("return logits.argmax(dim=-1, keepdim=True)", "return draws.long() * 0 + 65"),
    ],
)
def test_an_edit_to_the_loop_changes_the_output(edited_copy, run, old, new):
    script = edited_copy() / "generate.py"
    script.write_text(script.read_text().replace(old, new))
    flags = "--prompt", "the", "--max-new-tokens", 6, "--temperature", 0, "--device", "cpu"
    path = "--compile" if "logits[" in old else "--no-compile"  # only the step is recorded
    done = process(script, run, *flags, path, cwd=script.parent)
    assert done.stdout.endswith("AAAAA\n"), done.stderr


def test_running_past_the_context_keeps_the_newer_half_and_says_so():
    model = tiny(context=8, positions="learned")
    report = generate(model, BYTES, "0123456789", max_new_tokens=12, temperature=0, ignore_eos=True)
    seen, expected = list(b"23456789"), []
    for _ in range(12):
        seen = seen[4:] if len(seen) > 8 else seen
        seen.append(int(model(torch.tensor([seen]))[0, -1].argmax()))
        expected.append(seen[-1])
    assert report.completions[0].token_ids == expected
    assert (report.prompt_tokens_dropped, report.context_restarts) == (2, 3)
    assert "newer half" in str(report)


def test_a_window_generates_past_the_context_in_constant_memory():
    model = tiny(window=4, context=16)
    short, long = (
        generate(model, BYTES, "ab", max_new_tokens=n, ignore_eos=True) for n in (10, 90)
    )
    assert short.cache_bytes_allocated == long.cache_bytes_allocated == long.cache_bytes_used
    assert long.context_restarts == 0


def test_the_report_reads_the_real_tensors():
    report = generate(tiny(torch.bfloat16), BYTES, ["abc", "a"], max_new_tokens=7, ignore_eos=True)
    r, per_token = report.as_json(), 2 * 2 * 2 * 8 * 2
    assert r["cache_bytes_per_token"] == per_token == r["mha_bytes_per_token"] / 3
    assert r["cache_bytes_allocated"] == 2 * 10 * per_token
    assert r["cache_bytes_used"] == (3 + 6 + 1 + 6) * per_token
    assert (r["prefill_tokens"], r["decode_tokens"]) == (4, 12)
    assert "2 (keys, values) x 2 layers x 2 KV heads x 8 wide x 2 bytes = 128 bytes" in str(report)


def test_padded_ids_are_never_sampled():
    assert max(ids(tiny(vocab_size=4000), "a", temperature=50, max_new_tokens=100)[0]) <= 256


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [0.1, 0.5, 0.15, 0.25]),
        ({"top_k": 2}, [0, 2 / 3, 0, 1 / 3]),
        ({"top_p": 0.8}, [0, 5 / 9, 1.5 / 9, 2.5 / 9]),
        ({"top_p": 1e-9}, [0, 1, 0, 0]),
        ({"top_k": 3, "top_p": 0.8}, [0, 2 / 3, 0, 1 / 3]),
        ({"temperature": 0.5}, [x / 0.345 for x in (0.01, 0.25, 0.0225, 0.0625)]),
    ],
)
def test_sampling_follows_the_distribution(settings, expected):
    logits, draws = (
        torch.tensor([0.1, 0.5, 0.15, 0.25]).log(),
        torch.arange(1, 1001)[:, None] / 1000,
    )
    tokens = sample(logits.expand(1000, 4), draws, Sampling(**{"temperature": 1.0} | settings))
    assert (tokens.flatten().bincount(minlength=4) / 1000).tolist() == pytest.approx(
        expected, abs=0.002
    )


def stream(tokens, tokenizer=BYTES, **settings):
    row = Completion(
        tokenizer.encode("é>"), tokenizer, Sampling(max_new_tokens=len(tokens), **settings)
    )
    return [row.add(token) for token in tokens if not row.finish_reason], row


@given(st.text(max_size=80).filter(lambda s: "\ufffd" not in s))
def test_characters_that_span_tokens_arrive_whole(text):
    assert "".join(stream(list(text.encode()))[0]) == text


@given(st.lists(st.sampled_from([65, 0xE2, 0x82, 0xAC, 0xF0, 0x9F, 0xFF, 256]), max_size=200))
def test_the_joined_stream_equals_the_full_decode_of_any_bytes(tokens):
    pieces, row = stream(tokens, ignore_eos=True)
    assert (
        "".join(pieces) == row.text == bytes(t for t in tokens if t < 256).decode(errors="replace")
    )


@given(
    st.text("ab€", max_size=60),
    st.lists(st.text("ab€", min_size=1, max_size=4), min_size=1, max_size=2),
)
def test_a_stop_string_is_never_leaked(text, stops):
    pieces, row = stream(list(text.encode()), stop=stops)
    ends = [(text.find(s) + len(s), text.find(s)) for s in stops if s in text]
    assert "".join(pieces) == (text[: min(ends)[1]] if ends else text)
    assert row.finish_reason == ("stop" if ends else "length")


def test_a_gap_inside_the_vocabulary_is_never_sampled():
    gappy = Tokenizer(
        "huggingface", byte_level_bpe({"a": 9, "b": 200, "<|endoftext|>": 0}, []).to_str(), (0,)
    )
    report = generate(
        tiny(), gappy, "a", temperature=50, max_new_tokens=60, ignore_eos=True, seed=0
    )
    assert set(report.completions[0].token_ids) == {0, 9, 200}


def test_end_of_text_spelled_in_a_prompt_is_ordinary_text():
    (row,) = generate(tiny(), Tokenizer(), "<|endoftext|>", max_new_tokens=1).completions
    assert row.tokens[:-1] == list(b"<|endoftext|>")


def test_the_smallest_top_p_is_argmax():
    texts = [
        generate(tiny(), Tokenizer(), "a", max_new_tokens=9, **how).completions[0].tokens
        for how in ({"top_p": 1e-320}, {"temperature": 0})
    ]
    assert texts[0] == texts[1]


def test_end_of_text_ends_a_row():
    pieces, row = stream([65, 256, 66])
    assert (pieces, row.finish_reason) == (["A", ""], "eos")


@pytest.mark.parametrize("settings", [{}, {"temperature": 0}, {"top_p": 0.5}, {"top_k": 3}])
@pytest.mark.parametrize("position", [0, 7])
def test_logits_that_are_not_finite_are_reported(position, settings):
    model = tiny(positions="learned")
    model.pos_embed.weight.data[position] = torch.nan
    with pytest.raises(UserError, match="not finite"):
        ids(model, "a", **settings)


def test_a_keyword_that_would_do_nothing_is_refused():
    with pytest.raises(UserError, match="no setting 'dtype'"):
        generate(tiny(), BYTES, prompt="a", dtype="float16")


def test_prefill_in_chunks_equals_one_pass():
    model, prompt = tiny(context=2000), bytes(random_tokens(1200, vocab=128).tolist()).decode()
    assert ids(model, prompt, max_new_tokens=3) == ids(model, prompt, max_new_tokens=3, cache=False)


def test_the_command_prints_text_to_stdout_and_the_report_to_stderr(kvgpt, run, tmp_path):
    (tmp_path / "prompt.txt").write_bytes(b"\xef\xbb\xbfthe\r\ncache")
    flags = ["generate", run, "--max_new_tokens", 30, "--seed", 0, "--ignore-eos"]
    _, out, err = kvgpt(*flags, "--prompt", "the\ncache")
    result = kvgpt.json(
        *flags, "--prompt-file", "prompt.txt", "--prompt", "keys", "--num-samples", 2
    )
    assert out == f"the\ncache{result['completions'][2]['text']}\n"
    assert len(result["completions"]) == 4
    assert all(
        words in err for words in ("GQA", "2.0x smaller", "prefill", "decode", "peak memory")
    )
    assert (
        json.dumps(kvgpt.json("generate", run, "--max-new-tokens", 0)["completions"][0]["text"])
        == '""'
    )


def test_control_characters_cannot_drive_the_terminal(kvgpt, run):
    _, out, _ = kvgpt(
        "generate", run, "--prompt", "\x1b[2J\x9b\r", "--temperature", 99, "--seed", 0
    )
    assert out.startswith(r"\x1b[2J\x9b\r")
    assert all(c in "\n\t" or not (ord(c) < 32 or 127 <= ord(c) < 160) for c in out)


def test_sampling_many_rows_in_parts_changes_nothing(monkeypatch):
    settings = Sampling(top_p=0.9)
    logits, draws = torch.randn(9, 257, generator=torch.manual_seed(0)), torch.rand(9, 1)
    whole = sample(logits, draws, settings)
    monkeypatch.setattr("kvgpt.decoding.logits.LOGITS_AT_ONCE", 600)
    assert sample(logits, draws, settings).equal(whole)
