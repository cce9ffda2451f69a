"""Small folders in the layouts that people publish, with every kind of tokenizer."""

import functools
import io
import json
import random
from pathlib import Path

import tokenizers as tk
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

from kvgpt.storage.hf_tokenizer import QWEN2_SPLIT

WORDS = [
    "the",
    "cache",
    "grows",
    "with",
    "every",
    "token",
    "héads",
    "keys.",
    "12",
    "2024",
    "語",
    "\n",
]
MARKERS = ["<unk>", "<s>", "</s>", "<|end|>"]
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}[Q] {{ m.content }}<|end|>"
    "{% else %}{% generation %} {{ m.content + eos_token }}{% endgeneration %}{% endif %}"
    "{% endfor %}{% if tools is none and add_generation_prompt %}[A]{% endif %}"
    "{% if thinking is defined and not thinking %}{{ {'b': 'é', 'a': 1} | tojson }}{% endif %}"
)
START = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])


def prose():
    pick = random.Random(0)
    return [" ".join(pick.choices(WORDS, k=12)) for _ in range(300)]


def byte_level(split=None, prefix_space=False, start=False):
    backend = tk.Tokenizer(models.BPE())
    steps = [pre_tokenizers.ByteLevel(add_prefix_space=prefix_space, use_regex=not split)]
    if split:
        steps.insert(0, pre_tokenizers.Split(tk.Regex(split), "isolated"))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Sequence(steps), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=330, special_tokens=MARKERS, initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator(prose(), trainer)
    if start:
        backend.post_processor = START
    return backend


def with_byte_fallback(older=False):
    """Llama 2's kind. Its tokens may span spaces, which makes cutting a text hardest."""
    learner = tk.Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.Metaspace(split=False)
    texts = [text.replace("語", "") for text in prose()]
    learner.train_from_iterator(texts, trainers.BpeTrainer(vocab_size=140, show_progress=False))
    learned = json.loads(learner.to_str())["model"]
    names = [*MARKERS, *(f"<0x{byte:02X}>" for byte in range(256)), *learned["vocab"]]
    vocab, merges = {name: i for i, name in enumerate(names)}, list(map(tuple, learned["merges"]))
    backend = tk.Tokenizer(models.BPE(vocab, merges, unk_token="<unk>", byte_fallback=True))
    if older:
        backend.normalizer = normalizers.Sequence(
            [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        )
    else:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [
        decoders.Replace("▁", " "),
        decoders.ByteFallback(),
        decoders.Fuse(),
        decoders.Strip(" ", 1),
    ]
    backend.decoder, backend.post_processor = decoders.Sequence(steps), START
    backend.add_special_tokens([tk.AddedToken(name, normalized=False) for name in MARKERS])
    return backend


def unigram():
    vocab = json.loads(with_byte_fallback().to_str())["model"]["vocab"]
    scores = [(name, -1.0 - i / 997) for name, i in vocab.items()]
    backend = with_byte_fallback()
    backend.model = models.Unigram(scores, 0, byte_fallback=True)
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="always")
    return backend


def only_vocab_json(folder):
    byte_level().model.save(str(folder))


def only_sentencepiece(folder):
    import sentencepiece

    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(prose()), model_writer=model, model_type="bpe", vocab_size=320,
        byte_fallback=True, normalization_rule_name="identity", minloglevel=2,
        user_defined_symbols=["<|turn|>"],
    )  # fmt: skip
    (folder / "tokenizer.model").write_bytes(model.getvalue())


GENERIC, LLAMA = (
    {"tokenizer_class": "PreTrainedTokenizerFast"},
    {"tokenizer_class": "LlamaTokenizer"},
)
older = functools.partial(with_byte_fallback, older=True)
# Each kind's tokenizer, family and tokenizer_config.json.
KINDS = {
    "gpt2": (byte_level, "gpt2", {}),
    "prefix space": (lambda: byte_level(prefix_space=True), "llama", GENERIC),
    "llama 3": (lambda: byte_level(r"\p{N}{1,3}| ?\p{L}+|\s+|.", start=True), "llama", GENERIC),
    "mislabelled": (byte_level, "llama", LLAMA),
    "qwen2": (lambda: byte_level(QWEN2_SPLIT), "qwen2", {"tokenizer_class": "Qwen2Tokenizer"}),
    "qwen2, relabelled": (byte_level, "qwen2", GENERIC),
    "llama 2": (older, "llama", LLAMA | {"legacy": False}),
    "llama 2, legacy": (older, "llama", LLAMA | {"legacy": True}),
    "llama 2, no space": (with_byte_fallback, "llama", LLAMA | {"add_prefix_space": False}),
    "mistral, older": (older, "mistral", LLAMA),
    "mistral": (with_byte_fallback, "mistral", LLAMA),
    "unigram": (unigram, "llama", GENERIC),
    "vocab.json": (only_vocab_json, "gpt2", {}),
    "tokenizer.model": (only_sentencepiece, "llama", LLAMA | {"add_bos_token": True}),
}


def update(path, **changes):
    """Change some keys of a JSON file. `...` removes one."""
    path = Path(path)
    values = (json.loads(path.read_text()) if path.exists() else {}) | changes
    path.write_text(json.dumps({key: x for key, x in values.items() if x is not ...}))


def write_tokenizer(kind, folder):
    make, family, settings = KINDS[kind]
    folder = Path(folder)
    folder.mkdir(exist_ok=True)
    if make in (only_vocab_json, only_sentencepiece):
        make(folder)
    else:
        make().save(str(folder / "tokenizer.json"))
    names = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<unk>"}
    more = {"additional_special_tokens": ["<|end|>"], "chat_template": TEMPLATE}
    update(folder / "tokenizer_config.json", **names | more | settings)
    if not (folder / "config.json").exists():
        update(folder / "config.json", model_type=family, eos_token_id=2)
    return folder
