"""A torchtune tokenizer for ChatML models, with the ids that the model's own tokenizer gives."""

import secrets
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Encoding, Tokenizer
from torchtune.data import Message

from torchtune_gradnorm.errors import one_line
from torchtune_gradnorm.parsing import refusal

_START, _END = "<|im_start|>", "<|im_end|>"


class ChatMLTokenizer:
    """Trains on the text of each unmasked message and its end marker.

    Text that spells a special token, such as `<|im_end|>`, stays text.

    Args:
        path: The model's `tokenizer.json`.
        system_prompt: What the model's chat template adds when a conversation has none.
        max_seq_len: Longer samples are cut at the end.
    """

    def __init__(
        self, path: str, system_prompt: str | None = None, max_seq_len: int | None = None
    ) -> None:
        content = Path(path).read_bytes()
        try:
            self._tokenizer = Tokenizer.from_buffer(content)
        except ValueError as error:
            fix = f"name the model's tokenizer.json ({one_line(error)})."
            raise refusal("tokenizer.path", path, fix) from error
        start_id, end_id = map(self._tokenizer.token_to_id, (_START, _END))
        if start_id is None or end_id is None:
            fix = f"it lacks {_START} or {_END}; use a ChatML model, or that model's own config."
            raise refusal("tokenizer.path", path, fix)
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        self._system_prompt, self.max_seq_len = system_prompt, max_seq_len
        self.eos_id = self.pad_id = end_id
        self._marker_ids: dict[int | None, int] = {}
        self._start, self._end = self._add_alias(_START, start_id), self._add_alias(_END, end_id)

    def _add_alias(self, marker: str, marker_id: int) -> str:
        """A spelling of `marker` that no text has, and the only one that gives its id."""
        alias = f"<{secrets.token_hex(12)}>"
        added = self._tokenizer.get_added_tokens_decoder().get(marker_id)
        rules = {name: getattr(added, name, False) for name in ("lstrip", "rstrip", "normalized")}
        self._tokenizer.add_special_tokens([AddedToken(marker, special=True, **rules)])
        self._tokenizer.add_tokens([AddedToken(alias, **rules)])
        self._marker_ids[self._tokenizer.token_to_id(alias)] = marker_id
        return alias

    def tokenize_messages(self, messages: Sequence[Message]) -> tuple[list[int], list[bool]]:
        """The token ids, and for each whether it is left out of the loss."""
        if self._system_prompt and messages[0].role != "system":
            messages = [Message("system", self._system_prompt, masked=True), *messages]
        text, trained = "", bytearray()
        for message in messages:
            if message.contains_media:
                raise ValueError("it has an image, and ChatMLTokenizer takes only text")
            header, body = f"{self._start}{message.role}\n", message.text_content + self._end
            text += f"{header}{body}\n"
            trained += bytes(len(header)) + bytes([not message.masked]) * len(body) + bytes(1)
        # In one piece, because tokens can span the end of a header.
        encoding = self._encode(text, self.max_seq_len)
        ids = [self._marker_ids.get(token, token) for token in encoding.ids[: self.max_seq_len]]
        return ids, [not trained[end - 1] for _, end in encoding.offsets[: self.max_seq_len]]

    def encode(self, text: str, add_bos: bool = False, add_eos: bool = False) -> list[int]:
        """Plain text, for torchtune's `text_completion_dataset`. ChatML has no token to begin."""
        return self._encode(text, None).ids + [self.eos_id] * add_eos

    def _encode(self, text: str, wanted: int | None) -> Encoding:
        """Of enough of `text` to give its first `wanted` tokens, which saves memory."""
        self._tokenizer.encode_special_tokens = True  # Here, because a pickled copy forgets it.
        length = 16 * wanted + 4096 if wanted else len(text)
        while True:
            encoding = self._tokenizer.encode(text[:length], add_special_tokens=False)
            # Tokens near the cut may differ from the whole text's, so stay well clear of it.
            if length >= len(text) or len(encoding) > 2 * (wanted or 0) + 256:
                return encoding
            length *= 4

    def decode(self, ids: Sequence[int]) -> str:
        return self._tokenizer.decode(ids)

    def __call__(self, sample: Mapping[str, Any]) -> dict[str, Any]:
        tokens, mask = self.tokenize_messages(sample["messages"])
        return {"tokens": tokens, "mask": mask}
