"""Functions as graphs, with XLA and without."""

import contextlib
import ctypes
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import tensorflow as tf

traced = functools.partial(tf.function, autograph=False)  # AutoGraph would add seconds to every start.
compiled = functools.partial(traced, jit_compile=True)
_abandoned: set[int] = set()


def is_compiling() -> bool:
    """Whether the graph that is being traced is for XLA."""
    return tf.__internal__.get_enclosing_xla_context() is not None


@contextlib.contextmanager
def writing(variables: Iterable[tf.Variable]) -> Iterator[None]:
    """Guard a compiled call that changes these variables. If it fails, they are marked abandoned and never freed.

    XLA takes their buffers for its results, and frees them when it fails, though the variables still point to them.
    Freeing them a second time would abort the process.
    """
    try:
        yield
    except tf.errors.OpError:
        for variable in variables:
            _abandoned.add(id(variable))
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(variable))  # Not even when Python exits.
        raise


def is_abandoned(variable: tf.Variable) -> bool:
    """Whether a variable lost its buffer in a failed call under `writing`, and so must never be used again."""
    return id(variable) in _abandoned


def skipping(is_needed: tf.Tensor, whole: Callable[[], tf.Tensor], shortcut: Callable[[], tf.Tensor]) -> tf.Tensor:
    """Compute `whole()` if `is_needed`, and otherwise the cheaper `shortcut()`.

    `whole` must be right in both cases. Under XLA it always runs, since a branch would make a GPU wait for the host.
    """
    return whole() if is_compiling() else tf.cond(is_needed, whole, shortcut)


def fold(count: int, body: Callable[..., tuple[Any, ...]], *state: Any) -> Any:
    """Run `state = body(index, *state)` for each index under `count`, and return the final state.

    It is a `tf.while_loop`, so the graph holds only one copy of `body`.
    """
    if count == 1:
        return body(tf.constant(0), *state)

    def step(index: tf.Tensor, state: tuple[Any, ...]) -> tuple[Any, ...]:
        return index + 1, body(index, *state)

    return tf.while_loop(lambda index, _: index < count, step, (0, state), parallel_iterations=1)[1]
