"""Functions as graphs, with XLA and without."""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

traced = functools.partial(tf.function, autograph=False)  # AutoGraph would add seconds to every start.
compiled = functools.partial(traced, jit_compile=True)


def is_compiling() -> bool:
    """Whether the graph that is being traced is for XLA."""
    return tf.__internal__.get_enclosing_xla_context() is not None


def fold(count: int, body: Callable[..., tuple[Any, ...]], *state: Any) -> Any:
    """`state = body(index, *state)` for each index in turn, with one copy of `body` in the graph."""
    if count == 1:
        return body(tf.constant(0), *state)

    def step(index: tf.Tensor, state: tuple[Any, ...]) -> tuple[Any, ...]:
        return index + 1, body(index, *state)

    return tf.while_loop(lambda index, _: index < count, step, (0, state), parallel_iterations=1)[1]
