"""Render a chat template as transformers does, and find what it puts before and after an answer."""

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
from ctrl_ft.messages.flags import flag
from ctrl_ft.tokenizers.conversation import Conversation, Message

# For a model that has no template of its own.
PLAIN = (
    "{% for m in messages %}{{ m.role | capitalize }}: {{ m.content }}"
    "{% if m.role == 'assistant' %}{{ eos_token }}{% endif %}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)
# For a model that was trained on bare prompts. It never saw roles or earlier turns.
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
THINK = "<think>"
END_THINK = "</think>"
# The tags that open and close a thought.
THOUGHTS = (
    (THINK, END_THINK),
    ("<|channel>thought", "<channel|>"),  # Gemma's.
    ("[THINK]", "[/THINK]"),  # Mistral's.
)
EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")  # The values of reasoning_effort, rising.
_GREETING = {"role": "user", "content": "Hi"}
_TODAY = datetime.date(2025, 1, 1)  # Fixed, so that a prompt is the same on the day of training and ever after.
_TOKENS = "bos_token", "eos_token", "pad_token"
# transformers' own {% generation %} and {% endgeneration %}, which Jinja does not know. A dash trims white space.
_GENERATION_TAG = re.compile(r"\{%(?P<left>-?)\s*(?:end)?generation\s*(?P<right>-?)%\}")
_DATE_CALL = re.compile(r"""strftime_now\(\s*(?P<quote>["'])(?P<format>.*?)(?P=quote)\s*\)""")


def _no_place_for(what: str, other_fix: str = "") -> InputError:
    """The error for a part of a conversation that the template leaves out."""
    fix = f"Use a {flag('model')} whose template has one"
    if other_fix:
        fix += f", or {other_fix}"
    return InputError(f"The model's chat template has no place for {what}. {fix}.")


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
    """Write a string, or a list or mapping of strings, as a Jinja expression."""
    return json.dumps(value, ensure_ascii=False)


def _single_template(entries: Sequence[Mapping[str, str]]) -> str:
    """Join a list of named templates into one: `tool_use` when there are tools, and otherwise the default."""
    named = {entry["name"]: entry["template"].removesuffix("\n") for entry in entries}
    default = named.get("default") or next(iter(named.values()))
    if "tool_use" not in named:
        return default
    return "{% if tools %}" + named["tool_use"] + "{% else %}" + default + "{% endif %}"


def _self_contained(source: str | Sequence[Mapping[str, str]], settings: Mapping[str, Any]) -> str:
    """The template with its tokens and its date written in, so that every runtime renders the same text."""
    if not isinstance(source, str):
        source = _single_template(source)
    source = source.removesuffix("\n")
    source = _GENERATION_TAG.sub(r"{#\g<left> \g<right>#}", source)
    source = _DATE_CALL.sub(lambda call: literal(_TODAY.strftime(call["format"])), source)
    tokens = "".join(f"{{% set {name} = {literal(settings.get(name, ''))} %}}" for name in _TOKENS if name in source)
    nothing = "{{ '' }}"  # Next to a tag, Jinja would trim white space at either end.
    return tokens + nothing + source + nothing


def _with_one_system_message(messages: Sequence[Message]) -> list[Message]:
    """The messages with all those of the system joined into one, which comes first."""
    instructions = [message["content"] for message in messages if message["role"] == "system"]
    others = [message for message in messages if message["role"] != "system"]
    return [{"role": "system", "content": "\n\n".join(filter(None, instructions))}, *others]


def _has_arguments_as_text(call: Message) -> bool:
    return isinstance(call.get("function", {}).get("arguments"), str)


def _with_arguments_as_objects(message: Message) -> Message:
    """A message in which a call whose arguments are text has that text as its one argument."""
    if not message.get("tool_calls"):
        return message
    calls = []
    for call in message["tool_calls"]:
        if _has_arguments_as_text(call):
            function = call["function"]
            call = call | {"function": function | {"arguments": {"arguments": function["arguments"]}}}
        calls.append(call)
    return message | {"tool_calls": calls}


class ChatTemplate:
    """Renders conversations as text, with the template `source`, or else with that of tokenizer_config.json.

    `settings` is the content of that file. A model that has no template gets `PLAIN`.
    """

    def __init__(self, settings: Mapping[str, Any], source: str | None = None) -> None:
        self.source = _self_contained(source or settings.get("chat_template") or PLAIN, settings)

    def _render_as_given(
        self, messages: Sequence[Message], for_reply: bool, variables: Mapping[str, Any] | None = None
    ) -> str:
        given = {"tools": None, "documents": None, **(variables or {})}
        try:
            return _compiled(self.source).render(given, messages=messages, add_generation_prompt=for_reply)
        except Exception as error:  # A template is a program, and can fail in any way.
            why = console.excerpt(str(error), 200)
            raise InputError(f"The model's chat template refuses this conversation: {why}") from None

    def _marks_shown(self, messages: Sequence[Message], variables: Mapping[str, Any] | None = None) -> int:
        """How often `MARK` is in the prompt for these messages. It is 0 if the template refuses them."""
        try:
            return self._render_as_given(messages, True, variables).count(MARK)
        except InputError:
            return 0

    @functools.cached_property
    def _takes_only_one_system_message(self) -> bool:
        """Whether the template shows a system message that comes first, and refuses or drops any other."""
        system = {"role": "system", "content": MARK}
        answer = {"role": "assistant", "content": "Hi"}
        several = [system, system, _GREETING, answer, system, _GREETING]
        return self._marks_shown([system, _GREETING]) > 0 and self._marks_shown(several) < 3

    @functools.cached_property
    def _takes_arguments_as_text(self) -> bool:
        call_id = "a" * 9  # Mistral's templates take no other length.
        call = {"id": call_id, "type": "function", "function": {"name": "probe", "arguments": MARK}}
        calling = {"role": "assistant", "content": "", "tool_calls": [call]}
        result = {"role": "tool", "content": "Done", "tool_call_id": call_id}
        return self._marks_shown([_GREETING, calling, result]) > 0

    def render(self, messages: Sequence[Message], for_reply: bool, variables: Mapping[str, Any] | None = None) -> str:
        """The text of these messages. With `for_reply`, it ends with the prompt for the assistant's next turn.

        Later system messages, and arguments that are text, are first put into a form that the template takes.
        """
        has_a_later_system_message = any(message["role"] == "system" for message in messages[1:])
        if has_a_later_system_message and self._takes_only_one_system_message:
            messages = _with_one_system_message(messages)
        calls = [call for message in messages for call in message.get("tool_calls") or ()]
        if any(map(_has_arguments_as_text, calls)) and not self._takes_arguments_as_text:
            messages = list(map(_with_arguments_as_objects, messages))
        return self._render_as_given(messages, for_reply, variables)

    def thinking_variables(self, effort: str) -> dict[str, Any]:
        """The variables that ask for one of `EFFORTS`, or for the nearest if the template refuses that one."""
        thinks = effort != "none"
        switches = {"enable_thinking": thinks, "thinking": thinks}  # Templates have several names for it.
        levels = EFFORTS[1:] if thinks else EFFORTS
        nearest_first = sorted(levels, key=lambda level: abs(EFFORTS.index(level) - EFFORTS.index(effort)))
        for level in nearest_first:
            variables = switches | {"reasoning_effort": level}
            if self._marks_shown([{"role": "user", "content": MARK}], variables):
                return variables
        return switches

    def after_an_answer(self) -> str:
        """The text that the template puts after the content of the assistant's last message."""
        exchange = [_GREETING, {"role": "assistant", "content": MARK}]
        return self.render(exchange, False).partition(MARK)[2]

    def exchange(self, conversation: Conversation, at: int) -> tuple[str, str]:
        """Render the prompt that asks for message number `at`, and that message as the model is to generate it.

        The prompt is always the one that a reply gets in use. It can differ from what stands before the message in
        the finished conversation, since templates drop earlier thoughts or move the system message.
        """
        before = conversation.messages[:at]
        message = conversation.messages[at]

        def ending_in(last: Message) -> str:
            return self.render([*before, last], False, conversation.variables)

        def up_to_an_answer() -> str:
            return ending_in({"role": "assistant", "content": MARK}).partition(MARK)[0]

        whole = ending_in(message)
        thought = message.get("reasoning_content")
        if thought and whole == ending_in(message | {"reasoning_content": "", "thinking": ""}):
            # The template has no field for a thought, so it goes in the content, where such models generate it.
            message = message | {"content": f"{THINK}\n{thought}\n{END_THINK}\n\n{message['content']}"}
            whole = ending_in(message)
        prompt = self.render(before, True, conversation.variables) if before else up_to_an_answer()
        if whole.startswith(prompt):
            answer = whole[len(prompt) :]
        else:
            shared = os.path.commonprefix([up_to_an_answer(), whole])  # noqa: RUF071 (these are not paths)
            answer = whole[len(shared.rstrip(" ")) :]
            if prompt.endswith(" "):
                answer = answer.removeprefix(" ")
        if any(call["function"]["name"] not in answer for call in message.get("tool_calls", ())):
            raise _no_place_for("tool calls")
        return prompt, _with_its_thought(prompt, answer, message)

    def require_a_place_for_everything(self, conversation: Conversation) -> None:
        """Raise `InputError` if the template would drop the tools or a role that the conversation's answers rely on."""
        messages = conversation.messages[: conversation.learned[-1]]
        variables = conversation.variables
        if variables.get("tools"):
            with_tools = self.render(messages, True, variables)
            without_tools = self.render(messages, True, {**variables, "tools": None})
            if with_tools == without_tools:
                raise _no_place_for("tools")
        other_roles = {message["role"] for message in messages} - {"user", "assistant"}
        for role in sorted(other_roles):
            marked = [message | {"content": MARK} if message["role"] == role else message for message in messages]
            if MARK not in self.render(marked, True, variables):
                raise _no_place_for(f"the role {role!r:.40}", "give those turns the role user or assistant")


def _with_its_thought(prompt: str, answer: str, message: Message) -> str:
    """The rendered answer, with the message's thought put back if the template has dropped it.

    Some templates open a thought in the prompt, and drop it from a finished answer. The model has to generate it.
    """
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
