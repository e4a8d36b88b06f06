"""The floor on plausibility, which the sampler applies under guidance, and which distilled codes learn."""

import tensorflow as tf

_LEANING = 0.2


def keep_plausible(guided: tf.Tensor, plain: tf.Tensor, floor: tf.Tensor, is_opening: tf.Tensor) -> tf.Tensor:
    """Guidance promotes whatever tells a code apart, however absurd it is in its place.

    With a floor over 0, this rules out the tokens under it, and leans a little towards the likelier of the rest. The
    first token of a text is not guided, or nearly all texts would open alike. The logits are `[rows, vocabulary]`, and
    the others `[rows]`.
    """
    odds, floor = plain - tf.reduce_max(plain, 1, keepdims=True), floor[:, None]
    steered = tf.where(is_opening[:, None], plain, guided + tf.sign(floor) * _LEANING * odds)
    return tf.where(odds >= tf.math.log(floor), steered, -1e30)
