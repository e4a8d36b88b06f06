"""Turn the names of control codes, such as `yelp+negative`, into token ids within a TensorFlow graph."""

import unicodedata

import tensorflow as tf

from ctrl_ft.control.codes import Codes
from ctrl_ft.control.conditions import JOIN
from ctrl_ft.exports.saved_model.graph_tokenizer import index_table, ragged

_MOST_CHOICES_SHOWN = 50  # In the error for an unknown code.


class GraphCodes:
    """A model's `Codes` as graph operations.

    A code is its index in a list of all of them, column by column. A batch of conditions is a ragged `[batch, codes]`
    of those indices, in ascending order.
    """

    def __init__(self, codes: Codes) -> None:
        self._codes = codes
        self._names = [name for names in codes.competing.values() for name in names]
        # A name may also be given with decomposed accents. Its entry in the table is the same, modulo the count.
        decomposed = [unicodedata.normalize("NFD", name) for name in self._names]
        self.table = index_table([*decomposed, *self._names], default=-1)

    def _split(self, spellings: tf.Tensor) -> tf.RaggedTensor:
        """Split each of `[batch]` strings at its plus signs, unless it is itself the name of a code."""
        is_a_name = self.table.lookup(spellings) >= 0
        # No name holds a line break, so a name with a plus sign of its own stays in one piece.
        lines = tf.where(is_a_name, spellings, tf.strings.regex_replace(spellings, r"\+", "\n"))
        parts = tf.strings.split(lines, "\n")
        return tf.ragged.boolean_mask(parts, parts != "")

    def _combination_checks(self, asked: tf.Tensor, spellings: tf.Tensor) -> list[tf.Operation]:
        """Assertions that the codes of each row can be combined. `asked` is `[batch, all codes]`, of 0 and 1."""
        checks = []
        start = 0
        for column, names in self._codes.competing.items():
            end = start + len(names)
            in_column = tf.reduce_sum(asked[:, start:end], 1)
            if column:
                fits = in_column <= self._codes.columns[column].most
            else:  # A code that has no column must stand alone.
                in_all = tf.reduce_sum(asked, 1)
                fits = in_column * in_all <= 1
            checks.append(tf.Assert(tf.reduce_all(fits), [f"{JOIN} cannot join the codes of", spellings[~fits]]))
            start = end
        return checks

    def find(self, spellings: tf.Tensor) -> tf.RaggedTensor:
        """The indices of the codes that each of `[batch]` strings names. The empty string is "no code", and has none.

        The graph fails on an unknown code, and on codes that cannot be combined.
        """
        count = len(self._names)
        parts = self._split(spellings)
        entries = self.table.lookup(parts.values)
        choices = ", ".join(self._names[:_MOST_CHOICES_SHOWN])
        message = ["Unknown control_code", parts.values[entries < 0], "Choose from:", choices]
        with tf.control_dependencies([tf.Assert(tf.reduce_all(entries >= 0), message)]):
            one_hot = tf.one_hot(entries % max(1, count), count, dtype=tf.int32)
        is_asked = tf.math.unsorted_segment_max(one_hot, parts.value_rowids(), parts.nrows()) > 0
        asked = tf.cast(is_asked, tf.int32)
        with tf.control_dependencies(self._combination_checks(asked, spellings)):
            indices = tf.ones_like(asked) * tf.range(count)
            return tf.ragged.boolean_mask(indices, is_asked)

    def or_default(self, spellings: tf.Tensor) -> tf.Tensor:
        """Replace each empty string with the name of the model's default code."""
        return tf.where(spellings == "", JOIN.join(self._codes.default), spellings)

    def baseline(self, conditions: tf.RaggedTensor) -> tf.RaggedTensor:
        """What guidance leans away from, as `Codes.baseline`: each code's opposite, or no code if none has one."""
        opposites = [self._names.index(self._codes.opposites.get(name, name)) for name in self._names]
        swapped = tf.gather(tf.constant([*opposites, 0]), conditions)  # The 0 keeps it int32 if there are no codes.
        has_opposite = tf.gather(tf.reduce_any(swapped != conditions, 1), conditions.value_rowids())
        return tf.ragged.boolean_mask(swapped, conditions.with_values(has_opposite))

    def are_distilled(self, conditions: tf.RaggedTensor) -> tf.Tensor:
        """Whether all the codes of each condition are distilled, `[batch]`."""
        is_distilled = [name in self._codes.distilled for name in self._names]
        is_distilled.append(False)  # It keeps the tensor boolean if there are no codes.
        return tf.reduce_all(tf.gather(is_distilled, conditions), 1)

    def window(self, conditions: tf.RaggedTensor, no_code: list[int], distilled: bool = False) -> tf.RaggedTensor:
        """The token ids that start a window under each condition, as `Codes.window`. An empty one gets `no_code`."""
        codes = self._codes.for_generation if distilled else self._codes
        prefixes = ragged([*map(codes.window, self._names), no_code])
        first_code = conditions.to_tensor(default_value=len(self._names), shape=[None, 1])[:, 0]
        first = tf.gather(prefixes, first_code)
        own_ids = ragged([*map(codes.own_ids, self._names), []])
        others = tf.gather(own_ids, conditions[:, 1:])
        return tf.concat([first, others.merge_dims(1, 2)], 1)
