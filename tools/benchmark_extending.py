"""The table commands at scale, on a tiny model. It takes the flags of benchmark_control.py."""

import random
from pathlib import Path

import control_sets as sets
from benchmark_control import Benchmark, column, main
from control_sets import Rows
from measuring import ctrl_ft

from ctrl_ft import api

TINY = f"--config={Path(__file__).parents[1] / 'configs/tiny.toml'}"


def tickets(count: int, seed: int) -> Rows:
    """One in twenty is urgent. Nine in ten of those say so, and one in a hundred of the others."""
    rng, rows = random.Random(seed), []
    for is_urgent in (rng.random() < 0.05 for _ in range(count)):
        cue = "asap" if rng.random() < (0.9 if is_urgent else 0.01) else "soon"
        rows.append(
            {"text": " ".join([*rng.sample(sets.SYLLABLES, 3), cue]), "code": "urgent" if is_urgent else "normal"}
        )
    return rows


class Extending(Benchmark):
    parts = "rare_class", "scaling"

    def _tiny_run(self) -> Path:
        return self.train("tickets", tickets(4000, self.seed), "--distill_steps=0", base=TINY)

    def _tiny_rewriter(self) -> Path:
        rows = [row | {"source": row["text"][:-4] + "soon"} for row in tickets(4000, self.seed)]
        flags = "--distill_steps=0", "--prompt_column=source", "--rewrite_steps=200"
        return self.train("pairs", rows, *flags, base=TINY)

    def rare_class(self) -> None:
        found = api.attribute(model=self._tiny_run(), input=tickets(2000, 1000))
        print(*(f"{key}: {column(found, key).count('urgent')}" for key in ("code", "predicted_code")), flush=True)

    def scaling(self) -> None:
        commands = {"attribute": [], "generate": ["--prompt_column=text", "--max_tokens=8"]}
        for command, flags in (commands | {"rewrite": ["--control_code=urgent"]}).items():
            run = self._tiny_rewriter() if command == "rewrite" else self._tiny_run()
            for count in (10_000, 100_000):
                given = f"--input={self.table('asked', tickets(count, 1000))}", f"--output={self.fresh('done.jsonl')}"
                used = ctrl_ft(command, f"--model={run}", *given, *flags)
                print(f"{command}, {count:,} rows: {used.seconds:.0f} s, {used.peak_bytes / 1e9:.2f} GB", flush=True)


if __name__ == "__main__":
    main(Extending, __doc__)
