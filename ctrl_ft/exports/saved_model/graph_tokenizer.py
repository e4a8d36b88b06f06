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
_PYTHON_SPACE = _SPACE + r"\x1c-\x1f"  # What `str.isspace` accepts.
_GPT2_WORD = "|".join(
    [
        "'s|'t|'re|'ve|'m|'ll|'d",
        r" ?\p{L}+",
        r" ?\p{N}+",
        rf" ?[^{_SPACE}\p{{L}}\p{{N}}]+",
        f"[{_SPACE}]+",
    ]
)
_NO_MERGE = 2**31 - 1  # The rank of a pair that is never merged.


def index_table(keys: Sequence[str], default: int) -> tf.lookup.StaticHashTable:
    """A lookup table from each key to its last index in `keys`, and from any other string to `default`."""
    indices = {key: index for index, key in enumerate(keys)}
    if not indices:
        indices = {"": default}  # An entry that changes no lookup, so that the table is never empty.
    initializer = tf.lookup.KeyValueTensorInitializer(list(indices), list(indices.values()), tf.string, tf.int32)
    return tf.lookup.StaticHashTable(initializer, default)


def ragged(rows: Sequence[Sequence[int]]) -> tf.RaggedTensor:
    """Rows of integers as a constant ragged int32 tensor."""
    values = tf.constant(list(itertools.chain.from_iterable(rows)), tf.int32)
    return tf.RaggedTensor.from_row_lengths(values, list(map(len, rows)), validate=False)


def _valid_utf8(texts: tf.Tensor) -> tf.Tensor:
    return tf.strings.unicode_transcode(texts, "UTF-8", "UTF-8", errors="replace")


def _split(texts: tf.Tensor) -> tf.RaggedTensor:
    """Split each text at its marks, and drop the empty parts."""
    parts = tf.strings.split(texts, _MARK)
    return tf.ragged.boolean_mask(parts, parts != "")


def runs_in_graph(tokenizer: Tokenizer) -> bool:
    """Whether `GraphTokenizer` can stand in for a tokenizer: CTRL's, or a plain BPE like GPT-2's or SmolLM's."""
    if isinstance(tokenizer, HuggingFaceTokenizer):
        return tokenizer.is_plain_bpe and tokenizer.split in (GPT2_SPLIT, SMOLLM_SPLIT) and not tokenizer.taught
    return True


class GraphTokenizer:
    """A BPE tokenizer as two TensorFlow functions.

    `encode` takes `[batch]` strings and returns ragged `[batch, length]` ids. `decode` takes such ids, and the strings
    that they continue, and returns the new strings. A SavedModel must hold on to `tables`.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._is_ctrl = isinstance(tokenizer, CtrlTokenizer)
        pieces = tokenizer.pieces
        # A symbol is a letter, or what merges make of letters. `ids` has those of each, and last those of any other.
        symbols = [left + right for left, right in tokenizer.merges]
        if isinstance(tokenizer, CtrlTokenizer):
            stems = [piece.removesuffix(CONTINUES) for piece in pieces]
            letters = sorted({stem for stem in stems if len(stem) == 1})
            symbols += [letter + end for letter in letters for end in ("", END_OF_WORD)]
            ids = [tokenizer.symbol_ids(symbol) for symbol in symbols]
            ids.append([tokenizer.unknown])
            self._texts = [stem.encode() for stem in stems]
        elif isinstance(tokenizer, HuggingFaceTokenizer):
            self._splits_digits = tokenizer.split == SMOLLM_SPLIT
            self._is_known = [letter in tokenizer.vocabulary for letter in BYTE_SPELLING]  # The others are dropped.
            symbols += itertools.compress(BYTE_SPELLING, self._is_known)
            ids = [[tokenizer.vocabulary[symbol]] for symbol in symbols]
            ids.append([])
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

    @staticmethod
    def _ctrl_words(texts: tf.Tensor) -> tuple[tf.RaggedTensor, tf.RaggedTensor]:
        """Split texts as CTRL does. Return the words of each text, and the letters of each word, its last marked."""
        texts = tf.strings.regex_replace(texts, "\n", tf.constant(_MARK + b"\n" + _MARK))
        words = _split(tf.strings.regex_replace(texts, r"[ \t\v-\r]+", tf.constant(_MARK)))
        letters = tf.strings.unicode_split(words.values, "UTF-8")
        letter_ends = tf.range(tf.size(letters.values, tf.int64)) + 1
        word_ends = tf.gather(letters.row_limits(), letters.value_rowids())
        is_last = letter_ends == word_ends
        return words, letters.with_values(letters.values + tf.where(is_last, END_OF_WORD, ""))

    def _byte_level_words(self, texts: tf.Tensor) -> tuple[tf.RaggedTensor, tf.RaggedTensor]:
        """Split texts as GPT-2 does. Return the words of each text, and the bytes of each word, spelled as letters."""
        if self._splits_digits:
            texts = tf.strings.regex_replace(texts, r"\p{N}", tf.constant(_MARK + rb"\0" + _MARK))
        # RE2 has no look-ahead, so a first pass splits off the last space of a run, which belongs to the next word.
        texts = tf.strings.regex_replace(texts, f"[{_SPACE}][^{_SPACE}]", tf.constant(_MARK + rb"\0"))
        words = _split(tf.strings.regex_replace(texts, _GPT2_WORD, tf.constant(rb"\0" + _MARK)))
        word_bytes = tf.strings.bytes_split(words.values)
        byte_values = tf.cast(tf.reshape(tf.io.decode_raw(word_bytes.values, tf.uint8), [-1]), tf.int32)
        letters = word_bytes.with_values(tf.gather(BYTE_SPELLING, byte_values))
        is_known = word_bytes.with_values(tf.gather(self._is_known, byte_values))
        return words, tf.ragged.boolean_mask(letters, is_known)

    def _merge(self, symbols: tf.Tensor, word: tf.Tensor, _: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """One round of BPE: in every word at once, merge each occurrence of its best-ranked pair.

        `symbols` are those of all the words in a row, and `word` is the index of the word that each is in. Return both
        after merging, and whether anything was merged.
        """
        following = tf.roll(symbols, -1, 0)
        place = tf.range(tf.size(symbols))
        is_pair = (word == tf.roll(word, -1, 0)) & (place < tf.size(symbols) - 1)
        rank = tf.where(is_pair, self._ranks.lookup(symbols + " " + following), _NO_MERGE)
        best_rank = tf.gather(tf.math.segment_min(rank, word), word)
        is_best = (rank == best_rank) & (rank != _NO_MERGE)
        # In a run such as "aaa" the occurrences overlap, and every second one is taken.
        run = tf.cumsum(tf.cast(~is_best, tf.int32), exclusive=True)
        place_in_run = place - tf.gather(tf.math.segment_min(place, run), run)
        merges = is_best & (place_in_run % 2 == 0)
        kept = ~tf.roll(merges, 1, 0)
        merged = tf.where(merges, symbols + following, symbols)
        return merged[kept], word[kept], tf.reduce_any(merges)

    def _encode(self, texts: tf.Tensor) -> tf.RaggedTensor:
        split_into_words = self._ctrl_words if self._is_ctrl else self._byte_level_words
        words, letters = split_into_words(_valid_utf8(texts))
        start = (letters.values, letters.value_rowids(), tf.size(letters.values) > 0)
        shapes = (tf.TensorShape([None]), tf.TensorShape([None]), tf.TensorShape([]))
        symbols, word, _ = tf.while_loop(lambda symbols, word, merged: merged, self._merge, start, shapes)
        ids = tf.gather(self._ids, self._symbols.lookup(symbols))
        text_of_word = words.value_rowids()
        word_of_id = tf.gather(word, ids.value_rowids())
        text_of_id = tf.gather(text_of_word, word_of_id)
        return tf.RaggedTensor.from_value_rowids(ids.values, text_of_id, tf.size(texts, tf.int64), validate=False)

    def _decode(self, ids: tf.RaggedTensor, after: tf.Tensor) -> tf.Tensor:
        pieces = tf.gather(tf.constant(self._texts), ids.values)
        if self._is_ctrl:  # Its pieces hold no spaces, so one goes before each piece that follows the end of a word.
            after_ends_word = tf.strings.regex_full_match(_valid_utf8(after), f"(?s).*[^{_PYTHON_SPACE}]")
            ends_word = ids.with_values(tf.gather(tf.constant(self._ends_word), ids.values))
            follows_word = tf.concat([after_ends_word[:, None], ends_word], 1)[:, :-1]
            needs_space = follows_word.values & (ids.values != self._newline)
            pieces = tf.where(needs_space, " ", "") + pieces
        return _valid_utf8(tf.strings.unsorted_segment_join(pieces, ids.value_rowids(), ids.nrows()))
