"""An entailment model, run by ONNX Runtime. It says whether one sentence follows from another."""

from collections.abc import Sequence

from ctrl_ft.labelling.onnx_model import OnnxModel

_MOST_TOKENS = 254  # Of each sentence, so that a pair fits RoBERTa's context.


class Entailment(OnnxModel):
    """A RoBERTa classifier, whose graph gives the probability that a premise entails a hypothesis."""

    def _pair_ids(self, premise: str, hypothesis: str) -> list[int]:
        start, *first, end = self._ids(premise)
        second = self._ids(hypothesis)[1:-1]
        return [start, *first[:_MOST_TOKENS], end, end, *second[:_MOST_TOKENS], end]

    def __call__(self, pairs: Sequence[tuple[str, str]]) -> list[float]:
        """Return, for each premise and hypothesis, the probability that the second follows from the first."""
        if not pairs:
            return []
        rows = [self._pair_ids(*pair) for pair in pairs]
        return list(map(float, self._on_all_cores(self._run, rows)))
