"""The UTF-8 byte length of each token of a Hugging Face tokenizer."""

import json
import logging
import re
import unicodedata
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

__all__ = ["token_byte_lengths"]

_SPACE_MARKER = "\N{LOWER ONE EIGHTH BLOCK}"
_BYTE_FALLBACK_PATTERN = re.compile("<0x[0-9A-F]{2}>")

# Byte-level BPE writes a printable byte as its Latin-1 character, and numbers the other bytes from U+0100.
_UNPRINTABLE_BYTES = [byte for byte in range(256) if not chr(byte).isprintable() or chr(byte) == " "]
_BYTE_LEVEL_TO_LATIN_1 = dict(enumerate(_UNPRINTABLE_BYTES, start=256))

# Characters of 1 to 4 bytes, and the boundaries at which pre-tokenizers split.
_PROBE_TEXT = (
    "The quick brown fox, it's said, jumps over 12 lazy dogs (3.5%). \nA naïve café: тест λόγος مرحبا 今日は天気 🙂"
)

_TokenDecoder = Callable[[str], bytes]


def token_byte_lengths(tokenizer: Any) -> Tensor:
    """Return the UTF-8 byte length of each token id, for the `token_bytes` option.

    The lengths come from the vocabulary strings, because decoding a single token corrupts a partial character::

        PerplexityCallback(token_bytes=token_byte_lengths(tokenizer))    # logs `val_bpb`

    They are the lengths of the normalized text, including any space that the tokenizer prepends.

    Args:
        tokenizer: A Hugging Face tokenizer: byte-level BPE, SentencePiece-style, or one token per byte or character.

    Returns:
        An integer tensor of shape [vocab_size]. Special tokens, and added tokens that `decode` omits, such as Whisper's
        timestamps, have length 0.

    Raises:
        ValueError: If the bytes of the tokens of a probe text do not reproduce that text, as with WordPiece.
    """
    if not hasattr(tokenizer, "added_tokens_decoder"):
        raise ValueError(f"`tokenizer` must be a tokenizer from transformers, but got {type(tokenizer).__name__}.")
    vocabulary = _Vocabulary(tokenizer)
    for decode_token in (_decode_text_token, _decode_byte_level_token):
        if vocabulary.passes_round_trip(decode_token):
            lengths = [0] * (max(vocabulary.tokens) + 1)
            for token_id in vocabulary.tokens:
                lengths[token_id] = len(vocabulary.get_bytes(token_id, decode_token))
            return torch.tensor(lengths)

    example = [vocabulary.tokens[token_id] for token_id in vocabulary.encode_text("a cat")]
    raise ValueError(
        f"Expected the tokens of `tokenizer` to concatenate to the text that they encode, but those of this "
        f"{type(tokenizer).__name__} do not preserve the text of a round-trip test. For example, it encodes 'a cat' as "
        f"{example}. Bits per byte would be wrong. Pass your own list of lengths as `token_bytes`."
    )


class _Vocabulary:
    """The token strings of a tokenizer, and the round trip that tests how they encode bytes."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        token_ids = tokenizer.get_vocab()
        self.tokens: dict[int, str] = {token_id: token for token, token_id in token_ids.items()}
        self._added_tokens = tokenizer.added_tokens_decoder

        self._empty_ids = set(tokenizer.all_special_ids)  # the tokens that represent no text
        for token_id, token in self._added_tokens.items():
            is_whitespace = _decode_text_token(token.content).isspace()  # which `decode` may strip
            if token.special or not (is_whitespace or tokenizer.decode([token_id], clean_up_tokenization_spaces=False)):
                self._empty_ids.add(token_id)
        if hasattr(tokenizer, "backend_tokenizer"):  # its unknown token need not be declared special
            model = json.loads(tokenizer.backend_tokenizer.to_str())["model"]
            self._empty_ids.add(model.get("unk_id", token_ids.get(model.get("unk_token"))))

    def get_bytes(self, token_id: int, decode_token: _TokenDecoder) -> bytes:
        """Return the bytes of the text that one token represents."""
        if token_id in self._empty_ids:
            return b""
        token = self.tokens[token_id]
        is_plain_text = token_id in self._added_tokens and decode_token is _decode_byte_level_token
        return token.encode() if is_plain_text else decode_token(token)

    def encode_text(self, text: str) -> list[int]:
        """Return the token ids of `text`, or [] if the tokenizer cannot encode it."""
        try:
            return list(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))
        except Exception:  # the `tokenizers` package raises a bare Exception if a model has no unknown token
            logging.getLogger(__name__).debug("Failed to encode %r.", text, exc_info=True)
            return []

    def passes_round_trip(self, decode_token: _TokenDecoder) -> bool:
        """Return whether `decode_token` reproduces the probe text, except for characters that the vocabulary lacks."""
        characters = {
            character for character in set(_PROBE_TEXT) if self._round_trip(character, decode_token).strip(" \ufffd")
        }
        words = ["".join(filter(characters.__contains__, word)) for word in _PROBE_TEXT.split(" ")]
        expected = " ".join(filter(None, words))
        actual = self._round_trip(expected, decode_token)
        has_extra_spaces = sum(map(str.isspace, actual)) > sum(map(str.isspace, expected)) + 1
        return " " in expected and not has_extra_spaces and _normalize_text(actual) == _normalize_text(expected)

    def _round_trip(self, text: str, decode_token: _TokenDecoder) -> str:
        encoded = b"".join(self.get_bytes(token_id, decode_token) for token_id in self.encode_text(text))
        return encoded.decode(errors="replace")


def _decode_text_token(token: str) -> bytes:
    """Decode a token that is plain text, except for SentencePiece's space marker and byte fallback."""
    if _BYTE_FALLBACK_PATTERN.fullmatch(token):
        return bytes.fromhex(token[3:5])
    return token.replace(_SPACE_MARKER, " ").encode(errors="surrogatepass")


def _decode_byte_level_token(token: str) -> bytes:
    """Decode a token with one character per byte, as in GPT-2 and ByT5."""
    try:
        return token.translate(_BYTE_LEVEL_TO_LATIN_1).encode("latin-1")
    except UnicodeEncodeError:
        return token.encode(errors="surrogatepass")


def _normalize_text(text: str) -> list[str]:
    """Return the words of `text`, without the differences in case, accents and whitespace that normalizers make."""
    decomposed = unicodedata.normalize("NFKD", text).casefold()
    return "".join(character for character in decomposed if not unicodedata.combining(character)).split()
