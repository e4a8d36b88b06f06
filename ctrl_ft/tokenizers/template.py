"""A chat template, run as transformers runs it, and what it puts before and after an answer."""

import datetime
import functools
import json
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import jinja2.sandbox

from ctrl_ft.messages import console
from ctrl_ft.messages.errors import InputError
from ctrl_ft.tokenizers.conversation import Conversation, Message

# For a model that has no template of its own.
PLAIN = (
    "{% for m in messages %}{{ m.role | capitalize }}: {{ m.content }}"
    "{% if m.role == 'assistant' %}{{ eos_token }}{% endif %}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)
# For a model that was taught bare prompts. It never saw roles or earlier turns.
BARE = (
    "{% if messages[-1].role != 'assistant' %}{{ messages[-1].content }}{% else %}"
    "{% for m in messages[-2:] %}{{ m.content }}{% endfor %}{{ eos_token }}{% endif %}"
)
# For a model that rewrites.
ARROW = "\n=>\n"
REWRITING = (
    "{% if messages[-1].role != 'assistant' %}{{ messages[-1].content | trim }}{{ '\\n=>\\n' }}{% else %}"
    "{{ messages[-2].content | trim }}{{ '\\n=>\\n' }}{{ messages[-1].content }}{{ eos_token }}{% endif %}"
)
MARK = "\ufdd0"  # A noncharacter, which Unicode sets aside for a program's own use. It shows where a message is put.
THINK, END_THINK = "<think>", "</think>"
THOUGHTS = (THINK, END_THINK), ("<|channel>thought", "<channel|>"), ("[THINK]", "[/THINK]")  # Then Gemma's, Mistral's.
_TODAY = datetime.date(2025, 1, 1)  # Fixed, so that a prompt is the same on the day of training and ever after.
_TOKENS = "bos_token", "eos_token", "pad_token"
_OTHER_MODEL = "Use a --model whose template has"


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


@functools.lru_cache(8)
def _compiled(source: str) -> jinja2.Template:
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)  # Jinja's own escapes HTML.
    return environment.from_string(source, {"raise_exception": _refuse, "strftime_now": _TODAY.strftime})


def literal(value: Any) -> str:
    """A string, or a list or mapping of strings, as an expression of Jinja."""
    return json.dumps(value, ensure_ascii=False)


def _self_contained(source: str | Sequence[Mapping[str, str]], settings: Mapping[str, Any]) -> str:
    """The template with its tokens and its date written in, so that every runtime renders the same text."""
    if not isinstance(source, str):
        named = {entry["name"]: entry["template"].removesuffix("\n") for entry in source}
        source = named.get("default") or next(iter(named.values()))
        if "tool_use" in named:
            source = f"{{% if tools %}}{named['tool_use']}{{% else %}}{source}{{% endif %}}"
    source = re.sub(r"\{%(-?)\s*(?:end)?generation\s*(-?)%\}", r"{#\1 \2#}", source.removesuffix("\n"))
    source = re.sub(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""", lambda call: literal(_TODAY.strftime(call[2])), source)
    tokens = "".join(f"{{% set {name} = {literal(settings.get(name, ''))} %}}" for name in _TOKENS if name in source)
    return f"{tokens}{{{{ '' }}}}{source}{{{{ '' }}}}"  # Next to a tag, Jinja would trim white space at either end.


class ChatTemplate:
    def __init__(self, settings: Mapping[str, Any], source: str | None = None) -> None:
        """`settings` is tokenizer_config.json, whose template is used unless `source` is given."""
        self.source = _self_contained(source or settings.get("chat_template") or PLAIN, settings)

    def render(self, messages: Sequence[Message], for_reply: bool, variables: Mapping[str, Any] | None = None) -> str:
        given = {"tools": None, "documents": None, **(variables or {})}
        try:
            return _compiled(self.source).render(given, messages=messages, add_generation_prompt=for_reply)
        except Exception as error:  # A template is a program, and can fail in any way.
            why = console.excerpt(str(error), 200)
            raise InputError(f"The model's chat template refuses this conversation: {why}") from None

    def after_an_answer(self) -> str:
        exchange = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": MARK}]
        return self.render(exchange, False).partition(MARK)[2]

    def exchange(self, conversation: Conversation, at: int) -> tuple[str, str]:
        """The prompt that asks for the message at `at`, and that message as the model is to write it.

        The prompt is always the one that a reply gets in use. It can differ from what stands before the message in
        the finished conversation, since templates drop earlier thoughts or move the system message.
        """
        before, message, variables = conversation.messages[:at], conversation.messages[at], conversation.variables

        def ending_in(last: Message) -> str:
            return self.render([*before, last], False, variables)

        def up_to_an_answer() -> str:
            return ending_in({"role": "assistant", "content": MARK}).partition(MARK)[0]

        whole, thought = ending_in(message), message.get("reasoning_content")
        if thought and whole == ending_in(message | {"reasoning_content": "", "thinking": ""}):
            # The template has no field for a thought, so it goes where such models write it.
            message = message | {"content": f"{THINK}\n{thought}\n{END_THINK}\n\n{message['content']}"}
            whole = ending_in(message)
        prompt = self.render(before, True, variables) if before else up_to_an_answer()
        if whole.startswith(prompt):
            answer = whole[len(prompt) :]
        else:
            shared = os.path.commonprefix([up_to_an_answer(), whole])  # noqa: RUF071 (these are not paths)
            answer = whole[len(shared.rstrip(" ")) :]
            answer = answer.removeprefix(" ") if prompt.endswith(" ") else answer
        if any(call["function"]["name"] not in answer for call in message.get("tool_calls", ())):
            raise InputError(f"The model's chat template has no place for tool calls. {_OTHER_MODEL} one.")
        return prompt, _with_its_thought(prompt, answer, message)

    def require_a_place_for_everything(self, conversation: Conversation) -> None:
        """Refuse a conversation of which the template would leave out a part that the answers depend on."""
        messages, variables = conversation.messages[: conversation.learned[-1]], conversation.variables
        if variables.get("tools") and self.render(messages, True, variables) == self.render(
            messages, True, {**variables, "tools": None}
        ):
            raise InputError(f"The model's chat template has no place for tools. {_OTHER_MODEL} one.")
        for role in sorted({message["role"] for message in messages} - {"user", "assistant"}):
            marked = [message | {"content": MARK} if message["role"] == role else message for message in messages]
            if MARK not in self.render(marked, True, variables):
                raise InputError(
                    f"The model's chat template has no place for the role {role!r:.40}. {_OTHER_MODEL} one, or give "
                    "those turns the role user or assistant."
                )


def _with_its_thought(prompt: str, answer: str, message: Message) -> str:
    """Some templates open a thought in the prompt, and drop it from a finished answer. The model has to write it."""
    thought = message["content"].rpartition(END_THINK)[0].rpartition(THINK)[2].strip("\n")
    if prompt.rstrip().endswith(END_THINK) and (thought or message.get("reasoning_content")):
        raise InputError(
            "This answer has a thought, and the model's chat template turns thinking off. Give the row the column "
            'chat_template_kwargs with {"enable_thinking": true}, or remove the thought.'
        )
    is_open = prompt.rstrip().endswith(THINK)
    if END_THINK in answer or not (thought or is_open):
        return answer
    opening = "" if is_open else f"{THINK}\n"
    return f"{opening}{thought}\n{END_THINK}\n\n{answer.lstrip()}"
