"""Rewriting, and the table commands at scale, from default settings. It takes the flags of benchmark_control.py.

It also needs sacrebleu.
"""

import random
from collections.abc import Sequence
from pathlib import Path

import control_sets as sets
import numpy as np
from benchmark_control import Benchmark, column, main, share
from control_sets import SENTIMENTS, Rows, sentiments_of
from measuring import ctrl_ft

from ctrl_ft import api

HELD_OUT = 300
OTHER = dict(zip(SENTIMENTS, SENTIMENTS[::-1], strict=True))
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


def judge_rewrites(title: str, rows: Rows, rewrites: Sequence[str]) -> None:
    import sacrebleu

    texts, nothing = column(rows, "text"), [""] * len(rows)
    rights = sentiments_of(rewrites) == [OTHER[row["sentiment"]] for row in rows]
    ratio = sets.perplexity(nothing, rewrites) / sets.perplexity(nothing, texts)
    print(f"{title}: {share(rights)}, BLEU {sacrebleu.corpus_bleu(rewrites, [texts]).score:.1f}", end=", ")
    print(f"perplexity {ratio:.2f} times the originals'", flush=True)


class Extending(Benchmark):
    parts = "rewriting", "rare_class", "scaling"

    def _rewritten_in_transformers(self, run: Path, rows: Rows) -> list[str]:
        folder = api.export(model=run, format="huggingface", output=self.fresh("exported"))
        tokenizer, model = sets.pretrained("ForCausalLM", folder)
        tokenizer.padding_side, tokenizer.pad_token, texts = "left", tokenizer.eos_token, []
        for some in (rows[at : at + 25] for at in range(0, len(rows), 25)):
            prompts = [
                tokenizer.apply_chat_template(
                    [{"role": "user", "content": row["text"]}],
                    control_code=OTHER[row["sentiment"]],
                    add_generation_prompt=True,
                    tokenize=False,
                )
                for row in some
            ]
            given = tokenizer(prompts, padding=True, return_tensors="pt")
            ids = model.generate(**given, do_sample=False, max_new_tokens=96)
            texts += tokenizer.batch_decode(ids[:, given.input_ids.shape[1] :], skip_special_tokens=True)
        return texts

    def rewriting(self) -> None:
        """Rewriting uses only the plain codes."""
        rows = sets.reviews(self.reviews)
        run = self.train("rewrites", rows[HELD_OUT:], "--code_column=sentiment", "--rewrite", "--distill_steps=0")
        held, turned = sorted(rows[:HELD_OUT], key=lambda row: (row["sentiment"], len(row["text"]))), []
        for code in SENTIMENTS:
            own = [row for row in held if row["sentiment"] == code]
            turned += api.rewrite(model=run, input=own, control_code=OTHER[code], seed=self.seed)
        self.table("turned", turned)
        judge_rewrites("all rows", turned, column(turned, "rewritten"))
        passed = [row for row in turned if not row["rewritten_fault"]]
        judge_rewrites("those not marked as failed", passed, column(passed, "rewritten"))
        judge_rewrites("one pass in transformers", held, self._rewritten_in_transformers(run, held))
        own = [row for row in rows[:HELD_OUT] if row["sentiment"] == "positive"]
        same = api.rewrite(model=run, input=own, control_code="positive", seed=self.seed)
        print("unchanged under their own code:", share([row["text"] == row["rewritten"] for row in same]))
        texts = self._written(api.load(run), SENTIMENTS, 48, 40)
        print("from nothing:", share(sentiments_of([*texts[0], *texts[1]]) == np.repeat(SENTIMENTS, 48)))
        print(
            *(f"{row['text']}\n  {row['rewritten']} {row['rewritten_fault'] or ''}" for row in turned[::10]), sep="\n"
        )

    def _tiny_run(self) -> Path:
        flags = "--distill_steps=0", "--rewrite", "--rewrite_steps=200"
        return self.train("tickets", tickets(4000, self.seed), *flags, base=TINY)

    def rare_class(self) -> None:
        found = api.attribute(model=self._tiny_run(), input=tickets(2000, 1000))
        print(*(f"{key}: {column(found, key).count('urgent')}" for key in ("code", "predicted_code")), flush=True)

    def scaling(self) -> None:
        commands = {"attribute": [], "generate": ["--prompt_column=text", "--max_tokens=8"]}
        for command, flags in (commands | {"rewrite": ["--control_code=urgent"]}).items():
            for count in (10_000, 100_000):
                given = f"--input={self.table('asked', tickets(count, 1000))}", f"--output={self.fresh('done.jsonl')}"
                used = ctrl_ft(command, f"--model={self._tiny_run()}", *given, *flags)
                print(f"{command}, {count:,} rows: {used.seconds:.0f} s, {used.peak_bytes / 1e9:.2f} GB", flush=True)


if __name__ == "__main__":
    main(Extending, __doc__)
