"""A tokenizer as llama.cpp stores it.

A GGUF file holds the tokens and the merges, but only the name of the rule that splits a text into
words first. So we find the rule of llama.cpp's that splits as this tokenizer does.
"""

import json
import re
from typing import Any

from gguf import TokenType
from tokenizers import Regex, pre_tokenizers

from kvgpt.common.errors import UserError
from kvgpt.storage.hf_tokenizer import QWEN2_SPLIT, SPACE
from kvgpt.tokens.tokenizer import Tokenizer

# It has each thing that the rules treat differently.
TRIAL_TEXT = "It's DON'T we'll  CamelCase_x1 12345,678 (é語)...\n\n\tif a/b:\r\n   🌊 end"
REMEDY = "Export a folder instead, and try llama.cpp's convert_hf_to_gguf.py on it"


def _splitting_rules() -> dict[str, Any]:
    def by_pattern(pattern: str) -> Any:
        words = pre_tokenizers.Split(Regex(pattern), "isolated")
        return pre_tokenizers.Sequence([words, pre_tokenizers.ByteLevel(False, use_regex=False)])

    gpt2 = pre_tokenizers.ByteLevel(add_prefix_space=False)
    return {
        "gpt-2": gpt2,
        "smollm": pre_tokenizers.Sequence([pre_tokenizers.Digits(individual_digits=True), gpt2]),
        "qwen2": by_pattern(QWEN2_SPLIT),
        "dbrx": by_pattern(QWEN2_SPLIT.replace(r"|\p{N}|", r"|\p{N}{1,3}|")),  # cl100k, Llama 3
    }


def _splitting_rule(backend: Any) -> str:
    def words(rule: Any) -> list[str]:
        return [word for word, _ in rule.pre_tokenize_str(TRIAL_TEXT)]

    changes_text = backend.normalizer and backend.normalizer.normalize_str(TRIAL_TEXT) != TRIAL_TEXT
    if backend.pre_tokenizer and not changes_text:
        for name, rule in _splitting_rules().items():
            if words(rule) == words(backend.pre_tokenizer):
                return "llama-bpe" if name == "dbrx" and backend.model.ignore_merges else name
    raise UserError(f"this tokenizer splits words by a rule that export does not know. {REMEDY}")


def _token_types(tokens: list[str | None], backend: Any) -> list[TokenType]:
    added = backend.get_added_tokens_decoder()

    def kind(token_id: int, token: str | None) -> TokenType:
        if token is None:
            return TokenType.UNUSED
        if backend.model.byte_fallback and token == backend.model.unk_token:
            return TokenType.UNKNOWN
        if backend.model.byte_fallback and re.fullmatch(r"<0x[0-9A-F]{2}>", token):
            return TokenType.BYTE
        if token_id in added:
            return TokenType.CONTROL if added[token_id].special else TokenType.USER_DEFINED
        return TokenType.NORMAL

    return [kind(token_id, token) for token_id, token in enumerate(tokens)]


def _add_special_ids(writer: Any, tokenizer: Tokenizer) -> None:
    def named(key: str, otherwise: int) -> int:
        found = tokenizer.backend.token_to_id(tokenizer.special_names.get(key, ""))
        return otherwise if found is None else int(found)

    if len(tokenizer.prefix) > 1:
        raise UserError("llama.cpp puts one token before a text, and this tokenizer puts several")
    writer.add_add_bos_token(bool(tokenizer.prefix))
    writer.add_add_eos_token(False)
    start = tokenizer.start[0]
    writer.add_bos_token_id(start if tokenizer.prefix else named("bos_token", start))
    end = named("eos_token", tokenizer.eos_ids[0])
    writer.add_eos_token_id(end)
    # It stops at two more tokens: the end of a turn, and the end of a message.
    others = [other for other in tokenizer.eos_ids if other != end]
    for add, other in zip((writer.add_eot_token_id, writer.add_eom_token_id), others, strict=False):
        add(other)


def add_vocabulary(writer: Any, tokenizer: Tokenizer) -> None:
    tokenizer = tokenizer.as_huggingface
    backend, model = tokenizer.backend, json.loads(tokenizer.spec)["model"]
    if type(backend.model).__name__ != "BPE":
        raise UserError(f"export writes BPE tokenizers, and this is another kind. {REMEDY}")
    tokens = [backend.id_to_token(token_id) for token_id in range(tokenizer.vocab_size)]
    merges = [x.split(" ") if isinstance(x, str) else x for x in model["merges"]]
    if backend.model.byte_fallback:  # SentencePiece's kind, which merges by each token's score
        ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
        writer.add_tokenizer_model("llama")
        writer.add_token_scores([-float(ranks.get(token, len(merges))) for token in tokens])
        writer.add_add_space_prefix(tokens[tokenizer.plain_word[0]].startswith(SPACE))
    else:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(_splitting_rule(backend) if merges else "gpt-2")
        # It refuses a file with no merges, so plain bytes get one that can never apply.
        never = [tokens[tokenizer.eos_ids[0]]] * 2
        writer.add_token_merges([" ".join(pair) for pair in merges or [never]])
    writer.add_token_list([token or f"[unused {i}]" for i, token in enumerate(tokens)])
    writer.add_token_types(_token_types(tokens, backend))
    _add_special_ids(writer, tokenizer)
    if tokenizer.chat_template:
        writer.add_chat_template(tokenizer.chat_template)
