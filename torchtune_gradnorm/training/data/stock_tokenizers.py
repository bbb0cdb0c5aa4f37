"""Corrections to torchtune's tokenizers, where they change what is trained on."""

import copy
import re
from typing import Any

from torchtune.data import Message
from torchtune.models.qwen2 import Qwen2Tokenizer

# Code models are trained on text that spells these out.
_CODE_MARKERS = ("<|fim_", "<|repo_name|>", "<|file_sep|>")


def corrected(tokenizer: Any) -> Any:
    """The same tokenizer, changed in place if it is one of Qwen2's."""
    if isinstance(tokenizer, Qwen2Tokenizer):
        _keep_text_as_text(tokenizer)
        _keep_end_token(tokenizer)
    return tokenizer


def _keep_text_as_text(tokenizer: Any) -> None:
    """Its `encode` makes a control token of `<|im_end|>` in a message."""
    encode = tokenizer.encode
    names = [
        re.escape(token[2:])
        for token in tokenizer.special_tokens
        if token.startswith("<|") and not token.startswith(_CODE_MARKERS)
    ]
    # It splits words after `<|` anyway, so a cut there changes no other token.
    inside = re.compile(rf"(?<=<\|)(?={'|'.join(names)})")

    def encode_as_text(text: str, add_bos: bool = True, add_eos: bool = True) -> list[int]:
        pieces = inside.split(text)
        return [
            token
            for at, piece in enumerate(pieces)
            for token in encode(piece, add_bos and at == 0, add_eos and at == len(pieces) - 1)
        ]

    tokenizer.encode = encode_as_text


def _keep_end_token(tokenizer: Any) -> None:
    """With a `max_seq_len` it masks the last token of every row, so no model learns to stop."""
    tokenize = type(tokenizer).tokenize_messages
    unlimited = copy.copy(tokenizer)
    unlimited.max_seq_len = None

    def tokenize_messages(messages: list[Message], **options: Any) -> tuple[list[int], list[bool]]:
        whole = tokenize(unlimited, messages, **options)
        fits = not tokenizer.max_seq_len or len(whole[0]) <= tokenizer.max_seq_len
        return whole if fits else tokenize(tokenizer, messages, **options)

    tokenizer.tokenize_messages = tokenize_messages
