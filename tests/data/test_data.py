import csv
import functools
import http.server
import io
import json
import os
import shutil
import threading
import tracemalloc
from pathlib import Path

import fsspec
import numpy as np
import pytest
from conftest import process, serving
from hypothesis import given
from hypothesis import strategies as st

from kvgpt.common.errors import UserError
from kvgpt.data import corpus
from kvgpt.data.corpus import Split, prepare, training_batch
from kvgpt.data.documents import COMPRESSIONS
from kvgpt.data.tables import read_csv
from kvgpt.data.vocabulary import choose_tokenizer
from kvgpt.options import Data
from kvgpt.tokens import pieces, tokenizer
from kvgpt.tokens.tokenizer import Tokenizer

ROWS = ["NA", "007", 'two lines,\nand "quotes"; é', "<|endoftext|>"]


def documents(*data, **settings):
    tokens = prepare(Data(data=list(data), **settings), Tokenizer()).tokens
    return [
        bytes(part[1:].tolist()).decode()
        for part in np.split(tokens, np.flatnonzero(tokens == 256))[1:]
    ]


def as_csv(separator=",", header=("id", "text"), above=""):
    out = io.StringIO()
    csv.writer(out, delimiter=separator, lineterminator="\n").writerows([header, *enumerate(ROWS)])
    return above + out.getvalue()


FILES = {
    "a.csv": as_csv(),
    "semicolons.CSV": as_csv(";", ("ID", " Text")),
    "title.csv": as_csv(above="My export, March\n,\n\n") + ",\n\n",
    "a.tsv": as_csv("\t"),
    "a.jsonl": "".join(json.dumps({"id": 1, "Text": row}) + "\n\n" for row in [*ROWS, "", None]),
}


@pytest.mark.parametrize("windows", [False, True])
@pytest.mark.parametrize("name", FILES)
def test_tables_give_the_same_documents_however_they_were_saved(name, windows):
    content = "\ufeff" + FILES[name].replace("\n", "\r\n") if windows else FILES[name]
    Path(name).write_bytes(content.encode())
    assert documents(name) == ROWS


@pytest.mark.parametrize("header", ["text", "id\ttext"])
def test_a_tsv_that_was_written_with_no_quoting(header):
    rows = ['"Stop," he said', "one, two", '"Never closed', "last"]
    lines = [f"{i}\t{row}" if "id" in header else row for i, row in enumerate(rows)]
    Path("a.tsv").write_text("\n".join([header, *lines]) + "\n")
    assert documents("a.tsv") == rows


@given(
    st.lists(st.text('a ,;"\n', min_size=1).filter(str.strip), min_size=1), st.sampled_from(",;\t")
)
def test_whatever_the_csv_module_writes_is_read_back(rows, separator):
    out = io.StringIO()
    csv.writer(out, delimiter=separator, lineterminator="\n").writerows(
        [("id", "text"), *enumerate(rows)]
    )
    lines = io.StringIO(out.getvalue())
    assert [row["text"] for row in read_csv(lines, "a.csv", None, ",")] == rows


def test_a_corpus_is_tokenised_in_less_memory_than_it_fills(monkeypatch):
    monkeypatch.setattr(corpus, "BATCH_CHARACTERS", 1000)
    Path("big.txt").write_text("some words\n" * 3_000_000)
    tracemalloc.start()
    count = len(prepare(Data(data="big.txt"), Tokenizer()).tokens)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (count, peak < count / 2) == (33_000_001, True)


def test_a_folder_says_which_folders_it_leaves_out(capsys):
    for name in ("d/notes/checkpoint.json", "d/notes/a.txt", "elsewhere/b.txt"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(name)
    Path("d/link").symlink_to(Path("elsewhere").resolve())
    assert documents("d") == ["d/notes/a.txt"]
    assert "d/link" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", '{"content": "ok"}\n{"content": "no", "text": null}'),
        ("a.csv", "id,type,content\n1,text,ok\n2,text,no"),
        ("a.csv", "created,body\n2024-01-01 10:00,ok\n2024-01-01 11:00 UTC,no"),
    ],
)
def test_what_only_looks_ambiguous_is_read(name, content):
    Path(name).write_text(content)
    assert documents(name) == ["ok", "no"]


def test_parquet_and_a_chosen_column():
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    parquet.write_table(arrow.table({"n": [1, 2, 3, 4], "story": ROWS}), "a.parquet")
    assert documents("a.parquet", column="story") == ROWS
    with pytest.raises(UserError, match=r"--column.*story"):
        documents("a.parquet")


def test_folders_globs_and_odd_names():
    Path("d/.git").mkdir(parents=True)
    for name, content in {
        "a.md": b"\xef\xbb\xbfa\r\n",
        "x[1].TXT": b"b",
        "c.png": b"\xff",
        ".git/d": b"no",
    }.items():
        Path("d", name).write_bytes(content)
    assert documents("d") == documents("d/*.md", "d/x[1].TXT", "d/a.md") == ["a\n", "b"]


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.txt", "café".encode("latin-1"), "a.txt is not UTF-8.*iconv"),
        ("a.txt", "hello".encode("utf-16-le"), "a.txt is not UTF-8"),
        ("a.txt", b"", "no text"),
        ("a.jsonl", b'{"text": "a"}\n{"text": ', "a.jsonl line 2"),
        ("a.jsonl", b'{"text": "a"}\n{"other": "b"}', "record 2 has no column"),
        ("a.jsonl", b'{"text": [1]}', "not text"),
        ("a.jsonl", b'{"text": "\\ud800"}', "not valid Unicode"),
        ("a.csv", b"id,text\n1,a,b\n", "line 2: more cells"),
        ("a.csv", b'id,text\n1,"never closed\n2,b\n', "line 3"),
        ("a.csv", b"a,b\n1,2\n", "--column"),
        ("a.csv", b"topic,review\nmath,so good\ncode,so bad\n", "line 1 .* or line 3"),
        ("a.csv", b"Document,Q3 export\nid,text\n1,a b\n", "line 1 .* or line 2"),
        ("a.csv", b"code,description\nA1,a red hat\n", "'description' looks more like text"),
        ("a.jsonl", b'{"title": "Mine"}\n{"title": "A", "text": "b"}', "record 1 has no column"),
        ("a.tsv", b'id\ttext\n1\t"Stop, he said\n2\tthe end"\n', "lines 2 to 3 could be"),
        ("a.zip", b"PK", "unpack"),
        ("a.parquet", b"nothing", "Parquet"),
    ],
)
def test_bad_files_are_refused_by_name(name, content, words):
    Path(name).write_bytes(content)
    with pytest.raises(UserError, match=words):
        documents(name)


def test_a_url_is_downloaded_once(tmp_path):
    Path("a.jsonl").write_text(FILES["a.jsonl"])
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with serving(handler) as url:
        assert documents(url + "/a.jsonl?raw=1") == ROWS
        Path("a.jsonl").unlink()
        assert documents(url + "/a.jsonl?raw=1") == ROWS
        with pytest.raises(UserError, match="404"):
            documents(url + "/missing.txt")


def test_datasets_with_a_config_a_split_and_a_budget(monkeypatch):
    monkeypatch.setenv("HF_DATASETS_OFFLINE", "1")
    pytest.importorskip("datasets")
    for folder in ("set", "table", "plain"):
        Path(folder).mkdir()
    Path("set/README.md").write_text(
        "---\nconfigs:\n- config_name: one\n  data_files: one.jsonl\n- config_name: two\n"
        "  data_files:\n  - split: test\n    path: two.jsonl\n---\n"
    )
    Path("set/one.jsonl").write_text('{"story": "abcdef"}\n' * 1000)
    Path("set/two.jsonl").write_text(
        "".join(json.dumps({"n": 1, "story": row}) + "\n" for row in ROWS)
    )
    assert documents("hf:set", dataset_config="two", split="test", column="story") == ROWS
    assert documents("hf:set", dataset_config="one", max_tokens=10) == ["abcdef", "ab"]
    with pytest.raises(UserError, match="no split"):
        documents("hf:set", dataset_config="two")
    Path("table/train.csv").write_text(as_csv(), encoding="utf-8")
    Path("plain/x[1].txt").write_bytes(b"\xef\xbb\xbfa\r\nb\r\n")
    assert documents("hf:table", "hf:plain") == [*ROWS, "a\nb\n"]


def test_tokens_are_reused_until_an_input_changes(monkeypatch, text):
    path = Path("a.txt")
    path.write_text("one")
    assert documents("a.txt") == ["one"]
    with monkeypatch.context() as patch:
        patch.setattr(corpus, "read_documents", None)
        assert documents("a.txt") == ["one"]
    before = path.stat()
    path.write_text("two")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert documents("a.txt") == ["two"]
    bpe = choose_tokenizer("bpe:300", Data(data=text))
    assert prepare(Data(data="a.txt"), bpe).tokens[1:].tolist() == bpe.encode("two")


def test_ids_above_65535_survive():
    backend = tokenizer.byte_level_bpe({"a": 70_000, "<|endoftext|>": 0}, [])
    Path("a.txt").write_text("aa")
    big = Tokenizer("huggingface", backend.to_str(), (0,))
    assert prepare(Data(data="a.txt"), big).tokens.tolist() == [0, 70_000, 70_000]


def test_validation_is_drawn_across_documents():
    for name in "abc":
        Path(f"{name}.jsonl").write_text((json.dumps({"text": name * 20}) + "\n") * 200)
    Path("d.txt").write_text("d" * 4000)
    whole = prepare(Data(data=["*.jsonl", "d.txt"]), Tokenizer())
    train, val = (np.bincount(x.windows([0], len(x))[0], minlength=257) for x in whole.split())
    assert val[97:101].tolist() == [400] * 4
    assert (train + val).tolist() == np.bincount(whole.tokens).tolist()


def test_an_epoch_visits_the_text_once():
    text = Split.of(np.arange(1000), [0, 500], [400, 1000])
    seen = np.concatenate(
        [training_batch(text, step, 8, 10, 0)[:, :-1].ravel() for step in range(11)]
    )
    assert len(set(seen)) == len(seen) == 880
    assert not set(seen) & set(range(400, 500))


@pytest.fixture(scope="module")
def gpt2():
    return choose_tokenizer("gpt2", Data())


@pytest.mark.hub
@given(
    st.lists(
        st.sampled_from(["a", "It's", " ", "  ", "\n", "\n\n", "12", ".", "é", "語"]), max_size=150
    )
)
def test_tokenising_in_pieces_equals_tokenising_whole(gpt2, parts):
    text = "".join(part + " x y" * (i % 5 == 0) for i, part in enumerate(parts))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pieces, "PIECE", 40)
        assert "".join(part.text for part in Tokenizer().cut([text[:50], text[50:]])) == text
        assert gpt2.encode(text) == gpt2.backend.encode_ordinary(text)


@pytest.mark.hub
def test_gpt2_s_tokenizer(gpt2):
    assert gpt2.encode("Hello world") == [15496, 995]
    assert gpt2.vocab_size == 50_257
    assert 50_256 not in gpt2.encode("<|endoftext|>")
    spaces = " " * 1_000_000 + "a"
    assert gpt2.decode(gpt2.encode(spaces)) == spaces


def test_a_trained_bpe_is_shorter_and_loses_nothing(text):
    bpe, sample = choose_tokenizer("bpe:300", Data(data=text)), "the cache\t😀 <|endoftext|>"
    assert bpe.decode(bpe.encode(sample)) == sample
    assert len(bpe.encode("the cache grows")) <= 5


def test_a_stray_file_in_a_folder_can_be_left_out():
    files = {
        "a.txt": b"a",
        "sums.csv": b"x,y\n1,2\n",
        "old/b.txt": b"\xff",
        "node_modules/c.js": b"c",
    }
    for name, content in files.items():
        Path("d", name).parent.mkdir(parents=True, exist_ok=True)
        Path("d", name).write_bytes(content)
    with pytest.raises(UserError, match=r"--exclude sums\.csv"):
        documents("d")
    with pytest.raises(UserError, match=r"--exclude b\.txt"):
        documents("d", exclude=["*.csv"])
    assert documents("d", exclude=["*.csv", "old"]) == ["a"]
    assert documents("d/**/*.txt", exclude=["d/old"]) == ["a"]


RECORDS = [{"id": i, "Text": row} for i, row in enumerate(ROWS)]
LINES = "".join(json.dumps(row) + "\n" for row in RECORDS)


@pytest.mark.parametrize("windows", [False, True])
@pytest.mark.parametrize(
    "content",
    [
        LINES,
        json.dumps(RECORDS, indent=2),
        json.dumps(ROWS),
        json.dumps({"version": 1, "data": RECORDS}),
        json.dumps({"id": [0, 1, 2, 3], "text": ROWS}),
        json.dumps({"text": dict(enumerate(ROWS))}),
        "\n".join(json.dumps(row, indent=1) for row in RECORDS),
    ],
)
def test_a_json_file_gives_its_records(content, windows):
    content = "\ufeff" + content.replace("\n", "\r\n") if windows else content
    Path("a.JSON").write_bytes(content.encode())
    assert documents("a.JSON") == ROWS


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (json.dumps(RECORDS)[:-9], "not valid JSON"),
        ('{"a": 1, "b": 2}', "--column"),
        ("[1]", "record 1"),
    ],
)
def test_json_that_holds_no_records_is_refused(content, cause):
    Path("a.json").write_text(content)
    with pytest.raises(UserError, match=cause):
        documents("a.json")


def compress(name, content):
    kind = COMPRESSIONS[Path(name).suffix.lower()]
    with fsspec.open(name, "wb", compression=kind) as file:
        file.write(content.encode())


@pytest.mark.parametrize("name", ["a.jsonl.gz", "a.json.zst", "a.CSV.BZ2", "a.tsv.xz"])
def test_a_compressed_file_is_read_whole_or_refused(name):
    compress(name, LINES if "json" in name else as_csv("\t" if "tsv" in name else ","))
    assert documents(name) == ROWS
    Path(name).write_bytes(Path(name).read_bytes()[:-12])
    with pytest.raises(UserError, match="cannot read"):
        documents(name)


def test_a_folder_s_shards_and_records_are_read_and_its_settings_are_not():
    Path("d").mkdir()
    compress("d/a.json.gz", json.dumps({"text": "from a shard"}))
    Path("d/b.json").write_text(json.dumps([{"text": "from an array"}]))
    Path("d/package.json").write_text(json.dumps({"name": "a package", "code": "E1"}))
    assert documents("d") == ["from a shard", "from an array"]


def test_a_link_s_name_gives_the_format_where_its_target_has_none():
    Path("blob").write_text(LINES)
    Path("a.jsonl").symlink_to("blob")
    assert documents("a.jsonl") == ROWS


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="there are no named pipes here")
@pytest.mark.parametrize(
    ("content", "column", "expected"),
    [
        (LINES, None, ROWS),
        (as_csv(), "text", ROWS),
        ("[a link] and text", None, ["[a link] and text"]),
    ],
)
def test_a_pipe_is_read_once_and_serves_every_reader(content, column, expected):
    os.mkfifo("pipe")
    threading.Thread(target=Path("pipe").write_bytes, args=[content.encode()], daemon=True).start()
    assert documents("pipe", column=column) == documents("pipe", column=column) == expected


def test_standard_input_can_be_trained_on(text):
    flags = ["--data", "-", "--tokenizer", "bpe:300", "--steps", 1, "--no-plot", "--json"]
    done = process(
        "-m", "kvgpt", "train", "quick", *flags, input=text.read_text("utf-8"), encoding="utf-8"
    )
    assert json.loads(done.stdout)["step"] == 1, done.stderr


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl", "a.csv", "a.json"])
def test_a_bad_byte_is_named_by_its_line(name):
    line = b'{"text": "%s"}\r\n' if "json" in name else b"%s\r\n"
    Path(name).write_bytes(line % b"text" + line % "“é”".encode() * 200_000 + line % b"it\x92s")
    with pytest.raises(UserError, match="line 200,002 has the byte 0x92"):
        documents(name)


@pytest.mark.parametrize("command", ["train", "eval", "convert", "compare"])
@pytest.mark.parametrize(
    "flag", [("--column", "a"), ("--split", "test"), ("--dataset-config", "a"), ("--exclude", "b")]
)
def test_a_flag_that_has_no_effect_is_an_error(kvgpt, run, text, command, flag):
    start = {"eval": [run], "convert": [run, "--n-kv-head", 1]}.get(command, [])
    assert f"error: {flag[0]} " in kvgpt.refuses(command, *start, "--data", text, *flag)


def test_a_config_s_dataset_settings_give_way_to_other_data(kvgpt, text):
    Path("a.toml").write_text('data = "hf:a/b"\ndataset_config = "c"\n[model]\ncontext = 8')
    assert kvgpt.json("train", "a.toml", "--data", text, "--steps", 1, "--no-plot")["step"] == 1


@pytest.mark.parametrize("converted", [False, True])
def test_init_never_trains_on_another_file_of_the_same_name(kvgpt, text, monkeypatch, converted):
    shutil.copy(text, "my.txt")
    short = ["--steps", 1, "--no-plot"]
    source = Path(kvgpt.json("train", "quick", "--data", "my.txt", *short)["out"]).resolve()
    if converted:
        flags = ["--n-kv-head", 1, "--method", "mean", "--data", text]
        source = Path(kvgpt.json("convert", source, *flags)["out"]).resolve()
    Path("other").mkdir()
    monkeypatch.chdir("other")
    Path("my.txt").write_text("another text. " * 999)
    assert "name the text with --data" in kvgpt.refuses("train", "--init", source, *short)
    shutil.copy(text, "my.txt")
    assert kvgpt.json("train", "--init", source, *short, "--max-tokens", 9000)["step"] == 1


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (r'[{"text": "low \ude00 here"}]', "not valid JSON"),
        (r'[{"text": "high \ud83d here"}]', "half a character"),
        (r'[{"text": "\ud83d\u0041"}]', "half a character"),
        ('{"content": "Some notes", "data": [{"text": "a b"}]}', "also a list of records"),
    ],
)
def test_json_that_would_be_misread_is_refused(monkeypatch, content, words):
    monkeypatch.setattr("kvgpt.data.documents.CHUNK", 3)
    Path("a.json").write_text(content)
    with pytest.raises(UserError, match=words):
        documents("a.json")


@pytest.mark.parametrize("chunk", [1, 5, 999])
def test_records_are_found_behind_a_status_a_link_or_a_short_first_text(monkeypatch, chunk):
    monkeypatch.setattr("kvgpt.data.documents.CHUNK", chunk)
    rows = ["one", "two words", r"\ud83d", "🌊"]
    Path("folder").mkdir()
    Path("blob.v1").write_text(json.dumps({"code": 200, "data": [{"text": x} for x in rows]}))
    Path("folder/a.json").symlink_to("../blob.v1")
    assert documents("folder") == rows
