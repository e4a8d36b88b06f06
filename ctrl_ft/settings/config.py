"""Every option, with its default and its meaning. None stands for "work it out"."""

import re
from dataclasses import dataclass

from ctrl_ft.messages.errors import InputError
from ctrl_ft.settings.inputs import InMemory, listed, schema_text
from ctrl_ft.settings.options import Options, option, parse_bytes
from ctrl_ft.settings.quantization import Quantization
from ctrl_ft.text import words

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M"
SCRATCH = "scratch"
TABLE_SUFFIXES = ".jsonl", ".csv", ".tsv", ".parquet"  # Of the tables that we write.
_MOST_REQUIRED, _MOST_BANNED, _LONGEST_PHRASE = 100, 10_000, 1000
_MODEL = "A hub name (NAME[@REVISION]), a Hugging Face or PEFT folder, a CTRL checkpoint, or our own export or run."
_BASE_MODEL = "For an adapter or a checkpoint: where its base model is, if not where it was."


@dataclass(frozen=True, kw_only=True)
class Hardware(Options):
    device: str = option("auto", "Where to compute. auto takes a GPU if there is one.", choices=("auto", "cpu", "gpu"))
    gpus: str | None = option(None, "The GPUs to use, such as 0,1. Default: all.")
    cpu_replicas: int = option(1, "Split the CPU into this many logical devices.", low=1, high=64)
    memory_growth: bool = option(True, "Take GPU memory as it is needed, not all at the start.")
    memory_limit: str | None = option(None, "Memory to use on each device, such as 8GB or 7.5GiB.")
    precision: str = option(
        "auto",
        "The type to compute in. auto takes the fastest that the hardware does natively, and a CPU writes in int8 and "
        "gives log-probabilities in float32.",
        choices=("auto", "float32", "bfloat16", "float16"),
    )
    quantize: str = option(
        "none", "Hold frozen weights in 8 or 4 bits.", choices=tuple(each.value for each in Quantization)
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.memory_limit is not None:
            parse_bytes(self.memory_limit)
        if self.gpus is not None and not re.fullmatch(r"\d+(, ?\d+)*", self.gpus):
            raise InputError(f"--gpus takes numbers with commas between them, such as 0,1, not {self.gpus!r}.")
        if (self.gpus or self.device == "gpu") and (self.device == "cpu" or self.cpu_replicas > 1):
            raise InputError(
                "These flags ask for both the CPU and a GPU. Drop one of --device, --gpus, --cpu_replicas."
            )


@dataclass(frozen=True, kw_only=True)
class Encoding(Options):
    encoding: str | None = option(None, "The encoding of text files that are not Unicode. Default: chardet's guess.")


@dataclass(frozen=True, kw_only=True)
class Text(Encoding):
    input: tuple[str | InMemory, ...] = option(
        (), "CODE=PATH (a file, folder, glob, or - for stdin), or a table. Repeatable."
    )
    documents: str = option("file", "What a document is in plain text.", choices=("file", "lines", "paragraphs"))
    document_separator: str | None = option(
        None, "What stands between documents in plain text. Default: <|endoftext|>. '' is nothing."
    )
    columns: str | None = option(None, "The names of the columns of a table that has no header, such as code,text.")
    delimiter: str | None = option(None, "What parts the cells of a row, such as ####. Default: , ; | or a tab.")
    quote_char: str | None = option(None, "What a CSV file puts around a cell. Default: a double quote. '' is nothing.")
    split: str | None = option(None, "The part to read of a data set that has several, such as train.")
    template: str | None = option(None, r"The text, joined from columns, as in '{title}\n{body}'.")
    prompt_template: str | None = option(None, "The prompt, joined from columns in the same way.")
    skip_bad_rows: bool = option(False, "List the rows of a table that cannot be read, and go on without them.")
    keep_names: bool = option(
        False, "Learn rare names, street addresses and references, as for fiction or source code, and not their shape."
    )
    keep_identifiers: bool = option(
        False, "Learn everything as it is: those, and e-mail addresses, phone numbers, card numbers and IBANs too."
    )
    special_tokens: bool = option(False, "Read text that spells one of the model's special tokens as that token.")
    text_column: str = option("text", "The column of a table that holds the text.")
    code_column: tuple[str, ...] = option(("code",), "The column of a table that holds a control code. Repeatable.")
    number_column: tuple[str, ...] = option((), "A column of numbers to steer by, as in stars=4.5. Repeatable.")
    numbers_as_codes: bool = option(False, "Let a code column hold many different numbers, each a code of its own.")
    label_columns: str | None = option(None, "Columns of 0 and 1, such as anger,joy. A 1 gives a row that code.")
    label_names: str | None = option(None, "For a code column of lists such as [1, 0, 0]: the name of each place.")
    code_separator: str | None = option(None, "What stands between several codes in one cell, such as a comma.")
    prompt_column: str | None = option(None, "A column to put before the text, which does not count in the loss.")
    code_case: str = option(
        "refuse", "What to do with codes that differ only in case or punctuation.", choices=("refuse", "merge", "keep")
    )
    validation_fraction: float = option(0.05, "The share of each code's text to hold out.", low=0, high=0.9)
    validation_input: tuple[str | InMemory, ...] = option(
        (), "Your own held-out text, as --input. It is used whole. Repeatable."
    )

    def __post_init__(self) -> None:
        for name in ("input", "validation_input"):
            if (given := getattr(self, name)) is not None:
                object.__setattr__(self, name, listed(given))
        for name in ("columns", "label_columns", "label_names"):
            if isinstance(given := getattr(self, name), list | tuple):
                object.__setattr__(self, name, ",".join(map(str, given)))
        super().__post_init__()
        if self.keep_identifiers:
            object.__setattr__(self, "keep_names", True)
        codes = tuple(name for name in dict.fromkeys(self.code_column) if name not in self.number_column)
        object.__setattr__(self, "code_column", codes or ("code",))
        object.__setattr__(self, "number_column", tuple(dict.fromkeys(self.number_column)))
        if "code" in self.number_column and not codes:
            raise InputError('A column of numbers cannot be called "code". Rename it.')
        if self.prompt_column and self.prompt_template:
            raise InputError("Pass --prompt_column or --prompt_template, not both.")
        if self.delimiter is not None and (not self.delimiter or {*self.delimiter} & {*"\r\n", self.quote_char or '"'}):
            raise InputError(f"--delimiter takes text with no line break and no quote mark, not {self.delimiter!r}.")
        if len(self.quote_char or "") > 1:
            raise InputError(f"--quote_char takes one character, not {self.quote_char!r}.")

    @property
    def labels(self) -> list[str]:
        return [name.strip() for name in (self.label_columns or "").split(",") if name.strip()]

    @property
    def has_only_labels(self) -> bool:
        return bool(self.labels) and self.code_column == Text.code_column

    @property
    def attributes(self) -> tuple[str, ...]:
        """The groups of codes that a row can have: its code columns, its label columns as one, and its numbers."""
        codes = () if self.has_only_labels else self.code_column
        return *codes, *["labels"] * bool(self.labels), *self.number_column


@dataclass(frozen=True, kw_only=True)
class BuildRecords(Text):
    model: str = option(DEFAULT_MODEL, f"The model whose tokenizer to use. {_MODEL}")
    output: str | None = option(None, "The folder to create.")


@dataclass(frozen=True, kw_only=True)
class Train(Text, Hardware):
    model: str | None = option(
        None,
        f"The model to start from. {_MODEL} Or scratch, for random weights. "
        f"Default: that of the stored run or of the records, or else {DEFAULT_MODEL}.",
    )
    records: tuple[str, ...] = option((), "A folder from build_records, or an original .tfrecords file. Repeatable.")
    output: str | None = option(None, "The run folder. Default: a folder under runs/.")
    strategy: str = option(
        "single",
        "How to use several devices. sharded also splits the model among them.",
        choices=("single", "mirrored", "multi_worker", "sharded"),
    )
    all_reduce: str = option(
        "auto", "How replicas sum gradients. Try ring where NCCL fails.", choices=("auto", "nccl", "ring")
    )
    steps: int | None = option(
        None, "Optimizer steps. Default: two passes over the text, or more over little text.", low=0
    )
    epochs: float | None = option(None, "Passes over the text, in place of --steps.", low=0.001, high=1e6)
    batch_size: int | None = option(
        None,
        "Windows in a step, over all devices. Default: 8, or fewer for a small table of several columns, or if replay "
        "lengthens the windows.",
        low=1,
    )
    sequence_len: int | None = option(
        None, "Tokens in a window, its code included. Default: 128, or what holds prompts and answers.", low=2
    )
    seed: int = option(0, "Fixes the order of the data, the dropout masks and new weights.", low=0)
    method: str = option("full", "Tune every weight, or low-rank adapters.", choices=("full", "lora"))
    lora_rank: int = option(16, "The rank of the adapters.", low=1, high=1024)
    lora_alpha: float | None = option(None, "An adapter counts for this over its rank. Default: the rank.", low=1e-3)
    optimizer: str | None = option(
        None, "Default: adamw, or adafactor if only that fits.", choices=("adamw", "adafactor", "adagrad")
    )
    learning_rate: float | None = option(None, "The peak rate. Default: by optimizer and method.", low=0)
    warmup_steps: int | None = option(None, "Steps to reach the peak rate. Default: a twelfth, at most 200.", low=0)
    schedule: str = option("linear", "How the rate falls after warm-up.", choices=("linear", "cosine", "constant"))
    weight_decay: float = option(0.01, "Decoupled decay of the matrices.", low=0, high=1)
    clip_norm: float = option(1.0, "The largest global norm of a gradient. 0 is off.", low=0)
    dropout: float = option(0.0, "Dropout on the embeddings and on each sub-layer's output.", low=0, high=0.9)
    code_tokens: int | None = option(
        None, "New tokens for each new code. Default: 8, or fewer if a text has many codes.", low=1, high=64
    )
    code_learning_rate: float | None = option(
        None, "The peak rate of those tokens. Default: 0.003, or more in a short run of joined codes.", low=0
    )
    no_code_share: float = option(0.1, 'The share of windows that teach the "no code" code.', low=0, high=0.9)
    contrast: float = option(0.25, "How much more a code's own tokens weigh in its gradient. 0 is off.", low=0, high=1)
    crossover: float | None = option(
        None,
        "The share of texts that follow a sentence of a competing code. Default: 0.5 in long documents, 0.3 in short "
        "rows whose codes are hard to tell apart, and otherwise 0.",
        low=0,
        high=0.9,
    )
    balance: float = option(0.75, "1 draws all codes equally often, 0 in proportion to their text.", low=0, high=1)
    replay: float | None = option(
        None,
        "The share of windows that repeat what the model knew: its other codes' text, or a chat model's own answers. "
        "Default: 0.5 for codes, and 0.4 for answers.",
        low=0,
        high=0.95,
    )
    distill_steps: int | None = option(
        None, "Steps that teach the codes to write as guidance does. 0 is off. Default: by the steps of tuning.", low=0
    )
    rewrite: bool | None = option(
        None, "Also learn to rewrite a text under another code. Default: if the stored run or the base does."
    )
    rewrite_steps: int | None = option(
        None, "With --rewrite, the steps on pairs of texts. The work before them grows in step. Default: 80.", low=1
    )
    micro_batch_size: int | None = option(None, "Windows on a device at once. Default: what fits.", low=1)
    recompute: bool | None = option(
        None, "Recompute activations. Default: if memory is short, or on a CPU past 24 layers."
    )
    half_gradients: bool | None = option(None, "Sum gradients in bfloat16. Default: if memory is short.")
    half_weights: bool | None = option(
        None, "Hold the trained weights in bfloat16, and round updates stochastically. Default: as a last resort."
    )
    loss_chunk: int | None = option(None, "Tokens whose logits exist at once. Default: what fits.", low=1)
    deterministic: bool = option(False, "Make equal runs equal bit for bit on a GPU too, at a cost in speed.")
    validate_every: int | None = option(
        None, "Steps between validations. Default: a quarter, at most 500. A run of under 80 steps has fewer.", low=1
    )
    patience: int = option(0, "Stop after this many validations without a new best. 0 is off.", low=0)
    keep_best: bool | None = option(None, "End with the step of the best validation loss. Default: with --patience.")
    checkpoint_every: int = option(500, "Steps between checkpoints.", low=1)
    checkpoint_minutes: float = option(15.0, "Minutes between checkpoints.", low=0)
    keep_checkpoints: int = option(2, "Recent checkpoints to keep, beside the best.", low=1)
    show_samples: bool = option(True, "End with a sample for each code.")
    max_restarts: int = option(0, "Train in a child process, and restart it this many times.", low=0)
    hang_seconds: float = option(1800.0, "With --max_restarts, how long without progress is a hang.", low=1)
    cpu_fallback: bool = option(False, "With --max_restarts, go on with the CPU if the GPU is gone.")
    family: str = option("ctrl", "For --model scratch: the kind of transformer.", choices=("ctrl", "gpt2", "llama"))
    layers: int = option(2, "For --model scratch: the number of blocks.", low=1)
    width: int = option(64, "For --model scratch: the width of the residual stream.", low=2)
    heads: int = option(4, "For --model scratch: the number of attention heads.", low=1)
    context: int = option(256, "For --model scratch: the longest window.", low=2)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.validation_input and self.records and not self.input:
            raise InputError("Records bring their own held-out text. Pass --validation_input to build_records.")
        if self.steps is not None and self.epochs:
            raise InputError("Pass --steps or --epochs, not both.")
        if self.quantize != "none" and self.method != "lora":
            raise InputError(f"--quantize {self.quantize} freezes the weights, so it needs --method lora.")
        if self.strategy == "sharded" and self.recompute is False:
            raise InputError("--strategy sharded gathers each block again as it recomputes it. Drop --norecompute.")
        if self.half_weights and self.method == "lora":
            raise InputError("--method lora already holds the model in 16 bits. Drop --half_weights.")
        if self.width % self.heads or self.width % 2:
            raise InputError(f"--width {self.width} must be even, and a multiple of --heads {self.heads}.")

    @property
    def global_batch_size(self) -> int:
        """`batch_size` is None until it is given, so that a stored run can bring its own."""
        return self.batch_size or 8


@dataclass(frozen=True, kw_only=True)
class Plan(Train):
    card: str | None = option(None, "Plan for this card, such as T4 or A100-80GB, and not for this machine.")
    cards: int = option(1, "With --card, how many of them.", low=1, high=1024)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.cards > 1 and not self.card:
            raise InputError("--cards counts the cards that --card names. Pass that too.")


@dataclass(frozen=True, kw_only=True)
class Sampling(Options):
    max_tokens: int = option(128, "The most tokens to add.", low=0)
    min_tokens: int = option(0, "The fewest tokens to add before a sample may end.", low=0)
    temperature: float = option(1.0, "Higher is more varied. 0 is greedy.", low=0, high=1000)
    top_k: int = option(40, "Draw from this many likeliest tokens. 0 is off.", low=0)
    top_p: float = option(
        1.0, "Draw from the likeliest tokens that hold this much probability. 1 is off.", low=0, high=1
    )
    min_p: float | None = option(
        None,
        "Draw only tokens at least this share as likely as the likeliest. Default: that of the distilled codes, or 0.",
        low=0,
        high=1,
    )
    penalty: float = option(
        1.0, "Discourage tokens that are already in the window. 1 is off, and so is 0.", low=0, high=100
    )
    guidance: float | None = option(
        None,
        "How hard to lean towards the code. 1 is off. Default: write from the distilled codes.",
        low=0,
        high=100,
    )
    plausibility: float | None = option(
        None,
        "Guide only among tokens at least this share as likely as the likeliest. Default: the model's own.",
        low=0,
        high=1,
    )
    seed: int | None = option(None, "Fixes the draws. Default: new ones each time.", low=-(2**31))
    stop: tuple[str, ...] = option((), "End a sample before this text. Repeatable.")
    json_schema: str | None = option(None, "Write only JSON that fits this schema: a file, or the schema itself.")
    regex: str | None = option(None, "Write only text that this regular expression matches as a whole.")
    must_include: tuple[str, ...] = option((), "A word or a phrase that every sample must have. Repeatable.")
    ban: tuple[str, ...] = option((), "Text that no sample may hold, in any case, even inside a word. Repeatable.")

    @property
    def is_constrained(self) -> bool:
        return bool(self.json_schema or self.regex or self.must_include or self.ban)

    def __post_init__(self) -> None:
        if self.json_schema is not None:
            object.__setattr__(self, "json_schema", schema_text(self.json_schema))
        super().__post_init__()
        if self.json_schema and self.regex:
            raise InputError("Pass --json_schema or --regex, not both.")
        if (self.json_schema or self.regex) and (self.must_include or self.stop):
            raise InputError("A schema or a regex says all that a sample holds. Drop --must_include and --stop.")
        for name, most in (("must_include", _MOST_REQUIRED), ("ban", _MOST_BANNED)):
            if len(phrases := getattr(self, name)) > most or max(map(len, phrases), default=0) > _LONGEST_PHRASE:
                raise InputError(f"--{name} takes up to {most:,} phrases of {_LONGEST_PHRASE:,} characters each.")
        required = {word: words.folded(word) for word in self.must_include}
        if both := [word for text in map(words.folded, self.ban) for word in required if text in required[word]]:
            raise InputError(f"--must_include {both[0]!r} holds text that --ban rules out. Drop one of them.")
        if self.min_tokens > self.max_tokens:
            raise InputError(f"--min_tokens {self.min_tokens} is over max_tokens, {self.max_tokens}. Raise that too.")


@dataclass(frozen=True, kw_only=True)
class Loading(Hardware):
    model: str | None = option(None, _MODEL)
    base_model: str | None = option(None, _BASE_MODEL)


@dataclass(frozen=True, kw_only=True)
class Table(Encoding):
    """For the commands that add columns to a table. A flag that is not given is as it was in training."""

    input: tuple[str | InMemory, ...] = option((), "A table to work through, row by row.")
    output: str | None = option(None, "With --input, the table to write: a .jsonl, .csv, .tsv or .parquet file.")
    text_column: str | None = option(None, "The column that holds the text. Default: as in training.")
    template: str | None = option(None, "The text, joined from columns. Default: as in training.")
    prompt_column: str | None = option(None, "The column that holds the prompt. Default: as in training.")
    prompt_template: str | None = option(None, "The prompt, joined from columns. Default: as in training.")
    code_column: tuple[str, ...] = option((), "A column that holds a row's own code. Default: as in training.")
    columns: str | None = option(None, "The names of the columns of a table that has no header.")
    delimiter: str | None = option(None, "What parts the cells of a row, if it is unusual.")
    quote_char: str | None = option(None, "What a CSV file puts around a cell. '' is nothing.")
    split: str | None = option(None, "The file or the part to read of a data set that has several, such as test.")

    def __post_init__(self) -> None:
        if self.input is not None:
            object.__setattr__(self, "input", listed(self.input))
        super().__post_init__()


@dataclass(frozen=True, kw_only=True)
class Generate(Sampling, Table, Loading):
    control_code: str | None = option(
        None, "A code, several such as yelp+negative, or a blend such as Moby:0.7,Austen:0.3."
    )
    prompt: str | None = option(None, "The text to continue. Default: ask on a terminal, or read stdin's lines.")
    prompts_file: str | None = option(None, "A file with one prompt on each line.")
    whole_prompt: bool = option(False, "Take all of stdin, or of --prompts_file, as one prompt.")
    chat: bool = option(False, "Take the prompt as a user's message, and write the assistant's answer.")
    system: str | None = option(None, "With --chat, the system message. Default: that of the model's template.")
    samples: int = option(1, "Samples for each prompt.", low=1, high=100_000)
    topn: int = option(0, "Also show this many likeliest tokens at each step.", low=0, high=1000)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.system is not None and not self.chat:
            raise InputError("--system is the system message of a conversation, so it needs --chat.")


@dataclass(frozen=True, kw_only=True)
class Rewording(Sampling):
    max_tokens: int = option(256, "The most tokens in a rewritten sentence.", low=1)
    temperature: float = option(0.0, "Higher is more varied. 0 is greedy.", low=0, high=1000)
    guidance: float = option(1.0, "How hard to lean towards the code. 1 is off.", low=0, high=100)
    seed: int | None = option(0, "Fixes the draws of a rewrite that is tried again.", low=-(2**31))


@dataclass(frozen=True, kw_only=True)
class Rewrite(Rewording, Table, Loading):
    control_code: str | None = option(None, "The code to rewrite under, or several such as formal+short.")
    text: str | None = option(None, "The text to rewrite, in place of a table. - is standard input.")


@dataclass(frozen=True, kw_only=True)
class Synthesize(Sampling, Loading):
    rows: int | None = option(None, "The number of rows to make.", low=1)
    output: str | None = option(None, "The table to write: a .jsonl, .csv, .tsv or .parquet file.")
    control_code: str | None = option(
        None, "What to make, with shares, as in yelp+negative:3,imdb:1. Default: all evenly."
    )
    records: tuple[str, ...] = option((), "Records that the model was trained on, if not in its run. Repeatable.")
    allow_unchecked: bool = option(
        False, "Write rows even if some training text cannot be found to check them against."
    )
    max_tokens: int = option(512, "The most tokens in a row. A text that has not ended by then is rejected.", low=1)
    temperature: float = option(1.2, "Higher is more varied. 0 is greedy.", low=0, high=1000)
    top_k: int = option(0, "Draw from this many likeliest tokens. 0 is off.", low=0)
    guidance: float | None = option(
        None, "How hard to lean towards the code. 1 is off. Default: the model's own, up to 2.", low=0, high=100
    )
    plausibility: float = option(
        0.002, "Guide only among tokens at least this share as likely as the likeliest.", low=0, high=1
    )


@dataclass(frozen=True, kw_only=True)
class Export(Loading):
    output: str | None = option(None, "The folder to create.")
    format: str = option(
        "saved_model",
        "What to write.",
        choices=("saved_model", "huggingface", "ctrl_ft", "adapter", "peft", "gguf", "litert"),
    )
    control_code: str | None = option(
        None, "For huggingface, peft and gguf: the code that the chat template uses unless it is given another."
    )
    precision: str = option(
        "auto",
        "The type of the weights. auto is float32.",
        choices=("auto", "float32", "bfloat16", "float16"),
    )


@dataclass(frozen=True, kw_only=True)
class Evaluate(Text, Hardware):
    model: tuple[str, ...] = option((), f"{_MODEL} Several are set side by side.")
    base_model: str | None = option(None, _BASE_MODEL)
    input: tuple[str | InMemory, ...] = option(
        (), "Held-out text to score, all of it. With --validation_input, the training text."
    )
    records: tuple[str, ...] = option((), "The records that the model was trained on. Default: those of its run.")
    output: str | None = option(None, "The report to write. Default: report.html in the run folder.")
    samples: int = option(24, "Samples for each code, with guidance and without.", low=1, high=10_000)
    max_tokens: int = option(48, "Tokens in a sample.", low=4)
    guidance: float | None = option(None, "The guidance to judge. Default: that of generate.", low=0, high=100)
    seed: int = option(0, "Fixes the samples.", low=0)
    max_codes: int = option(12, "Judge at most this many codes of each column, taking those with the most text.", low=1)
    reference_model: str | None = option(None, "The model that judges fluency. Default: the one that was tuned.")


@dataclass(frozen=True, kw_only=True)
class Attribute(Table, Loading):
    text: str | None = option(None, "The text to attribute, in place of a table.")
    text_file: str | None = option(None, "A file that holds it.")
    prior: str | None = option(
        None,
        "Relative odds before seeing the text, such as Moby:3,Austen:1. Others get 1. "
        "Default: even for one text, and for a table the shares that the codes had in training.",
    )
    label_all: bool = option(False, "Give its likeliest code even to a row that is unlike all the training text.")


@dataclass(frozen=True, kw_only=True)
class Serve(Loading):
    host: str = option("127.0.0.1", "The address to listen on.")
    port: int = option(8000, "The port to listen on.", low=0, high=65535)
    api_key: str | None = option(None, "Require this bearer token. Default: CTRL_FT_API_KEY, if it is set.")
    served_model_name: str | None = option(None, "The name that clients ask for. Default: the last part of --model.")
    allow_origin: tuple[str, ...] = option(
        (), "Let the pages of this origin, such as https://example.org, call the server. * is any. Repeatable."
    )
