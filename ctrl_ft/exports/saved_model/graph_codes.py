"""From the spelling of a condition to its ids, in a graph."""

import unicodedata

import tensorflow as tf

from ctrl_ft.control.codes import Codes
from ctrl_ft.control.conditions import JOIN
from ctrl_ft.exports.saved_model.graph_tokenizer import index_table, ragged


class GraphCodes:
    def __init__(self, codes: Codes) -> None:
        self._codes, self._names = codes, [name for names in codes.rivals.values() for name in names]
        spellings = [*(unicodedata.normalize("NFD", name) for name in self._names), *self._names]
        self.table = index_table(spellings, default=-1)

    def find(self, spellings: tf.Tensor) -> tf.RaggedTensor:
        """For each, the places of its codes, in order. The empty string is "no code", and has none."""
        codes, count = self._codes, len(self._names)
        is_whole = self.table.lookup(spellings) >= 0
        # No name holds a line break, so a name with a plus sign of its own stays in one piece.
        parts = tf.strings.split(tf.where(is_whole, spellings, tf.strings.regex_replace(spellings, r"\+", "\n")), "\n")
        parts = tf.ragged.boolean_mask(parts, parts != "")
        places = self.table.lookup(parts.values)
        message = ["Unknown control_code", parts.values[places < 0], "Choose from:", ", ".join(self._names[:50])]
        with tf.control_dependencies([tf.Assert(tf.reduce_all(places >= 0), message)]):
            chosen = tf.one_hot(places % max(1, count), count, dtype=tf.int32)
        is_asked = tf.math.unsorted_segment_max(chosen, parts.value_rowids(), parts.nrows()) > 0

        asked, checks, start = tf.cast(is_asked, tf.int32), [], 0
        for column, names in codes.rivals.items():
            of_column, start = tf.reduce_sum(asked[:, start : start + len(names)], 1), start + len(names)
            fits = of_column <= codes.columns[column].most if column else of_column * tf.reduce_sum(asked, 1) <= 1
            checks.append(tf.Assert(tf.reduce_all(fits), [f"{JOIN} cannot join the codes of", spellings[~fits]]))
        with tf.control_dependencies(checks):
            return tf.ragged.boolean_mask(tf.ones_like(asked) * tf.range(count), is_asked)

    def or_default(self, spellings: tf.Tensor) -> tf.Tensor:
        return tf.where(spellings == "", JOIN.join(self._codes.default), spellings)

    def baseline(self, places: tf.RaggedTensor) -> tf.RaggedTensor:
        """As `Codes.baseline`."""
        opposites = [self._names.index(self._codes.opposites.get(name, name)) for name in self._names]
        swapped = tf.gather(tf.constant([*opposites, 0]), places)
        has_opposite = tf.gather(tf.reduce_any(swapped != places, 1), places.value_rowids())
        return tf.ragged.boolean_mask(swapped, places.with_values(has_opposite))

    def are_distilled(self, places: tf.RaggedTensor) -> tf.Tensor:
        return tf.reduce_all(tf.gather([*(name in self._codes.distilled for name in self._names), False], places), 1)

    def window(self, places: tf.RaggedTensor, no_code: list[int], distilled: bool = False) -> tf.RaggedTensor:
        """As `Codes.window`."""
        codes = self._codes.for_writing if distilled else self._codes
        firsts = ragged([*map(codes.window, self._names), no_code])
        first = tf.gather(firsts, places.to_tensor(len(self._names), shape=[None, 1])[:, 0])
        others = tf.gather(ragged([*map(codes.own_ids, self._names), []]), places[:, 1:])
        return tf.concat([first, others.merge_dims(1, 2)], 1)
