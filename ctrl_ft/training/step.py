"""The training step: accumulate gradients over micro-batches, all-reduce them over the replicas, and update.

Everything is decided on the device, so Python can queue the next step without waiting for this one.

Every plan computes the same step. A plan chooses only where XLA's programs begin and end: around the whole step,
around the gradients and around the update, or around each block.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from ctrl_ft.model.transformer import Transformer
from ctrl_ft.planning.plan import Plan
from ctrl_ft.runtime import strategies
from ctrl_ft.runtime.graphs import compiled, fold, traced, writing
from ctrl_ft.runtime.sharding import Sharding
from ctrl_ft.settings.spec import DataSpec
from ctrl_ft.training import in_place
from ctrl_ft.training.accumulators import Accumulators, PersistentAccumulators
from ctrl_ft.training.feed import Feeder
from ctrl_ft.training.objectives import Objective
from ctrl_ft.training.optimizer import Optimizer

_LOSS_AND_TOKENS = "loss_and_tokens"  # These two numbers are accumulated and all-reduced beside the gradients.


class StepMetrics(NamedTuple):
    """What one training step measured, over the whole global batch."""

    loss: float  # The mean for a target token.
    tokens: float  # The number of target tokens.
    gradient_norm: float  # Before clipping.
    loss_scale: float


class _Call(NamedTuple):
    """One of the graph calls that make up a step."""

    run: Callable[[Any], Any]  # It takes the step's feed.
    written: list[tf.Variable]  # The variables that XLA writes in it, which are lost if it fails.


class Step:
    """The training step of a model under an objective and an optimizer. Each call trains on one global batch."""

    def __init__(
        self, model: Transformer, objective: Objective, optimizer: Optimizer, strategy: Any, data: DataSpec, plan: Plan
    ) -> None:
        self.model = model
        self.optimizer = optimizer
        self.weights = dict(optimizer.weights)  # Those that are trained.
        self._objective = objective
        self._strategy = strategy
        self._plan = plan
        self._sharding = model.sharding
        self._max_tokens = data.batch_size * data.sequence_len
        self._micro_batches = plan.micro_batches(data.batch_size)
        self.feeder = Feeder(strategy, self._micro_batches, plan.micro_batch_size, objective.blank(data.sequence_len))

        dtype = tf.bfloat16 if plan.half_gradients else tf.float32
        self._accumulator_specs = {name: tf.TensorSpec(weight.shape, dtype) for name, weight in self.weights.items()}
        self._accumulator_specs[_LOSS_AND_TOKENS] = tf.TensorSpec([2])
        self._softmax_names = [name for name in (model.softmax.name, "softmax_bias") if name in self.weights]

        # A weight with only one gradient in a step overwrites its accumulator. Not zeroing it saves passes over memory.
        self._overwritten: set[str] = set()
        if self._micro_batches == 1 and not self._sharding:
            self._overwritten = {name for name in self.weights if name.startswith("blocks.")}

        self._accumulators: PersistentAccumulators | None = None
        if not plan.is_one_program(data.batch_size):
            with strategies.scope(strategy):
                self._accumulators = PersistentAccumulators(self._accumulator_specs)

        self.calls = self._split_into_calls()
        self._validate = self._on_replicas(self._compile_unless_by_block(self._validate_micro_batch))

    def __call__(self, feed: Any) -> tf.Tensor:
        """Queue a step on a batch from `feeder.send`, and return its `StepMetrics` as a vector, without waiting."""
        for run, written in self.calls:
            with writing(written):
                results = run(feed)
        return results[0]  # The last call is the update, and every replica gets the same metrics from it.

    # What each replica computes.

    def _accumulate_gradients(self, accumulators: Accumulators, feed: tf.Tensor) -> None:
        """Run the forward and backward pass of each of this replica's micro-batches, and accumulate the gradients."""
        rows = self.feeder.unpack(feed).rows
        fold(self._micro_batches, functools.partial(self._forward_backward, accumulators, rows))

    def _forward_backward(self, accumulators: Accumulators, rows: Any, index: tf.Tensor) -> tuple[()]:
        """Add the loss and the gradients of micro-batch `index` to the accumulators."""
        batch = _micro_batch(rows, index)
        targets = self._objective.targets(batch)
        with tf.GradientTape() as tape:
            hidden = self.model.hidden(batch.ids, batch.positions, batch.seeds, batch.seen_until)

        # The head is off the tape: the objective writes its gradients by hand, so the full logits need never exist.
        head = functools.partial(self._head, accumulators)
        if self._sharding:
            head = functools.partial(self._sharded_head, self._sharding, accumulators)
        elif self._plan.by_block:
            head = compiled(head)
        d_hidden = head(hidden, targets, batch)

        gradients = tape.gradient(hidden, self.weights, output_gradients=d_hidden)
        for name, gradient in gradients.items():
            if gradient is None:
                continue
            if isinstance(gradient, tf.IndexedSlices):
                accumulators.add_rows(name, gradient.indices, gradient.values)
            elif name in self._overwritten:
                accumulators.set(name, gradient)
            else:
                accumulators.add(name, gradient)
        return ()  # The state of the loop in `fold`, which has none.

    def _head(self, accumulators: Accumulators, hidden: tf.Tensor, targets: tf.Tensor, batch: Any) -> tf.Tensor:
        """Accumulate the loss and the softmax's gradients, and return the gradient with respect to `hidden`."""
        softmax_totals = {name: tf.convert_to_tensor(accumulators.totals[name]) for name in self._softmax_names}
        loss = self._objective(hidden, targets, batch, self._gradient_scale(), softmax_totals)
        for name, total in loss.totals.items():
            accumulators.set(name, total)
        accumulators.add(_LOSS_AND_TOKENS, tf.stack([tf.reduce_sum(loss.sums), loss.count]))
        return loss.d_hidden

    def _gradient_scale(self) -> tf.Tensor:
        """The factor on the summed loss in the backward pass: the loss scale over the most tokens a batch can have.

        The true number of target tokens is known only after the all-reduce, so `_update` corrects for it.
        """
        return tf.divide(self.optimizer.loss_scale, float(self._max_tokens))

    def _all_reduce_and_update(self, accumulators: PersistentAccumulators, feed: tf.Tensor) -> tf.Tensor:
        """Sum the accumulated gradients over the replicas, update the weights, and return the step's metrics."""
        if self._plan.replicas > 1:
            # The gradients of sharded weights were reduce-scattered in the backward pass.
            accumulators.all_reduce(skip=self._sharding.columns if self._sharding else ())
        update = self._compile_unless_by_band(functools.partial(self._update, accumulators))
        return update(feed)

    def _update(self, accumulators: Accumulators, feed: tf.Tensor) -> tf.Tensor:
        """Apply the optimizer to the global batch's mean gradient, and return the `StepMetrics` as a vector."""
        _, rate, code_rate = self.feeder.unpack(feed)
        summed_loss, tokens = tf.unstack(tf.convert_to_tensor(accumulators.totals[_LOSS_AND_TOKENS]))
        loss = summed_loss / tf.maximum(tokens, 1)
        to_mean = 1 / (self._gradient_scale() * tf.maximum(tokens, 1))
        loss_scale = tf.convert_to_tensor(self.optimizer.counters.loss_scale)  # Read before the update changes it.
        has_targets = tokens > 0
        gradient_norm = self.optimizer.update(accumulators.totals, to_mean, loss, has_targets, rate, code_rate)
        return tf.stack(StepMetrics(loss, tokens, gradient_norm, loss_scale))

    # The head, where the softmax's matrix is sharded.

    def _sharded_head(
        self, sharding: Sharding, accumulators: Accumulators, hidden: tf.Tensor, targets: tf.Tensor, batch: Any
    ) -> tf.Tensor:
        """Run `_head` on the all-gathered softmax matrix, and reduce-scatter that matrix's gradient.

        The gradient so has its full size only until it has been summed over the replicas.
        """
        softmax = self.model.softmax
        specs = {name: self._accumulator_specs[name] for name in (*self._softmax_names, _LOSS_AND_TOKENS)}
        if softmax.name in specs:
            specs[softmax.name] = tf.TensorSpec(softmax.matrix.shape, specs[softmax.name].dtype)

        def head(*inputs: Any) -> tuple[tf.Tensor, dict[str, tf.Tensor]]:
            unsharded = Accumulators(specs)
            d_hidden = self._head(unsharded, *inputs)
            return d_hidden, unsharded.totals

        d_hidden, totals = self._with_gathered_softmax(head, hidden, targets, batch)
        if softmax.name in totals:
            totals[softmax.name] = sharding.reduce_scatter(totals[softmax.name])
        for name, total in totals.items():
            accumulators.add(name, total)
        with tf.control_dependencies(list(totals.values())):  # The blocks' backward pass waits for the reduce-scatter.
            return tf.identity(d_hidden)

    def _with_gathered_softmax(self, function: Callable[..., Any], hidden: tf.Tensor, *others: Any) -> Any:
        """Compile and call `function(hidden, *others)`. If the softmax's matrix is sharded, all-gather it first."""
        if not self._sharding:
            return compiled(function)(hidden, *others)
        matrix = self.model.softmax.matrix

        def call(gathered: tf.Tensor, *inputs: Any) -> Any:
            with keras.StatelessScope([(matrix, gathered)]):
                return function(*inputs)

        gathered = self._sharding.all_gather(matrix.value, matrix.shape[1], after=hidden)
        return compiled(call)(gathered, hidden, *others)

    # Where XLA's programs begin and end.

    def _split_into_calls(self) -> list[_Call]:
        """The graph calls that make up a step under this plan, in order."""
        updated = [*self.weights.values(), *self.optimizer.variables]
        accumulators = self._accumulators
        if accumulators is None:
            return [_Call(self._on_replicas(compiled(self._whole_step)), updated)]

        accumulated = list(accumulators.totals.values())
        if self._plan.by_block:
            # A failure leaves the blocks' own accumulators intact, since what writes them allocates no memory.
            accumulated = [total for name, total in accumulators.totals.items() if "blocks" not in name]

        def zero_and_accumulate(feed: tf.Tensor) -> None:
            zero = self._compile_unless_by_band(lambda: accumulators.zero(skip=self._overwritten))
            zero()
            self._accumulate_gradients(accumulators, feed)

        update = _Call(self._on_replicas(functools.partial(self._all_reduce_and_update, accumulators)), updated)
        if self._sharding:
            return [*self._sharded_accumulation(accumulators, accumulated), update]
        accumulate = _Call(self._on_replicas(self._compile_unless_by_block(zero_and_accumulate)), accumulated)
        return [accumulate, update]

    def _whole_step(self, feed: tf.Tensor) -> tf.Tensor:
        """The step of one replica with one micro-batch. As one program, it has its gradients in scratch memory."""
        accumulators = Accumulators(self._accumulator_specs)
        self._accumulate_gradients(accumulators, feed)
        return self._update(accumulators, feed)

    def _sharded_accumulation(self, accumulators: PersistentAccumulators, written: list[tf.Variable]) -> list[_Call]:
        """A call that zeroes the accumulators, and then one call for each micro-batch.

        A sharded model's passes hold collectives, and those cannot run inside a loop of the graph.
        """

        def forward_backward(feed: tf.Tensor, index: tf.Tensor) -> tuple[()]:
            return self._forward_backward(accumulators, self.feeder.unpack(feed).rows, index)

        calls = [_Call(self._on_replicas(lambda _: accumulators.zero()), list(accumulators.totals.values()))]
        run = self._on_replicas(forward_backward)
        for index in range(self._micro_batches):
            calls.append(_Call(functools.partial(run, index=tf.constant(index)), written))
        return calls

    def _compile_unless_by_block(self, function: Callable[..., Any]) -> Any:
        """Compile a function that runs the model, unless the plan compiles each block on its own."""
        return function if self._plan.by_block else compiled(function)

    def _compile_unless_by_band(self, function: Callable[..., Any]) -> Any:
        """Compile a function that goes over all the weights, unless each band of rows is to be a program of its own.

        Where memory is short on a CPU, a program for each band needs less scratch memory than one for all. Sharded
        weights go by band on every device, since XLA cannot compile the collectives that lie between the bands.
        """
        is_short_of_memory_on_cpu = self._plan.by_block and self._plan.placement.kind == "CPU"
        if self._sharding or is_short_of_memory_on_cpu:
            return function
        return compiled(function)

    def _on_replicas(self, function: Callable[..., Any]) -> Any:
        """Make a graph that runs `function` on each replica's feed, and returns the local replicas' results."""

        def run(feed: Any, **others: tf.Tensor) -> Any:
            # strategy.run fails when it is handed a compiled function directly.
            results = self._strategy.run(lambda local_feed: function(local_feed, **others), [feed])
            return self._strategy.experimental_local_results(results)

        return traced(run)

    # Between steps.

    def validate(self, rows: Sequence[Any]) -> np.ndarray:
        """Return the objective's validation figures for each row, without training on it.

        The rows run in micro-batches of training's size, so validation needs no more memory than training does.
        """
        rows_per_call = self.feeder.capacity // self._micro_batches
        figures = []
        for start in range(0, len(rows), rows_per_call):
            feed = self.feeder.send(rows[start : start + rows_per_call])
            figures.extend(self._validate(feed))
        return np.concatenate(figures)[: len(rows)]

    def _validate_micro_batch(self, feed: tf.Tensor) -> tf.Tensor:
        batch = _micro_batch(self.feeder.unpack(feed).rows, 0)
        targets = self._objective.targets(batch)
        hidden = self.model.hidden(batch.ids, batch.positions, seen_until=batch.seen_until)
        return self._with_gathered_softmax(self._objective.validate, hidden, targets, batch)

    def release(self) -> None:
        """Free the memory of the model, the optimizer and the accumulators. None of them can be used afterwards."""
        variables = [weight.value for weight in self.model.weights]
        variables += self.optimizer.variables
        if self._accumulators:
            variables += self._accumulators.totals.values()
        in_place.release(self._strategy, variables)


def _micro_batch(rows: Any, index: tf.Tensor | int) -> Any:
    """Select one micro-batch from a replica's rows, whose fields are `[micro_batches, rows, ...]`."""
    return tf.nest.map_structure(lambda field: field[index], rows)
