"""Read and write a Hugging Face folder's tokenizer, with the ids that transformers gives.

That takes more than tokenizer.json. For three classes of tokenizer, transformers keeps only the
file's vocabulary and merges, and brings its own rules for cutting text. Special tokens can be
named in three more files.
"""

import json
from pathlib import Path
from typing import Any

from kvgpt.common.errors import UserError, first_line
from kvgpt.common.files import parse_object, read_json, read_text, write_json
from kvgpt.options import build
from kvgpt.tokens.tokenizer import END_OF_TEXT, Tokenizer, merges_of

Json = dict[str, Any]
LIMIT = 200_000_000  # characters in a vocabulary
SPACE = "\u2581"  # how SentencePiece writes one
QWEN2_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# The classes that bring their own rules, and the special tokens that each has unless it is told.
DEFAULT_NAMES = {
    "LlamaTokenizer": {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"},
    "Qwen2Tokenizer": dict.fromkeys(("unk_token", "eos_token", "pad_token"), END_OF_TEXT),
    "GPT2Tokenizer": dict.fromkeys(("unk_token", "bos_token", "eos_token"), END_OF_TEXT),
}
FAMILY_CLASSES = {"gpt2": "GPT2Tokenizer", "qwen2": "Qwen2Tokenizer", "qwen3": "Qwen2Tokenizer"}
FAMILY_END = {"gpt2": 50_256, "llama": 2, "mistral": 2}  # if nothing in the folder names one
TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
# Before there was a generation_config.json, config.json held these.
GENERATION_KEYS = (
    "bos_token_id", "eos_token_id", "pad_token_id", "do_sample", "temperature", "top_k", "top_p",
    "repetition_penalty", "max_length",
)  # fmt: skip


def _optional(path: Path) -> Json:
    return read_json(path) if path.exists() else {}


def _settings(folder: Path) -> Json:
    """tokenizer_config.json, with what older folders keep in two other files."""
    settings = _optional(folder / "tokenizer_config.json")
    if "added_tokens_decoder" not in settings:
        settings |= _optional(folder / "special_tokens_map.json")
        special = {*_names(settings, None).values(), *map(_content, _unnamed(settings))}
        settings["added_tokens_decoder"] = {
            token_id: {"content": text, "special": text in special, "in_other_file": True}
            for text, token_id in _optional(folder / "added_tokens.json").items()
        }
    return settings


def _content(token: Any) -> str:
    return str(token["content"] if isinstance(token, dict) else token)


def _names(settings: Json, kind: str | None) -> dict[str, str]:
    """Such as bos_token. A template is given every one."""
    extra = settings.get("extra_special_tokens")
    named = {key: x for key, x in settings.items() if key.endswith("_token")}
    named = DEFAULT_NAMES.get(kind or "", {}) | named | (extra if isinstance(extra, dict) else {})
    return {key: _content(x) for key, x in named.items() if x and isinstance(x, str | dict)}


def _unnamed(settings: Json) -> list[Any]:
    tokens = settings.get("extra_special_tokens") or settings.get("additional_special_tokens")
    return tokens if isinstance(tokens, list) else []


def _class_with_rules(config: Json, settings: Json, spec: str) -> str | None:
    """The class that AutoTokenizer would choose, if it is one that brings its own rules."""
    family = config.get("model_type")
    declared = str(settings.get("tokenizer_class") or config.get("tokenizer_class") or "")
    kind = declared.removesuffix("Fast") or FAMILY_CLASSES.get(str(family))
    if not settings.get("auto_map"):
        if family == "qwen2":  # whatever the folder declares
            return "Qwen2Tokenizer"
        if family in ("mistral", "ministral") and spec:
            return None
        if kind == "LlamaTokenizer" and '"ByteLevel"' in spec:  # a common mislabel
            return None
    return kind if kind in DEFAULT_NAMES else None


def _apply_rules(backend: Any, kind: str, settings: Json) -> None:
    from tokenizers import Regex, decoders, normalizers, pre_tokenizers

    prefix_space = settings.get("add_prefix_space")
    backend.normalizer = normalizers.NFC() if kind == "Qwen2Tokenizer" else None
    backend.model.ignore_merges = False
    if kind == "LlamaTokenizer":
        prefix_space = prefix_space is not False
        scheme = "never" if not prefix_space else "always" if settings.get("legacy") else "first"
        backend.pre_tokenizer = pre_tokenizers.Metaspace(SPACE, scheme, split=False)
        backend.model.byte_fallback = backend.model.fuse_unk = True
        steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        strip = [decoders.Strip(" ", left=1)] if prefix_space else []
        backend.decoder = decoders.Sequence([*steps, *strip])
        return
    backend.decoder = decoders.ByteLevel()
    to_bytes = pre_tokenizers.ByteLevel(bool(prefix_space), use_regex=kind == "GPT2Tokenizer")
    split = pre_tokenizers.Split(Regex(QWEN2_SPLIT), "isolated")
    own_split = kind == "Qwen2Tokenizer"
    backend.pre_tokenizer = pre_tokenizers.Sequence([split, to_bytes]) if own_split else to_bytes


def _from_older_files(folder: Path, kind: str | None, settings: Json) -> Any:
    """The vocabulary of a folder that has no tokenizer.json."""
    import tokenizers

    if kind == "LlamaTokenizer" and (folder / "tokenizer.model").exists():
        from sentencepiece.sentencepiece_model_pb2 import ModelProto

        pieces = ModelProto.FromString((folder / "tokenizer.model").read_bytes()).pieces
        vocab = {x.piece: i for i, x in enumerate(pieces)}
        backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, merges_of(vocab)))
        backend.add_special_tokens([x.piece for x in pieces if x.type == x.CONTROL])
        if not _unnamed(settings):  # as in transformers, a list of its own replaces these
            backend.add_special_tokens([x.piece for x in pieces if x.type == x.USER_DEFINED])
        return backend
    files = [folder / "vocab.json", folder / "merges.txt"]
    if kind and all(file.exists() for file in files):
        return tokenizers.Tokenizer(tokenizers.models.BPE.from_file(*map(str, files)))
    raise UserError(
        f"{folder} has no tokenizer.json. Copy in the one that the model was trained with, or have "
        "transformers write it with tokenizer.save_pretrained"
    )


def _add_tokens(backend: Any, settings: Json, names: dict[str, str]) -> None:
    from tokenizers import AddedToken

    def known() -> set[str]:
        return {token.content for token in backend.get_added_tokens_decoder().values()}

    in_file = known()
    for _, token in sorted(settings["added_tokens_decoder"].items(), key=lambda x: int(x[0])):
        if not (token.get("in_other_file") and token["content"] in in_file):
            flags = {flag: token[flag] for flag in TOKEN_FLAGS if flag in token}
            flags["special"] = flags.get("special") or token["content"] in names.values()
            backend.add_tokens([AddedToken(token["content"], **flags)])
    special, added = [*names.values(), *map(_content, _unnamed(settings))], known()
    backend.add_special_tokens([text for text in dict.fromkeys(special) if text not in added])


def _backend(folder: Path, config: Json, settings: Json) -> tuple[Any, dict[str, str]]:
    import tokenizers

    path = folder / "tokenizer.json"
    spec = read_text(path, LIMIT) if path.exists() else ""
    kind = _class_with_rules(config, settings, spec)
    if spec:
        backend = tokenizers.Tokenizer.from_str(spec)
    else:
        backend = _from_older_files(folder, kind, settings)
    if kind and isinstance(backend.model, tokenizers.models.BPE):
        _apply_rules(backend, kind, settings)
    names = _names(settings, kind)
    _add_tokens(backend, settings, names)
    if not spec and settings.get("add_bos_token") and (start := names.get("bos_token")):
        backend.post_processor = tokenizers.processors.TemplateProcessing(
            single=[start, "$A"], special_tokens=[(start, backend.token_to_id(start))]
        )
    return backend, names


def _beyond_embeddings(backend: Any, embeddings: int | None) -> bool:
    return bool(embeddings and max(backend.get_added_tokens_decoder(), default=0) >= embeddings)


def _spec(backend: Any, embeddings: int | None) -> str:
    """Without added tokens that have no embedding, as a late <pad> may not. They become text."""
    spec = str(backend.to_str())
    if _beyond_embeddings(backend, embeddings):
        whole = parse_object(spec, "tokenizer.json")
        whole["added_tokens"] = [x for x in whole["added_tokens"] if x["id"] < embeddings]
        return json.dumps(whole)
    return spec


def _end_tokens(sources: list[Json], backend: Any, names: dict[str, str]) -> list[int]:
    """All that the folder names. A chat model often has its base model's in config.json."""
    ends: list[Any] = []
    for source in sources:
        ids = source.get("eos_token_id")
        ends += ids if isinstance(ids, list) else [ids]
    ends += [backend.token_to_id(names[key]) for key in ("eos_token", "eot_token") if key in names]
    return [end for end in dict.fromkeys(ends) if end is not None]


def _chat_template(folder: Path, settings: Json) -> Any:
    for path in (
        folder / "chat_template.jinja",
        folder / "additional_chat_templates/default.jinja",
    ):
        if path.exists():
            return read_text(path)
    templates = settings.get("chat_template")
    if isinstance(templates, list):
        templates = {template["name"]: template["template"] for template in templates}
    return templates.get("default") if isinstance(templates, dict) else templates


def import_tokenizer(folder: Path) -> Tokenizer:
    config = _optional(folder / "config.json")
    generation = _optional(folder / "generation_config.json")
    generation = generation or {k: x for k in GENERATION_KEYS if (x := config.get(k)) is not None}
    try:
        settings = _settings(folder)
        backend, names = _backend(folder, config, settings)
        template = _chat_template(folder, settings)
        embeddings = config.get("vocab_size")
        spec = _spec(backend, embeddings)
        named = _end_tokens([config, generation], backend, names)
        named = named or [FAMILY_END.get(config.get("model_type", ""), -1)]
        ends = [end for end in named if 0 <= end < (embeddings or backend.get_vocab_size())]
    except UserError:
        raise
    except Exception as error:  # the libraries raise nothing narrower
        raise UserError(f"the tokenizer in {folder} is damaged: {first_line(error)}") from None
    if not ends:
        raise UserError(
            f"{folder} names no end token that its model has: set eos_token_id in config.json"
        )
    values = {"spec": spec, "chat_template": template, "special_names": names, "eos_ids": ends}
    tokenizer = build(Tokenizer, values | {"kind": "huggingface", "generation": generation})
    if not _beyond_embeddings(backend, embeddings):
        tokenizer.use_backend(backend)
    return tokenizer


def generation_settings(tokenizer: Tokenizer) -> Json:
    """The source's, if the model came from one, and with every end token."""
    kept = {
        k: x for k, x in tokenizer.generation.items() if not k.startswith(("_", "transformers"))
    }
    ends = tokenizer.eos_ids
    start = {} if kept else {"bos_token_id": tokenizer.start[0]}
    return start | kept | {"eos_token_id": ends[0] if len(ends) == 1 else list(ends)}


def export_tokenizer(tokenizer: Tokenizer, family: str, folder: Path) -> None:
    import tokenizers

    spec = tokenizer.as_huggingface.spec
    names = tokenizer.special_names or {"eos_token": END_OF_TEXT}
    settings: Json = {"tokenizer_class": "PreTrainedTokenizerFast", **names}
    if family == "qwen2":
        # transformers would put Qwen's rules in place of ours, unless the folder has a table of
        # its own classes. An empty one names no code.
        ours, theirs = (tokenizers.Tokenizer.from_str(spec) for _ in range(2))
        if is_bpe := isinstance(theirs.model, tokenizers.models.BPE):
            _apply_rules(theirs, "Qwen2Tokenizer", {})
        if not is_bpe or ours.to_str() != theirs.to_str():
            settings["auto_map"] = {"AutoTokenizer": [None, None]}
    write_json(folder / "tokenizer_config.json", settings)
    write_json(folder / "generation_config.json", generation_settings(tokenizer))
    (folder / "tokenizer.json").write_text(spec, encoding="utf-8")
    if tokenizer.chat_template:
        (folder / "chat_template.jinja").write_text(tokenizer.chat_template, encoding="utf-8")
