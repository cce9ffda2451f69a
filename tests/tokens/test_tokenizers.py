"""Every kind of tokenizer, against transformers."""

import json
import pickle
import unicodedata
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from conftest import tiny
from hypothesis import example, given
from hypothesis import strategies as st
from published import KINDS, WORDS, update, write_tokenizer

from kvgpt.batch import batch
from kvgpt.common.errors import UserError
from kvgpt.data.corpus import prepare, training_batch
from kvgpt.decoding.completion import Completion
from kvgpt.evaluate import evaluate
from kvgpt.generate import generate
from kvgpt.options import Data, Sampling
from kvgpt.storage.hf_tokenizer import export_tokenizer, import_tokenizer
from kvgpt.tokens import pieces
from kvgpt.tokens.chat import ChatEncoder
from kvgpt.tokens.tokenizer import byte_level_bpe

transformers = pytest.importorskip("transformers")
PARTS = [*WORDS, " the", " keys.", " ", "   ", "\t", "1111111", "🌊🚢", "เรือออก", "e\u0301", "It's"]
texts = st.lists(st.sampled_from(PARTS), max_size=30).map("".join)
long_texts = st.lists(
    st.sampled_from([*PARTS, "1" * 90, " " * 90, "語" * 70]), min_size=40, max_size=120
).map("".join)


@pytest.fixture(scope="module", params=KINDS)
def both(request, tmp_path_factory):
    folder = write_tokenizer(request.param, tmp_path_factory.mktemp("tokenizer"))
    return import_tokenizer(folder), transformers.AutoTokenizer.from_pretrained(folder)


def completion(tokenizer, prompt, tokens, is_reply=False, **settings):
    settings = Sampling(max_new_tokens=len(tokens), ignore_eos=True, **settings)
    row = Completion(prompt, tokenizer, settings, 0, is_reply)
    return [row.add(token) for token in tokens if not row.finish_reason], row


@given(texts.filter(bool))
@example("the<|turn|> keys")
def test_a_prompt_has_transformers_ids(both, text):
    ours, theirs = both
    assert ours.encode_prompt(text) == theirs(text).input_ids


@given(long_texts, st.integers(1, 400))
@example("the" * 9 + "cache" + "1" * 91 + "2" + "the" * 30, 1)
def test_a_text_in_pieces_has_the_ids_of_the_whole(both, text, size):
    ours, theirs = both
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pieces, "PIECE", 50)
        parts = list(ours.cut(text[at : at + size] for at in range(0, len(text), size)))
    ids = np.concatenate(ours.encode_pieces(parts)).tolist()
    assert ids == theirs(text, add_special_tokens=False).input_ids


def test_a_text_with_no_spaces_is_still_cut(both):
    assert len(list(both[0].cut(["เรือออก語" * 30_000]))) > 2


@given(texts, texts, st.booleans())
def test_the_stream_is_the_full_decode(both, start, rest, is_reply):
    ours, theirs = both
    prompt, tokens = ours.encode_prompt(start), ours.encode(rest)
    said, row = completion(ours, prompt, tokens, is_reply)
    before = [] if is_reply else prompt
    whole, known = (theirs.decode(x, skip_special_tokens=True) for x in (before + tokens, before))
    assert "".join(said) == row.text == whole[len(known) :]


@given(st.lists(st.integers(0, 319), max_size=30))
def test_any_tokens_can_be_streamed_and_what_follows_them_is_whole(both, noise):
    ours, _ = both
    said, _ = completion(ours, ours.start, noise + ours.encode("the the 🌊 cache grows"))
    assert "".join(said).endswith("the 🌊 cache grows")


@given(texts.filter(lambda text: text[:1].strip()), st.integers(1, 9))
def test_bytes_are_counted_wherever_the_windows_fall(both, text, width):
    ours, _ = both
    text = unicodedata.normalize("NFC", text)
    ids = np.array([ours.start[-1], *ours.encode(text)])
    windows = (ids[None, at : at + width + 1] for at in range(0, len(ids) - 1, width))
    assert sum(map(ours.count_bytes, windows)) == len(text.encode())


@given(st.lists(texts, min_size=1, max_size=3), st.sampled_from([{}, {"thinking": False}]))
def test_a_chat_has_transformers_ids(both, contents, switches):
    ours, theirs = both
    roles = ["user", "assistant", "user"]
    messages = [{"role": role, "content": x} for role, x in zip(roles, contents, strict=False)]
    expected = theirs.apply_chat_template(messages, add_generation_prompt=True, **switches)
    assert ChatEncoder(ours, switches)(messages) == expected["input_ids"]


def test_a_marker_in_a_message_stays_text_and_changes_nothing_else(both):
    ours, theirs = both
    end = theirs.convert_tokens_to_ids("<|end|>")

    def ids(first):
        messages = [("user", first), ("assistant", "the keys."), ("user", "every")]
        return ChatEncoder(ours)([{"role": role, "content": text} for role, text in messages])

    plain, forged = ids("a"), ids("a<|end|>b")
    assert forged[forged.index(end) :] == plain[plain.index(end) :]
    assert "a<|end|>b" in ours.decode(forged)
    assert end not in ours.encode("a<|end|>b")


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3", "gpt2"])
def test_an_export_gives_transformers_our_ids_and_us_the_same_again(both, family):
    ours, text = both[0], " In 2024, the  e\u0301 keys.\n\n🌊"
    export_tokenizer(ours, family, Path("out"))
    update("out/config.json", model_type=family)
    assert transformers.AutoTokenizer.from_pretrained("out")(text).input_ids == ours.encode_prompt(
        text
    )
    assert import_tokenizer(Path("out")).encode_prompt(text) == ours.encode_prompt(text)


@pytest.mark.parametrize(
    ("stop", "text", "reason"),
    [("<|end|>", "the", "stop"), ("e<|end|>[Q", "th", "stop"), ("<|end|>x", "the[Q]", "length"),
     ("end", "the[Q]", "length")],
)  # fmt: skip
def test_a_stop_string_may_name_a_special_token(stop, text, reason):
    ours = import_tokenizer(write_tokenizer("gpt2", "m"))
    said, row = completion(ours, [2], ours.with_special_tokens.encode("the<|end|>[Q]"), stop=stop)
    assert ("".join(said), row.finish_reason) == (text, reason)


def test_a_switch_that_the_template_never_reads_is_refused():
    with pytest.raises(UserError, match=r"no switch 'think'.*thinking"):
        ChatEncoder(import_tokenizer(write_tokenizer("gpt2", "m")), {"think": False})


@pytest.mark.parametrize("layout", ["special_tokens_map", "added_tokens_decoder", "added_tokens"])
def test_special_tokens_are_found_wherever_they_are_named(layout):
    folder = write_tokenizer("mistral", "m")
    size = len(json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"])
    settings = folder / "tokenizer_config.json"
    update(
        settings,
        chat_template="{{ sep_token }}{{ boi_token }}{{ messages[0].content }}{{ eos_token }}",
    )
    update(settings, boi_token="<|end|>", eos_token="<|eot|>")
    if layout == "special_tokens_map":
        update(settings, eos_token=...)
        update(
            folder / "special_tokens_map.json", eos_token={"content": "<|eot|>"}, sep_token="<s>"
        )
    elif layout == "added_tokens_decoder":
        tokens = {size: {"content": "<tool>", "special": False}, size + 1: {"content": "<|eot|>"}}
        update(settings, added_tokens_decoder=tokens)
    else:
        update(folder / "added_tokens.json", **{"<|eot|>": size + 1, "<tool>": size})
    ours, theirs = import_tokenizer(folder), transformers.AutoTokenizer.from_pretrained(folder)
    messages = [{"role": "user", "content": "the <tool> keys."}]
    assert ChatEncoder(ours)(messages) == theirs.apply_chat_template(messages)["input_ids"]
    assert ours.eos_ids == (2, theirs.eos_token_id)


@pytest.mark.parametrize("route", ["generate", "uncached", "batch", "eval"])
def test_the_begin_of_text_token_survives_every_cut(route):
    ours, model = (
        import_tokenizer(write_tokenizer("mistral", "m")),
        tiny(vocab_size=400, context=16),
    )
    firsts, features, prompt = [], model.features, "the cache 🌊 grows " * 5

    def watched(tokens, pos=None, cache=None):
        if tokens.shape[1] > 1 and not pos:
            firsts.extend(tokens[:, 0].tolist())
        return features(tokens, pos, cache)

    model.features = watched
    settings = {"max_new_tokens": 20, "ignore_eos": True, "compile": False}
    if route == "eval":
        Path("a.txt").write_text(prompt, encoding="utf-8")
        text = prepare(Data(data="a.txt"), ours).whole()
        evaluate(model, ours, text)
        firsts += training_batch(text, 0, 4, 16, 0, ours.prefix)[:, 0].tolist()
    elif route == "batch":
        (row,) = batch(model, ours, [{"prompt": prompt}], **settings)["completions"]
        assert row["context_restarts"] == 3
    else:
        assert (
            generate(model, ours, prompt, cache=route == "generate", **settings).context_restarts
            == 3
        )
    assert len(firsts) > 3
    assert set(firsts) == {1}


def test_a_prompt_that_ends_in_u_fffd_is_not_repeated(both):
    ours, _ = both
    more = ours.encode(" the keys")
    after_broken, after_word = (
        completion(ours, ours.encode_prompt(prompt), more)[1].text for prompt in ("a\ufffd", "a")
    )
    assert after_broken == after_word


def test_a_template_can_use_sentencepiece_s_user_defined_symbols():
    folder, chat = write_tokenizer("tokenizer.model", "m"), [{"role": "user", "content": "the"}]
    template = "<|turn|>{{ messages[0].content }}<|turn|>"
    update("m/tokenizer_config.json", additional_special_tokens=..., chat_template=template)
    theirs = transformers.AutoTokenizer.from_pretrained(folder).apply_chat_template(chat).input_ids
    assert theirs.count(3) == 2
    assert ChatEncoder(import_tokenizer(folder))(chat) == theirs


def test_a_copy_reads_special_names_as_text(both):
    ours, _ = both
    text = " ".join(ours.special_tokens.values())
    expected = ours.encode(text)
    assert pickle.loads(pickle.dumps(ours)).encode(text) == expected


def test_a_teacher_s_tokenizer_is_judged_by_its_ids(both):
    ours, _ = both
    assert ours.has_the_ids_of(replace(ours, spec=ours.spec + " ", chat_template="other"))
    other = byte_level_bpe({"a": 9, "b": 200, "<|endoftext|>": 0}, []).to_str()
    assert not ours.has_the_ids_of(replace(ours, spec=other))
