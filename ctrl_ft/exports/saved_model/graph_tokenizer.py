"""Tokenizers on TensorFlow's core string operations, so that a SavedModel needs no other package."""

import itertools
from collections.abc import Sequence

import tensorflow as tf

from ctrl_ft.tokenizers.base import Tokenizer
from ctrl_ft.tokenizers.byte_level import BYTE_SPELLING, piece_bytes
from ctrl_ft.tokenizers.ctrl import CONTINUES, END_OF_WORD, CtrlTokenizer
from ctrl_ft.tokenizers.huggingface import GPT2_SPLIT, SMOLLM_SPLIT, HuggingFaceTokenizer

_MARK = b"\xff"  # UTF-8 never holds this byte, so it can mark a split.
_SPACE = r"\t-\r\x{85}\p{Z}"  # RE2's \s is ASCII only.
_PYTHON_SPACE = _SPACE + r"\x1c-\x1f"
_GPT2_WORD = rf"'s|'t|'re|'ve|'m|'ll|'d| ?\p{{L}}+| ?\p{{N}}+| ?[^{_SPACE}\p{{L}}\p{{N}}]+|[{_SPACE}]+"
_NO_MERGE = 2**31 - 1


def index_table(keys: Sequence[str], default: int) -> tf.lookup.StaticHashTable:
    places = {key: index for index, key in enumerate(keys)} or {"": default}
    initializer = tf.lookup.KeyValueTensorInitializer(list(places), list(places.values()), tf.string, tf.int32)
    return tf.lookup.StaticHashTable(initializer, default)


def ragged(rows: Sequence[Sequence[int]]) -> tf.RaggedTensor:
    values = tf.constant(list(itertools.chain.from_iterable(rows)), tf.int32)
    return tf.RaggedTensor.from_row_lengths(values, list(map(len, rows)), validate=False)


def _valid_utf8(texts: tf.Tensor) -> tf.Tensor:
    return tf.strings.unicode_transcode(texts, "UTF-8", "UTF-8", errors="replace")


def _split(texts: tf.Tensor) -> tf.RaggedTensor:
    parts = tf.strings.split(texts, _MARK)
    return tf.ragged.boolean_mask(parts, parts != "")


def runs_in_graph(tokenizer: Tokenizer) -> bool:
    if isinstance(tokenizer, HuggingFaceTokenizer):
        return tokenizer.is_plain_bpe and tokenizer.split in (GPT2_SPLIT, SMOLLM_SPLIT) and not tokenizer.taught
    return True


class GraphTokenizer:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._is_ctrl = isinstance(tokenizer, CtrlTokenizer)
        symbols = [left + right for left, right in tokenizer.merges]
        pieces = tokenizer.pieces
        if isinstance(tokenizer, CtrlTokenizer):
            letters = sorted({letter for piece in pieces if len(letter := piece.removesuffix(CONTINUES)) == 1})
            symbols += [letter + end for letter in letters for end in ("", END_OF_WORD)]
            ids = [*map(tokenizer.symbol_ids, symbols), [tokenizer.unknown]]
            self._texts = [piece.removesuffix(CONTINUES).encode() for piece in pieces]
        elif isinstance(tokenizer, HuggingFaceTokenizer):
            self._splits_digits = tokenizer.split == SMOLLM_SPLIT
            self._is_known = [letter in tokenizer.vocabulary for letter in BYTE_SPELLING]  # The others are dropped.
            symbols += itertools.compress(BYTE_SPELLING, self._is_known)
            ids = [*([tokenizer.vocabulary[symbol]] for symbol in symbols), []]
            self._texts = [
                b"" if index in tokenizer.special else piece_bytes(piece) for index, piece in enumerate(pieces)
            ]
        self._newline = tokenizer.newline
        self._ends_word = [piece != "\n" and not piece.endswith(CONTINUES) for piece in pieces]
        self._ids = ragged(ids)
        self._symbols = index_table(symbols, default=len(symbols))
        self._ranks = index_table([f"{left} {right}" for left, right in tokenizer.merges], _NO_MERGE)
        self.tables = [self._symbols, self._ranks]
        texts = tf.TensorSpec([None], tf.string)
        self.encode = tf.function(self._encode, [texts], autograph=False)
        self.decode = tf.function(self._decode, [tf.RaggedTensorSpec([None, None], tf.int32), texts], autograph=False)

    def _words(self, texts: tf.Tensor) -> tuple[tf.RaggedTensor, tf.RaggedTensor]:
        """The words of each text, and the unmerged symbols of each word."""
        if self._is_ctrl:
            texts = tf.strings.regex_replace(texts, "\n", tf.constant(_MARK + b"\n" + _MARK))
            words = _split(tf.strings.regex_replace(texts, r"[ \t\v-\r]+", tf.constant(_MARK)))
            letters = tf.strings.unicode_split(words.values, "UTF-8")
            is_last = tf.range(tf.size(letters.values, tf.int64)) + 1 == tf.gather(
                letters.row_limits(), letters.value_rowids()
            )
            return words, letters.with_values(letters.values + tf.where(is_last, END_OF_WORD, ""))
        if self._splits_digits:
            texts = tf.strings.regex_replace(texts, r"\p{N}", tf.constant(_MARK + rb"\0" + _MARK))
        # RE2 has no look-ahead, so a first pass splits off the last space of a run, which belongs to the next word.
        texts = tf.strings.regex_replace(texts, f"[{_SPACE}][^{_SPACE}]", tf.constant(_MARK + rb"\0"))
        words = _split(tf.strings.regex_replace(texts, _GPT2_WORD, tf.constant(rb"\0" + _MARK)))
        each = tf.strings.bytes_split(words.values)
        codes = tf.cast(tf.reshape(tf.io.decode_raw(each.values, tf.uint8), [-1]), tf.int32)
        spelled, is_known = (each.with_values(tf.gather(table, codes)) for table in (BYTE_SPELLING, self._is_known))
        return words, tf.ragged.boolean_mask(spelled, is_known)

    def _merge(self, symbols: tf.Tensor, word: tf.Tensor, _: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """In every word at once, merge each occurrence of its best pair."""
        following, place = tf.roll(symbols, -1, 0), tf.range(tf.size(symbols))
        is_pair = (word == tf.roll(word, -1, 0)) & (place < tf.size(symbols) - 1)
        rank = tf.where(is_pair, self._ranks.lookup(symbols + " " + following), _NO_MERGE)
        is_best = (rank == tf.gather(tf.math.segment_min(rank, word), word)) & (rank != _NO_MERGE)
        # In a run such as "aaa" the occurrences overlap, and every second one is taken.
        run = tf.cumsum(tf.cast(~is_best, tf.int32), exclusive=True)
        merges = is_best & ((place - tf.gather(tf.math.segment_min(place, run), run)) % 2 == 0)
        kept = ~tf.roll(merges, 1, 0)
        return tf.where(merges, symbols + following, symbols)[kept], word[kept], tf.reduce_any(merges)

    def _encode(self, texts: tf.Tensor) -> tf.RaggedTensor:
        words, unmerged = self._words(_valid_utf8(texts))
        start = unmerged.values, unmerged.value_rowids(), tf.size(unmerged.values) > 0
        shapes = tf.TensorShape([None]), tf.TensorShape([None]), tf.TensorShape([])
        symbols, word, _ = tf.while_loop(lambda symbols, word, merged: merged, self._merge, start, shapes)
        ids = tf.gather(self._ids, self._symbols.lookup(symbols))
        text = tf.gather(words.value_rowids(), tf.gather(word, ids.value_rowids()))
        return tf.RaggedTensor.from_value_rowids(ids.values, text, tf.size(texts, tf.int64), validate=False)

    def _decode(self, ids: tf.RaggedTensor, after: tf.Tensor) -> tf.Tensor:
        pieces = tf.gather(tf.constant(self._texts), ids.values)
        if self._is_ctrl:
            after_word = tf.strings.regex_full_match(_valid_utf8(after), f"(?s).*[^{_PYTHON_SPACE}]")
            ends_word = ids.with_values(tf.gather(tf.constant(self._ends_word), ids.values))
            spaced = tf.concat([after_word[:, None], ends_word], 1)[:, :-1].values & (ids.values != self._newline)
            pieces = tf.where(spaced, " ", "") + pieces
        return _valid_utf8(tf.strings.unsorted_segment_join(pieces, ids.value_rowids(), ids.nrows()))
