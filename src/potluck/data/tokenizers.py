"""What training needs of a tokenizer, and a byte-level one that needs no files."""

import hashlib
import json
from pathlib import Path
from typing import Any, Protocol

from potluck.data.records import Chat

PLAIN_NEXT_TURN = "\nUser:"  # A model that was not trained on plain chats goes on to write this.
# For a model with no chat template of its own. `plain_chat` writes the same text without Jinja.
PLAIN_CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ message['role'] | capitalize }}: {{ message['content'] }}"
    "{{ (eos_token or '') if message['role'] == 'assistant' else '\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)


class Tokenizer(Protocol):
    size: int  # one more than the largest id
    start: list[int]  # what the model expects before a document
    end: list[int]  # and after it

    def encode(self, texts: list[str]) -> list[list[int]]:
        """Each text's tokens, with nothing added."""

    def decode(self, tokens: list[int]) -> str: ...

    def spell(self, tokens: list[int]) -> str:
        """As `decode`, with the special tokens written out."""

    def render(self, chat: Chat, *, invite_reply: bool) -> str:
        """The chat as the model reads it, or a ValueError. `invite_reply` opens an assistant's turn."""

    def end_of_turn(self) -> list[int]:
        """The special token that follows a reply in a chat, or nothing if there is none."""

    def digest(self) -> str:
        """Differs between tokenizers that give different tokens."""

    def save(self, folder: Path, *, chat: bool) -> None:
        """Write what `AutoTokenizer.from_pretrained` opens; with `chat`, the template that was used too."""


def plain_chat(chat: Chat, end: str, *, invite_reply: bool) -> str:
    """The chat as PLAIN_CHAT_TEMPLATE writes it. `end` follows each reply.

    >>> plain_chat(Chat([{"role": "user", "content": "Hi"}]), "</s>", invite_reply=True)
    'User: Hi\\nAssistant:'
    """
    if any(message.get("tool_calls") for message in chat.messages):
        raise ValueError("tool calls need a model that has a chat template.")
    turns = (
        f"{message['role'].capitalize()}: {message['content']}"
        + (end if message["role"] == "assistant" else "\n")
        for message in chat.messages
    )
    return "".join(turns) + "Assistant:" * invite_reply


class ByteTokenizer:
    """UTF-8 bytes, and one more token that ends a document.

    >>> ByteTokenizer().encode(["é<|end|>"])
    [[195, 169, 256]]
    """

    END = "<|end|>"

    def __init__(self) -> None:
        self.size = 257
        self.start: list[int] = []
        self.end = [256]

    def encode(self, texts: list[str]) -> list[list[int]]:
        return [self._encode(text) for text in texts]

    def _encode(self, text: str) -> list[int]:
        tokens: list[int] = []
        for part in text.split(self.END):
            tokens += [*part.encode(), *self.end]
        return tokens[:-1]

    def decode(self, tokens: list[int]) -> str:
        return bytes(token for token in tokens if token < 256).decode(errors="replace")

    def spell(self, tokens: list[int]) -> str:
        pieces = (bytes([token]) if token < 256 else self.END.encode() for token in tokens)
        return b"".join(pieces).decode(errors="replace")

    def render(self, chat: Chat, *, invite_reply: bool) -> str:
        return plain_chat(chat, self.END, invite_reply=invite_reply)

    def end_of_turn(self) -> list[int]:
        return self.end

    def digest(self) -> str:
        return hashlib.sha256(b"bytes").hexdigest()

    def save(self, folder: Path, *, chat: bool) -> None:
        # A BPE with no pieces and no merges falls back to bytes for everything.
        flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
        vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)} | {self.END: 256}
        description: dict[str, Any] = {
            "version": "1.0",
            "added_tokens": [{"id": 256, "content": self.END, "special": True, **flags}],
            **dict.fromkeys(("truncation", "padding", "normalizer", "pre_tokenizer", "post_processor")),
            "decoder": {"type": "Sequence", "decoders": [{"type": "ByteFallback"}, {"type": "Fuse"}]},
            "model": {"type": "BPE", "byte_fallback": True, "vocab": vocabulary, "merges": []},
        }
        config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": self.END, "pad_token": self.END}
        if chat:
            config["chat_template"] = PLAIN_CHAT_TEMPLATE
        (folder / "tokenizer.json").write_text(json.dumps(description))
        (folder / "tokenizer_config.json").write_text(json.dumps(config, indent=2))
