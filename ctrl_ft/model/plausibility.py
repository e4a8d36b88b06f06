"""The floor on plausibility, which the sampler applies under guidance, and which distilled codes learn."""

import tensorflow as tf

_LEANING = 0.2


def keep_plausible(guided: tf.Tensor, plain: tf.Tensor, floor: tf.Tensor) -> tf.Tensor:
    """Guidance promotes whatever tells a code apart, however absurd it is in its place.

    With a floor over 0, this rules out the tokens under it, and leans a little towards the likelier of the rest.
    The logits are `[rows, vocabulary]`, and `floor` is `[rows]`.
    """
    odds, floor = plain - tf.reduce_max(plain, 1, keepdims=True), floor[:, None]
    return tf.where(odds >= tf.math.log(floor), guided + tf.sign(floor) * _LEANING * odds, -1e30)
