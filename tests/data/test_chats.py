"""Chats in each shape: their tokens, their loss masks, and every command that reads them."""

import csv
import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from conftest import TINY, process, quick_options, tiny
from hypothesis import given
from hypothesis import strategies as st
from published import KINDS, WORDS, write_tokenizer

from kvgpt import ROOT
from kvgpt.common.errors import UserError
from kvgpt.data.corpus import prepare
from kvgpt.data.replies import is_scored, plain, prompt_encoder
from kvgpt.load import load
from kvgpt.options import Data
from kvgpt.questions import asking
from kvgpt.questions.rows import parse_questions
from kvgpt.storage import checkpoint
from kvgpt.storage.hf_tokenizer import import_tokenizer
from kvgpt.tokens.chat import ChatEncoder, with_a_template
from kvgpt.tokens.tokenizer import Tokenizer
from kvgpt.train import train

transformers = pytest.importorskip("transformers")
PAIRS = [(f"What is {n}, then?", f"It is {'very ' * (n % 5)}{n * n}.") for n in range(30)]
CHATML = (
    "{% for m in messages %}<s>{{ m.role }}\n[[{{ m.content }}<|end|>\n]]{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
).replace("\n", "{{ '\\n' }}")
UNTAGGED = CHATML.replace("[[", "").replace("]]", "")
TAGGED = CHATML.replace("[[", "{% if m.role == 'assistant' %}{% generation %}").replace(
    "]]", "{% endgeneration %}{% else %}{{ m.content }}<|end|>{{ '\\n' }}{% endif %}"
)


def turns(*contents):
    roles = ["user", "assistant"] * len(contents)
    return [{"role": role, "content": x} for role, x in zip(roles, contents, strict=False)]


SHAPES = {
    "messages": lambda q, a: {"messages": turns(q, a)},
    "sharegpt": lambda q, a: {
        "id": 7,
        "Conversations": [{"from": "human", "value": q}, {"from": "GPT", "value": a}],
    },
    "completion": lambda q, a: {"prompt": q, "completion": a},
    "turns": lambda q, a: {"prompt": turns(q), "completion": turns(q, a)[1:]},
    "alpaca": lambda q, a: {"instruction": q, "input": "", "output": a},
    "dolly": lambda q, a: {"instruction": q, "context": None, "response": a},
    "parts": lambda q, a: {"messages": turns(*([{"type": "text", "text": x}] for x in (q, a)))},
}


def write(name, rows):
    path = Path(name)
    if path.suffix == ".csv":
        with path.open("w", encoding="utf-8-sig", newline="") as file:
            file.write("My chats\r\n\r\n")
            writer = csv.DictWriter(file, rows[0], delimiter=";")
            writer.writeheader()
            for row in rows:
                writer.writerow(
                    {k: json.dumps(x) if type(x) is list else x for k, x in row.items()}
                )
    elif path.suffix == ".parquet":
        pyarrow = pytest.importorskip("pyarrow")
        pytest.importorskip("pyarrow.parquet").write_table(pyarrow.Table.from_pylist(rows), path)
    elif path.suffix == ".json":
        path.write_text(json.dumps(rows))
    else:
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def chats(shape="messages", name="chats.jsonl", pairs=PAIRS):
    return write(name, [SHAPES[shape](*pair) for pair in pairs])


def first_chat(path, tokenizer=None, **settings):
    """Its text, and the part that is scored."""
    tokenizer = tokenizer or Tokenizer()
    row = prepare(Data(data=[path], **settings), tokenizer).whole().chat_rows([0])[0]
    backend = tokenizer.as_huggingface.backend
    parts = plain(row), row[is_scored(row)]
    return [backend.decode(x.tolist(), skip_special_tokens=False) for x in parts]


@pytest.fixture(scope="module", params=KINDS)
def both(request, tmp_path_factory):
    folder = write_tokenizer(request.param, tmp_path_factory.mktemp("tokenizer"))
    return import_tokenizer(folder), transformers.AutoTokenizer.from_pretrained(folder)


@pytest.fixture
def instruct():
    """A run with a template whose markers are special tokens."""
    tokenizer = replace(import_tokenizer(write_tokenizer("llama 3", "hf")), chat_template=UNTAGGED)
    checkpoint.save(Path("instruct"), tiny(vocab_size=336), tokenizer)
    return tokenizer


contents = st.lists(st.sampled_from(WORDS[:-2]), min_size=1, max_size=6).map(" ".join)


@given(st.lists(contents, min_size=2, max_size=5), st.sampled_from([TAGGED, UNTAGGED]))
def test_ids_and_masks_equal_transformers(both, said, template):
    ours, theirs = both
    expected = theirs.apply_chat_template(
        turns(*said), chat_template=TAGGED, return_assistant_tokens_mask=True
    )
    ids, mask = ChatEncoder(replace(ours, chat_template=template)).with_replies(turns(*said))
    assert ids == expected["input_ids"]
    assert mask == list(map(bool, expected["assistant_masks"]))


def test_a_marker_in_a_message_is_text_and_does_not_shift_the_mask(instruct):
    said = ["a <|end|> b <s>", "one </s> 🌊", "and", "two"]
    ids, mask = ChatEncoder(instruct).with_replies(turns(*said))
    assert ids.count(instruct.backend.token_to_id("<|end|>")) == 4
    scored = [token for token, inside in zip(ids, mask, strict=True) if inside]
    assert instruct.decode(scored) == "one </s> 🌊\ntwo\n"


def test_replies_are_found_when_a_template_rewrites_earlier_turns(instruct):
    template = UNTAGGED.replace("{{ m.content }}", "{{ '(last)' if loop.last }}{{ m.content }}")
    ids, mask = ChatEncoder(replace(instruct, chat_template=template)).with_replies(
        turns("a", "one", "b", "two")
    )
    scored = [token for token, inside in zip(ids, mask, strict=True) if inside]
    assert instruct.backend.decode(scored, False) == "one<|end|>two<|end|>"


@pytest.mark.parametrize("ending", [".jsonl", ".json", ".csv", ".parquet"])
@pytest.mark.parametrize("shape", SHAPES)
def test_every_shape_in_every_format_is_the_same_chat(shape, ending):
    end = "<|endoftext|>"
    assert first_chat(chats(shape, f"chats{ending}")) == [
        f"{end}user:\nWhat is 0, then?{end}assistant:\nIt is 0.{end}",
        f"It is 0.{end}",
    ]


def test_an_instruction_keeps_its_input_system_message_and_history():
    row = {"instruction": "Add", "input": "1 2", "output": 3, "system": "Be brief"}
    text, scored = first_chat(write("a.jsonl", [row | {"history": [["Hi", "Hello"]]}]))
    assert text.split("<|endoftext|>")[1:-1] == [
        "system:\nBe brief", "user:\nHi", "assistant:\nHello", "user:\nAdd\n\n1 2", "assistant:\n3",
    ]  # fmt: skip
    assert scored == "3<|endoftext|>"


def test_a_text_column_wins_unless_column_names_the_chats(capsys):
    path = write(
        "a.jsonl",
        [{"text": "plain words", "q": "Why?", "a": "So."} | SHAPES["messages"](*PAIRS[0])],
    )
    assert not prepare(Data(data=[path]), Tokenizer()).chats
    assert "--column messages" in capsys.readouterr().err
    assert first_chat(path, column="messages")[1] == "It is 0.<|endoftext|>"
    assert first_chat(path, column="Q+a")[1] == "So.<|endoftext|>"


def test_a_folder_of_json_files_with_one_chat_each():
    Path("folder").mkdir()
    for n in range(3):
        Path(f"folder/{n}.json").write_text(json.dumps(SHAPES["messages"](*PAIRS[n])))
    assert len(prepare(Data(data=["folder"]), Tokenizer()).starts) == 3


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ({"messages": turns("a", "b"), "input": "c"}, "record 2: its 'input' would not be read"),
        ({"messages": turns("a", "b"), "tools": [{"name": "c"}]}, "record 2: .* its tools out"),
        (
            {"messages": [{"role": "narrator", "content": "x"}]},
            "record 2: 'narrator' is not a role",
        ),
        ({"messages": ["Why?"]}, 'record 2: "messages" must be a list like'),
        ({"messages": turns("Why?", {"a": 1})}, "record 2: its 'content' must be text"),
        ({"messages": turns("Why?", "\ud83c")}, "record 2: .* half a character"),
        ({"words": "Why?"}, "record 2: it is not a chat"),
    ],
)
def test_a_bad_row_is_named(row, reason):
    path = write("a.jsonl", [SHAPES["messages"](*PAIRS[0]), row])
    with pytest.raises(UserError, match=reason):
        prepare(Data(data=[path]), Tokenizer())


def test_chats_with_no_reply_are_left_out_and_counted(capsys):
    empty = [{"instruction": "a", "output": "", "history": [["b", "c"]]}, {"messages": turns("a")}]
    path = write("a.jsonl", [*empty, SHAPES["alpaca"](*PAIRS[0])])
    assert len(prepare(Data(data=[path]), Tokenizer()).starts) == 1
    assert "left out 2 chats with no reply" in capsys.readouterr().err
    with pytest.raises(UserError, match="no chat has a reply"):
        prepare(Data(data=[write("b.jsonl", empty)]), Tokenizer())


@pytest.mark.parametrize(
    "row",
    [
        {"instruction": "Who?", "context": "Ann came.", "response": "Ann"},
        {"messages": turns("Who?", "Ann"), "context": "Ann came."},
    ],
)
def test_a_context_is_asked_where_it_was_trained(row):
    tokenizer = with_a_template(Tokenizer())
    (question,) = parse_questions([("row", row)])
    asked = asking._encode(question, prompt_encoder(tokenizer, None)).tokens
    trained = prepare(Data(data=[write("a.jsonl", [row])]), tokenizer).tokens
    assert asked == plain(trained[~is_scored(trained)]).tolist()
    assert "Ann came." in tokenizer.decode(asked)


def test_chats_and_text_do_not_mix(kvgpt, text):
    assert "holds chats" in kvgpt.refuses("train", "--data", text, chats())


def reply_loss(model, tokenizer, pairs):
    """The mean over all the replies' tokens, with each chat run alone."""
    nats = []
    for pair in pairs:
        ids, mask = map(torch.tensor, ChatEncoder(tokenizer).with_replies(turns(*pair)))
        nats.append(F.cross_entropy(model(ids[None, :-1])[0], ids[1:], reduction="none")[mask[1:]])
    return torch.cat(nats)


@pytest.mark.parametrize("micro_batch", [None, 1, 7])
def test_the_loss_is_on_the_replies_alone_and_no_chat_sees_another(kvgpt, instruct, micro_batch):
    expected = reply_loss(*load("instruct", "cpu", "float32"), PAIRS)
    scored = kvgpt.json("eval", "instruct", "--data", chats())
    assert (scored["loss"], scored["tokens"]) == (
        pytest.approx(expected.mean().item()),
        len(expected),
    )

    settings = {
        "init": "instruct",
        "architecture": {},
        "batch_size": 30,
        "micro_batch": micro_batch,
    }
    train(quick_options("chats.jsonl", "run", steps=1, **settings))
    logged = json.loads(Path("run/metrics.jsonl").read_text().splitlines()[0])
    assert logged["train_loss"] == pytest.approx(expected.mean().item(), rel=1e-5)


def test_two_processes_train_on_chats_as_one_does(instruct):
    flags = ["--init", "instruct", "--data", chats(), "--steps", 3, "--no-plot", "--json"]
    launch = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node", 2]
    losses = [
        json.loads(process(*how, ROOT / "train.py", *flags, "--out", out).stdout)["val_loss"]
        for how, out in [([], "one"), (launch, "two")]
    ]
    assert losses[0] == pytest.approx(losses[1], rel=1e-3)


def test_a_model_from_scratch_learns_to_chat_and_resumes_exactly(kvgpt):
    path, shape = chats(pairs=PAIRS[:4]), TINY | {"context": 8, "n_embd": 64}
    train(quick_options(path, "whole", steps=150, decay=0, warmup=0, architecture=shape))
    train(quick_options(path, "parts", steps=70, decay=0, warmup=0, architecture=shape))
    kvgpt.json("train", "--out", "parts", "--resume", "--steps", 150)
    whole, parts = (load(f"{name}/latest")[0].embed.weight for name in ("whole", "parts"))
    assert whole.equal(parts)
    said = kvgpt.json("generate", "whole", "--chat", "--prompt", PAIRS[3][0], "--temperature", 0)
    assert said["completions"][0]["text"] == PAIRS[3][1]
    assert kvgpt.json("eval", "whole", "--questions", path)["accuracy"] == 1
    assert (
        kvgpt.json("eval", "whole", "--questions", chats("alpaca", "a.csv", PAIRS[:4]))["right"]
        == 4
    )


def test_long_chats_are_cut_and_counted(kvgpt, instruct):
    path = chats(pairs=[("a", "b " * 90), ("q " * 90, "c"), ("d", "e")])
    flags = ["train", "--init", "instruct", "--data", path, "--steps", 1, "--no-plot", "--context"]
    assert "cut 2 chats to the context of 40, and left out 1" in kvgpt(*flags, 40)[2]
    assert "no reply begins within the context of 4" in kvgpt.refuses(*flags, 4)


def test_a_tenth_of_many_chats_is_held_out():
    corpus = prepare(Data(data=[chats(pairs=PAIRS * 10)]), Tokenizer())
    train_chats, held_out = corpus.split()
    assert (len(train_chats.starts), len(held_out.starts)) == (270, 30)
    assert not set(train_chats.starts) & set(held_out.starts)


@pytest.mark.parametrize("shape", [shape for shape in SHAPES if shape != "parts"])
def test_batch_answers_each_shape_as_a_chat_would(kvgpt, instruct, shape):
    flags = ["--temperature", 0, "--max-new-tokens", 6, "--dtype", "float32", "--no-compile"]
    (row,) = kvgpt.json("batch", "instruct", chats(shape, pairs=PAIRS[:1]), *flags)["completions"]
    alone = kvgpt.json("generate", "instruct", "--chat", "--prompt", PAIRS[0][0], *flags)
    assert row["token_ids"] == alone["completions"][0]["token_ids"]
    assert (row["messages"], row["expected"]) == (turns(PAIRS[0][0]), PAIRS[0][1])


TEMPLATED = "<s>user\nWhy?<|end|>\n<s>assistant\n"


@pytest.mark.parametrize(
    "command",
    [
        ["generate", "instruct", "--prompt", TEMPLATED, "--max-new-tokens", 1],
        ["look", "instruct", "--prompt", TEMPLATED],
        ["batch", "instruct", "prompts.jsonl", "--max-new-tokens", 1, "--no-compile"],
        ["eval", "instruct", "--questions", "questions.jsonl", "--no-compile"],
        ["eval", "instruct", "--data", "texts.jsonl"],
        ["eval", "instruct", "--data", "pairs.jsonl"],
        ["train", "--init", "instruct", "--data", "texts.jsonl", "--steps", 1, "--context", 8],
    ],
)
def test_chat_markers_in_text_need_a_flag(kvgpt, instruct, command):
    write("prompts.jsonl", [{"prompt": TEMPLATED}])
    write("questions.jsonl", [{"prompt": TEMPLATED, "answer": "So"}])
    write("texts.jsonl", [{"text": TEMPLATED}] * 20)
    write("pairs.jsonl", [{"prompt": TEMPLATED, "completion": "So."}])
    refusal = kvgpt.refuses(*command)
    assert "--special-tokens to read it" in refusal
    assert "--no-special-tokens to keep it" in refusal
    assert [kvgpt(*command, flag)[0] for flag in ("--special-tokens", "--no-special-tokens")] == [
        0,
        0,
    ]


def test_special_tokens_reads_markers_as_the_template_would_write_them(instruct):
    expected = ChatEncoder(instruct)(turns("Why?"))
    assert instruct.encode_prompt(TEMPLATED, special_tokens=True) == expected
    assert instruct.decode(instruct.encode_prompt(TEMPLATED, special_tokens=False)) == TEMPLATED
    texts = write("texts.jsonl", [{"text": TEMPLATED}])
    assert prepare(Data(data=[texts], special_tokens=True), instruct).tokens.tolist() == expected
    pairs = write("pairs.jsonl", [{"prompt": TEMPLATED, "completion": "So."}])
    assert first_chat(pairs, instruct, special_tokens=True) == [f"{TEMPLATED}So.</s>", "So.</s>"]


def test_a_model_with_no_template_has_no_markers_and_says_how_to_chat(kvgpt, run):
    kvgpt.json("generate", run, "--prompt", "<|endoftext|>", "--max-new-tokens", 1)
    assert "no chat template" in kvgpt.refuses("eval", run, "--data", chats())
    assert "line 1: this model has no chat template" in kvgpt.refuses("batch", run, "chats.jsonl")
    assert with_a_template(Tokenizer()).chat_markers == ["<|endoftext|>"]


@pytest.mark.hub
def test_smollm2_s_masks_cover_what_each_reply_adds_to_its_prompt():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    theirs, said = (
        transformers.AutoTokenizer.from_pretrained(name),
        turns("Hi 🌊", "Yo", "2+2?", "4"),
    )

    def length(count, prompt):
        return len(theirs.apply_chat_template(said[:count], add_generation_prompt=prompt).input_ids)

    ids, mask = ChatEncoder(load(name)[1]).with_replies(said)
    assert ids == theirs.apply_chat_template(said).input_ids
    replies = [i for turn in (1, 3) for i in range(length(turn, True), length(turn + 1, False))]
    assert [i for i, inside in enumerate(mask) if inside] == replies
