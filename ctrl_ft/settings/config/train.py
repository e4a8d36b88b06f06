"""The options of `train` and `plan`."""

from dataclasses import dataclass

from ctrl_ft.messages.errors import InputError
from ctrl_ft.messages.flags import flag
from ctrl_ft.settings.config.loading import AUTO, DEFAULT_ENCODER, MODEL_HELP, Hardware
from ctrl_ft.settings.config.text import Text
from ctrl_ft.settings.options import option

_DEFAULT_BATCH_SIZE = 8
_DEFAULT_CHECKPOINTS = 2
_DEFAULT_MINUTES = 20
_DEFAULT_MINUTES_TO_REWRITE = 60


@dataclass(frozen=True, kw_only=True)
class Train(Text, Hardware):
    model: str = option(
        AUTO,
        f"The model to start from. {MODEL_HELP} Or scratch, for random weights. "
        "auto takes that of the stored run or of the records, or else the largest SmolLM2 that fits --time_budget.",
    )
    time_budget: float | None = option(
        None,
        "The minutes that the whole run may take, by which auto chooses. Default: 20, or 60 with --rewrite.",
        low=0.1,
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
    method: str = option(
        AUTO,
        "Tune every weight, or low-rank adapters. auto is full, unless --model auto chooses otherwise.",
        choices=(AUTO, "full", "lora"),
    )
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
        None,
        "With --rewrite, the steps on pairs of texts. Drafting grows in step. Default: 48 to 120, by the text.",
        low=1,
    )
    teacher: str | None = option(
        None,
        "With --rewrite, the chat model that drafts the pairs. Default: the largest SmolLM2-Instruct that drafts them "
        "in half of --time_budget.",
    )
    encoder: str | None = option(
        None,
        "The labeller's sentence encoder: a hub name, a folder, or none. "
        f"Default: {DEFAULT_ENCODER}, or none for a model from scratch and where that cannot be downloaded.",
    )
    labeller: bool = option(
        True, "End by fitting the labeller. Without it, each command that labels fits one to the run's records."
    )
    micro_batch_size: int | None = option(None, "Windows on a device at once. Default: what fits.", low=1)
    recompute: bool | None = option(
        None, "Recompute activations. Default: if memory is short, or on a CPU past 24 layers or a billion weights."
    )
    half_gradients: bool | None = option(None, "Sum gradients in bfloat16. Default: if memory is short.")
    half_weights: bool | None = option(
        None, "Hold the trained weights in bfloat16, and round updates stochastically. Default: as a last resort."
    )
    loss_chunk: int | None = option(None, "Tokens whose logits exist at once. Default: what fits.", low=1)
    deterministic: bool = option(False, "Make equal runs equal bit for bit on a GPU too, at a cost in speed.")
    validate_every: int | None = option(
        None,
        "Steps between validations. Default: a quarter, at most 500. Fewer in a short run that keeps its last step.",
        low=1,
    )
    patience: int = option(0, "Stop after this many validations without a new best. 0 is off.", low=0)
    keep_best: bool | None = option(
        None,
        "End with the step of the best validation loss. Default: with --patience, or with no --steps or --epochs.",
    )
    checkpoint_every: int = option(500, "Steps between checkpoints.", low=1)
    checkpoint_minutes: float = option(15.0, "Minutes between checkpoints.", low=0)
    keep_checkpoints: int | None = option(
        None,
        "Recent checkpoints to keep, beside the best. Default: 2 during a run. A finished one that tuned every weight "
        "keeps only the weights of its model's step and of its best.",
        low=1,
    )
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
            raise InputError(
                f"Records bring their own held-out text. Pass {flag('validation_input')} to build_records."
            )
        if self.steps is not None and self.epochs:
            raise InputError(f"Pass {flag('steps')} or {flag('epochs')}, not both.")
        if self.quantize != "none" and self.method != "lora":
            raise InputError(
                f"{flag('quantize', self.quantize)} freezes the weights, so it needs {flag('method', 'lora')}."
            )
        if self.strategy == "sharded" and self.recompute is False:
            raise InputError(
                f"{flag('strategy', 'sharded')} gathers each block again as it recomputes it. "
                f"Drop {flag('recompute', False)}."
            )
        if self.half_weights and self.method == "lora":
            raise InputError(
                f"{flag('method', 'lora')} already holds the model in 16 bits. Drop {flag('half_weights')}."
            )
        if self.width % self.heads or self.width % 2:
            raise InputError(
                f"{flag('width', self.width)} must be even, and a multiple of {flag('heads', self.heads)}."
            )

    @property
    def global_batch_size(self) -> int:
        """The number of windows in a step, over all devices: `batch_size`, or else the default.

        `batch_size` itself is None until it is given, so that a stored run can bring its own.
        """
        return self.batch_size or _DEFAULT_BATCH_SIZE

    @property
    def asks_for_rewriting(self) -> bool:
        return bool(self.rewrite or self.rewrite_steps or self.teacher)

    @property
    def budget_minutes(self) -> float:
        """`time_budget`, or else its default."""
        return self.time_budget or (_DEFAULT_MINUTES_TO_REWRITE if self.asks_for_rewriting else _DEFAULT_MINUTES)

    @property
    def recent_checkpoints(self) -> int:
        """The number of recent checkpoints that are kept while the run is under way."""
        return self.keep_checkpoints or _DEFAULT_CHECKPOINTS

    @property
    def keeps_best(self) -> bool:
        """Whether the model is that of the best validation loss. A run of a given length keeps its last step."""
        if self.keep_best is not None:
            return self.keep_best
        return self.patience > 0 or (self.steps is None and not self.epochs)


@dataclass(frozen=True, kw_only=True)
class Plan(Train):
    card: str | None = option(None, "Plan for this card, such as T4 or A100-80GB, and not for this machine.")
    cards: int = option(1, "With --card, how many of them.", low=1, high=1024)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.cards > 1 and not self.card:
            raise InputError(f"{flag('cards')} counts the GPUs that {flag('card')} names. Pass that too.")
