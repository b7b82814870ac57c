"""Tests of `token_byte_lengths`."""

import pytest

from ppl_metrics import token_byte_lengths
from tests.support.helpers import train_byte_level_tokenizer

transformers = pytest.importorskip("transformers")
tokenizers = pytest.importorskip("tokenizers")

ENGLISH, JAPANESE = "A naïve fox  jumps\r\nover 12 dogs.", "今日は良い天気ですね。散歩に行きましょう。🙂"


def count_bytes(tokenizer, text):
    return token_byte_lengths(tokenizer)[tokenizer(text)["input_ids"]].sum().item()


def test_token_byte_lengths_byte_level_sum_to_text_length():
    tokenizer = train_byte_level_tokenizer(ENGLISH + JAPANESE[:9])
    tokenizer.add_tokens(["天気"])
    for text in (ENGLISH, JAPANESE):
        assert count_bytes(tokenizer, text + "<|endoftext|>") == len(text.encode())


def test_token_byte_lengths_sentencepiece_includes_prefix_space():
    text, unigram = "Über den Wolken, the sky is clear.", tokenizers.SentencePieceUnigramTokenizer()
    unigram.train_from_iterator([text] * 9, 40, show_progress=False)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer.from_str(unigram.to_str()))
    assert count_bytes(tokenizer, text) == len(text.encode()) + 1


def test_token_byte_lengths_byte_fallback():
    vocabulary = ["<unk>", "▁", "日", "a", *(f"<0x{byte:02X}>" for byte in range(256))]
    model = tokenizers.models.BPE(
        {token: token_id for token_id, token in enumerate(vocabulary)}, [], byte_fallback=True
    )
    backend = tokenizers.Tokenizer(model)
    backend.normalizer, backend.decoder = (
        tokenizers.normalizers.Replace(" ", "▁"),
        tokenizers.decoders.Replace("▁", " "),
    )
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, unk_token="<unk>")
    assert count_bytes(tokenizer, ENGLISH + JAPANESE) == len((ENGLISH + JAPANESE).encode())


def test_token_byte_lengths_wordpiece_raises():
    backend = tokenizers.Tokenizer(tokenizers.models.WordPiece({"[UNK]": 0, "a": 1, "##b": 2}))
    with pytest.raises(ValueError, match="do not preserve the text"):
        token_byte_lengths(transformers.PreTrainedTokenizerFast(tokenizer_object=backend))


def wrap_backend(model, **components):
    backend = tokenizers.Tokenizer(model)
    for name, component in components.items():
        setattr(backend, name, component)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend)


def make_bpe(tokens, **options):
    return tokenizers.models.BPE({token: token_id for token_id, token in enumerate(tokens)}, [], **options)


BYTE_ALPHABET = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
FALLBACK_TOKENS = [f"<0x{byte:02X}>" for byte in range(256)]


@pytest.mark.parametrize("decoder_order", [(0, 1, 2), (2, 0, 1)])
def test_token_byte_lengths_byte_fallback_without_space_marker_raises(decoder_order):
    decoders = [tokenizers.decoders.ByteFallback(), tokenizers.decoders.Fuse(), tokenizers.decoders.Replace("▁", " ")]
    tokenizer = wrap_backend(
        make_bpe(FALLBACK_TOKENS, byte_fallback=True),
        normalizer=tokenizers.normalizers.Replace(" ", "▁"),
        decoder=tokenizers.decoders.Sequence([decoders[index] for index in decoder_order]),
    )
    with pytest.raises(ValueError, match=r"`tokenizer`.*'<0xE2>', '<0x96>', '<0x81>'"):
        token_byte_lengths(tokenizer)


@pytest.mark.parametrize("add_prefix_space", [False, True])
def test_token_byte_lengths_dropped_or_inserted_spaces_raise(add_prefix_space):
    pre_tokenizers = tokenizers.pre_tokenizers
    splitter = pre_tokenizers.Split(" ", "isolated" if add_prefix_space else "removed")
    pre_tokenizer = pre_tokenizers.Sequence([splitter, pre_tokenizers.ByteLevel(add_prefix_space=add_prefix_space)])
    with pytest.raises(ValueError, match="do not preserve the text"):
        token_byte_lengths(wrap_backend(make_bpe(BYTE_ALPHABET), pre_tokenizer=pre_tokenizer))


def test_token_byte_lengths_whisper_timestamps_are_empty():
    tokenizer = transformers.WhisperTokenizer(vocab={token: i for i, token in enumerate(BYTE_ALPHABET)}, merges=[])
    tokenizer.add_special_tokens({"extra_special_tokens": ["<|startoftranscript|>", "<|notimestamps|>"]})
    tokenizer.add_tokens(["<|0.00|>", "<|29.98|>", "<né▁>"])
    assert count_bytes(tokenizer, f"<|0.00|>{JAPANESE}<né▁><|29.98|>") == len(f"{JAPANESE}<né▁>".encode())


@pytest.mark.parametrize("class_name", ["ByT5Tokenizer", "PerceiverTokenizer"])
def test_token_byte_lengths_one_token_per_byte(class_name):
    assert count_bytes(getattr(transformers, class_name)(), ENGLISH + JAPANESE) == len((ENGLISH + JAPANESE).encode())


def test_token_byte_lengths_counts_normalized_text_without_unknown_token():
    normalizers = tokenizers.normalizers
    tokenizer = wrap_backend(
        make_bpe(["<unk>", *"▁abcdefghijklmnopqrstuvwxyz日"], unk_token="<unk>"),
        normalizer=normalizers.Sequence([normalizers.NFKD(), normalizers.StripAccents(), normalizers.Lowercase()]),
        pre_tokenizer=tokenizers.pre_tokenizers.Metaspace(),
    )
    assert count_bytes(tokenizer, "Café 日?") == len(" cafe 日".encode())


def test_token_byte_lengths_incomplete_byte_alphabet():
    pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    ((characters, _),) = pre_tokenizer.pre_tokenize_str(" caféthe")
    tokenizer = wrap_backend(make_bpe(sorted(set(characters))), pre_tokenizer=pre_tokenizer)
    assert count_bytes(tokenizer, "the café") == 9


def test_token_byte_lengths_non_tokenizer_raises():
    with pytest.raises(ValueError, match="a tokenizer from transformers, but got str"):
        token_byte_lengths("gpt2")
