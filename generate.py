"""Generate text with a KV cache: read the prompt once (prefill), then add one token at a time.

    python generate.py [MODEL] --prompt "def "

or from Python:

    model, tokenizer = load("HuggingFaceTB/SmolLM2-135M")
    report = generate(model, tokenizer, "Once upon a time", max_new_tokens=50)
    print(report.completions[0].text, report, sep="\\n")

Several texts are generated at once, one in each of the B rows of a batch. Turning their tokens into
words, noticing when they end, and timing it all is the work of kvgpt/decoding/.
"""

if __name__ == "__main__":  # This comes first, so that --help need not wait for torch.
    from kvgpt.cli.main import script

    script("generate")

from typing import Any

import torch
from torch import Tensor

from kvgpt.common.tidy import leaving_no_trace
from kvgpt.decoding.logits import checking_logits, likeliest_first
from kvgpt.decoding.report import Report
from kvgpt.decoding.session import Session
from kvgpt.decoding.texts import Texts, Watcher
from kvgpt.model import GPT, KVCache
from kvgpt.options import Generating, Sampling, build
from kvgpt.tokens.tokenizer import Tokenizer


@torch.inference_mode()
def generation_loop(session: Session, texts: Texts) -> Report:
    """The session holds the model and its cache, and `texts` holds the tokens so far."""
    # Prefill: run each whole prompt through the model, which stores its keys and values in the
    # cache. Its last token's logits score what could come next.
    logits = session.prefill(texts.prompts)  # (B, vocab_size)

    while True:
        # Sample: choose one token for each row.
        tokens = sample(logits, texts.draw_random_numbers(), session.options)  # (B, 1)
        texts.append(tokens)
        if texts.finished:
            return texts.report

        # A row that has filled the model's context starts again from its newer half.
        for row in texts.rows_at_the_limit():
            session.refill(row, texts.keep_newer_half(row))

        # Decode: this calls `decode_step`. Where it is faster, that call's tensor operations are
        # recorded once and replayed without the Python. --no-compile turns that off.
        logits = session.decode(tokens, texts.positions, texts.longest)


def decode_step(model: GPT, cache: KVCache, tokens: Tensor, pos: Tensor) -> Tensor:
    """Run only each row's newest token, (B, 1), at its position `pos`, (B, 1).

    Every layer adds this token's key and value to the cache, and attends to all that is there.
    The earlier tokens are never run again.
    """
    logits = model.forward(tokens, pos, cache)  # (B, 1, vocab_size)
    return logits[:, 0]


@checking_logits
def sample(logits: Tensor, draws: Tensor, settings: Sampling) -> Tensor:
    """Choose tokens, (B, 1), from their logits, (B, vocab_size).

    Each row brings its own random number in (0, 1], so its text does not depend on its neighbours.
    """
    if settings.temperature < 1e-6:
        return logits.argmax(dim=-1, keepdim=True)

    # A low temperature favours the likely tokens, and a high one evens the chances out.
    logits = logits / settings.temperature

    # Top-k keeps only the k likeliest tokens. `ids` says which tokens are still candidates.
    ids = torch.arange(logits.shape[-1], device=logits.device).expand_as(logits)
    if settings.top_k:
        logits, ids = logits.topk(min(settings.top_k, logits.shape[-1]))
    probabilities = logits.softmax(dim=-1)

    # Top-p keeps the likeliest tokens until their probabilities add up to p.
    if settings.top_p < 1:
        probabilities, ids = likeliest_first(probabilities, ids, settings.top_p)
        likelier = probabilities.cumsum(dim=-1) - probabilities
        probabilities = probabilities.where(likelier < max(settings.top_p, 1e-30), 0)

    # Lay the probabilities end to end, and see on which one the random number falls.
    ends = probabilities.cumsum(dim=-1)
    chosen = torch.searchsorted(ends, draws * ends[:, -1:])
    return ids.gather(-1, chosen.clamp(max=ends.shape[-1] - 1))


def generate(
    model: GPT,
    tokenizer: Tokenizer,
    /,
    prompt: str | list[str] = "",
    watch: Watcher | None = None,
    **settings: Any,
) -> Report:
    """Continue a prompt, or several. `settings` are this file's flags, such as temperature=0."""
    options = build(Generating, settings)
    prompts = [prompt] if isinstance(prompt, str) else list(prompt) or [""]
    encoded = [tokenizer.encode_prompt(text, options.special_tokens) for text in prompts]

    # The cache is allocated once, with room for the longest text that could be generated.
    rows = len(prompts) * options.num_samples
    length = max(map(len, encoded)) + options.max_new_tokens
    with (
        leaving_no_trace(model),  # dropout is off inside, and is put back afterwards
        Session(model, tokenizer, options, rows, length, decode_step) as session,
    ):
        return generation_loop(session, Texts(session, encoded, watch))
