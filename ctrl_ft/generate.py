"""Write text under a control code, or fill a table with it."""

import contextlib
import dataclasses
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

from ctrl_ft.cli import original
from ctrl_ft.cli.command import JSON, Command, Values, is_for_a_table, print_json
from ctrl_ft.messages import console
from ctrl_ft.messages.errors import Error, InputError
from ctrl_ft.messages.flags import flag
from ctrl_ft.settings import config
from ctrl_ft.storage.text import STDIN, read_text

if TYPE_CHECKING:
    from ctrl_ft import api


def _is_interactive(settings: config.Generate) -> bool:
    """Whether the prompts are typed one by one at a terminal."""
    has_a_source = settings.prompt is not None or settings.prompts_file or settings.whole_prompt
    return not has_a_source and sys.stdin.isatty()


def _prompt_batches(settings: config.Generate) -> Iterator[list[str]]:
    if settings.prompt is not None and settings.prompts_file:
        raise InputError(f"Pass {flag('prompt')} or {flag('prompts_file')}, not both.")
    if settings.prompt is not None:
        yield [settings.prompt]
    elif settings.whole_prompt:
        yield [read_text(settings.prompts_file or STDIN, settings.encoding).removesuffix("\n")]
    elif not _is_interactive(settings):
        lines = [
            line for line in read_text(settings.prompts_file or STDIN, settings.encoding).split("\n") if line.strip()
        ]
        if not lines and settings.prompts_file:
            raise InputError(f"{settings.prompts_file} is empty. Put one prompt on each line.")
        if len(lines) > 1 and not settings.prompts_file:
            console.say(f"Each of these {len(lines):,} lines is a prompt. --whole_prompt takes them as one.")
        yield lines or [""]
    else:
        console.say("Type a prompt, which may start with a code. Ctrl-D ends.")
        with contextlib.suppress(EOFError):
            while True:
                print("> ", end="", file=sys.stderr, flush=True)
                yield [input().replace(r"\n", "\n")]


def _show(sample: "api.Sample", as_json: bool, settings: config.Generate, last: bool) -> None:
    if as_json:
        is_shown = {
            "likeliest": bool(sample.likeliest),
            "is_valid": settings.is_constrained,
            "fault": bool(sample.fault),
        }
        print_json({key: value for key, value in dataclasses.asdict(sample).items() if is_shown.get(key, True)})
        return
    text = sample.text.strip() if settings.chat else sample.prompt + sample.text
    print(console.printable(text) if sys.stdout.isatty() else text)
    for step, tokens in enumerate(sample.likeliest, 1):
        print(f"{step:>4}: {', '.join(map(repr, tokens))}")
    if not sample.is_valid:
        console.warn(f"That sample is not valid: {sample.fault}.")
    if not last:
        print("---")


def _fill(settings: config.Generate, as_json: bool) -> None:
    from ctrl_ft import api

    summary = api.generate(**vars(settings))
    if as_json:
        print_json(summary)
    else:
        print(f"{summary['output']} has {summary['rows']:,} rows. Their answers are model-made, so read some first.")
    if summary["without_prompt"]:
        console.warn(f"Rows with nothing to answer, and so no answer: {summary['without_prompt']:,}.")
    marked = "The column generated_fault marks them."
    if summary["cut_prompts"]:
        console.warn(f"{summary['cut_prompts']:,} prompts lost their start, to fit the model's context. {marked}")
    if summary["cut_off"]:
        console.warn(f"{summary['cut_off']:,} texts had not ended within --max_tokens {settings.max_tokens}. {marked}")
    if summary["invalid"]:
        raise Error(f"{summary['invalid']:,} of the texts are not valid. The column generated_fault says why.")


def _with_their_codes(prompts: list[str], settings: config.Generate, codes: list[str]) -> list[tuple[str, str | None]]:
    """Pair each prompt with --control_code. Without that flag a prompt may start with its code, which is then said."""
    if settings.control_code is not None:
        return [(prompt, settings.control_code) for prompt in prompts]
    asked = [original.split_code(prompt, codes) for prompt in prompts]
    taken = list(dict.fromkeys(code for _, code in asked if code))
    if taken and not _is_interactive(settings):  # There, the user was told so before typing.
        console.say(
            f"The start of the prompt is taken as its control code, and not as text: {console.listing(taken, 8)}. "
            "To keep it in the text, pass --control_code with a code, or --control_code '' for none."
        )
    return asked


def _run(given: Values) -> None:
    from ctrl_ft import api

    as_json = given.pop("json", False)
    at_once = given.pop("print_once", False)
    settings = config.Generate.of(**original.for_generation(given))
    if is_for_a_table(settings):
        return _fill(settings, as_json)
    model = api.load(**settings.only(config.Loading))
    model.check_code(settings.control_code)
    invalid: list[api.Sample] = []
    for batch in _prompt_batches(settings):
        asked = _with_their_codes(batch, settings, model.codes)
        taken = max(len(model.encode(prompt)) + (code is not None) for prompt, code in asked)
        sampling = settings.only(config.Sampling)
        sampling["max_tokens"] = original.max_tokens(given, settings.max_tokens, taken)
        prompts, codes = zip(*asked, strict=True)
        if (
            sys.stdout.isatty()
            and len(batch) == settings.samples == 1
            and not (as_json or at_once or settings.topn or settings.chat)
        ):
            lead = prompts[0]
            for piece in model.stream(prompts[0], codes[0], **sampling):
                print(console.printable(lead + piece), end="", flush=True)
                lead = ""
            print(lead)
            continue
        samples = model.generate(
            prompts,
            codes,
            samples=settings.samples,
            topn=settings.topn,
            chat=settings.chat,
            system=settings.system,
            **sampling,
        )
        for sample in samples:
            _show(sample, as_json, settings, sample is samples[-1])
        invalid += [sample for sample in samples if not sample.is_valid]
    if invalid:
        fix = f" Raise {flag('max_tokens')}." if invalid[0].finish_reason == "length" else ""
        raise Error(f"{len(invalid):,} of the samples are not valid. In the first, {invalid[0].fault}.{fix}")


main = Command(
    __doc__,
    config.Generate,
    _run,
    JSON | {"print_once": (bool, "Print when done, and do not stream.")},
    original.GENERATION,
    usual=(
        "model",
        "control_code",
        "prompt",
        "input",
        "output",
        "chat",
        "samples",
        "max_tokens",
        "temperature",
        "seed",
    ),
)

if __name__ == "__main__":
    sys.exit(main())
