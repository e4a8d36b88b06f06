"""Random numbers as a hash of where they are used.

A row's numbers depend on its own seed alone, so batching, replicas, recomputation and restarts cannot change them.
"""

import tensorflow as tf


def mix(seed: tf.Tensor, counter: tf.Tensor | int) -> tf.Tensor:
    """Derive new uint32 seeds, elementwise, with MurmurHash3's finalizer."""
    bits = tf.cast(seed, tf.uint32) + (tf.cast(counter, tf.uint32) + 1) * tf.constant(0x9E3779B9, tf.uint32)
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        bits = tf.bitwise.bitwise_xor(bits, tf.bitwise.right_shift(bits, shift)) * tf.constant(factor, tf.uint32)
    return tf.bitwise.bitwise_xor(bits, tf.bitwise.right_shift(bits, 16))


def uniform(seed: tf.Tensor, counter: tf.Tensor) -> tf.Tensor:
    """float32 in [0, 1)."""
    return tf.cast(tf.bitwise.right_shift(mix(seed, counter), 8), tf.float32) * 2.0**-24


def dropout(x: tf.Tensor, rate: float, seeds: tf.Tensor | None, site: int) -> tf.Tensor:
    """`x` is `[batch * length, width]` and `seeds` is `[batch]`, or None outside training."""
    if seeds is None or not rate:
        return x
    draws = tf.reshape(uniform(mix(seeds, site)[:, None], tf.range(tf.size(x) // tf.size(seeds))), x.shape)
    return tf.where(draws < rate, 0.0, x / (1 - rate))


def rounded_to_bfloat16(x: tf.Tensor, seed: tf.Tensor, places: tf.Tensor) -> tf.Tensor:
    """Stochastic rounding: up as often as the dropped bits say, so that the mean is `x`."""
    dither = tf.bitwise.right_shift(mix(seed, places), 16)
    kept = tf.bitwise.right_shift(tf.bitcast(x, tf.uint32) + dither, 16)
    return tf.bitcast(tf.cast(kept, tf.uint16), tf.bfloat16)
