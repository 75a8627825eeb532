"""Sampled ids as pieces of text with their logprobs."""

from collections.abc import Iterator

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from longrein.core.engine import Sample


def pieces(reply: Sample, tokenizer: Tokenizer | None) -> Iterator[tuple[str, float]]:
    """Tokens that make a character only together are one piece. Without a tokenizer, a piece shows its id."""
    stream, logprob, pending = DecodeStream(skip_special_tokens=False), 0.0, False
    for id, token_logprob in zip(reply.ids.tolist(), reply.logprobs.tolist(), strict=False):
        text, logprob = stream.step(tokenizer, id) if tokenizer else f"{id} ", logprob + token_logprob
        if not (pending := text is None):
            yield text or "", logprob
            logprob = 0.0
    if pending:
        yield "\ufffd", logprob
