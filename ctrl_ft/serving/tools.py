"""The fields of a chat request that offer tools."""

import dataclasses
from typing import Any, Literal

from pydantic import BaseModel, Field

from ctrl_ft.inference.constraints.constraint import Constraint
from ctrl_ft.inference.constraints.tools import Tools
from ctrl_ft.inference.requests import Request
from ctrl_ft.serving.refusals import Refusal, blaming
from ctrl_ft.serving.replies import open_thought
from ctrl_ft.tokenizers.template import THOUGHTS
from ctrl_ft.weights.pretrained import Pretrained

MAX_TOOLS = 128


class Function(BaseModel):
    """A function that a client offers as a tool."""

    name: str = Field(pattern=r"^[A-Za-z0-9_.-]{1,128}$")
    description: str | None = None
    parameters: dict[str, Any] | None = None


class _Tool(BaseModel):
    type: Literal["function"]
    function: Function

    def for_a_template(self) -> dict[str, Any]:
        """Return the tool as a chat template takes it. Every field is filled in, since some fail on a missing one."""
        function = {
            "name": self.function.name,
            "description": self.function.description or "",
            "parameters": self.function.model_dump()["parameters"] or {"type": "object", "properties": {}},
        }
        return {"type": self.type, "function": function}


def _thought_marks(model: Pretrained, prompt: str) -> tuple[str, str] | None:
    """Return the opening and closing marks of a thought that may precede the answer, or None if none can.

    The opening is "" if the prompt has already opened the thought.
    """
    begun = open_thought(prompt)
    if begun:
        return "", dict(THOUGHTS)[begun]
    if any(prompt.rstrip().endswith(closing) for _, closing in THOUGHTS):
        return None
    return next((marks for marks in THOUGHTS if marks[1] in model.layout.template.source), None)


class ToolFields(BaseModel):
    """The fields of a chat request that say which tools the model may or must call."""

    tools: list[_Tool] = Field(default_factory=list, max_length=MAX_TOOLS)
    tool_choice: Literal["none", "auto", "required"] | _Tool = "auto"
    parallel_tool_calls: bool = True

    def _callable(self) -> list[_Tool]:
        """Return the tools that `tool_choice` lets the model call."""
        if isinstance(self.tool_choice, _Tool):
            return [tool for tool in self.tools if tool.function.name == self.tool_choice.function.name]
        return [] if self.tool_choice == "none" else self.tools

    def shown_tools(self, model: Pretrained) -> list[dict[str, Any]]:
        """Return the tools to put into the prompt.

        A model whose template has no place for tools answers without them. If one is required, the request is refused.
        """
        if self.tool_choice not in ("none", "auto"):
            if not self._callable():
                raise Refusal("tool_choice asks for a tool that is not among the tools. Add it there.", "tool_choice")
            if not model.layout.calls:
                message = "This model's chat template has no place for tools. Let tool_choice be auto, or use another."
                raise Refusal(message, "tool_choice")
        if not (self._callable() and model.layout.calls):
            return []
        return [tool.for_a_template() for tool in self.tools]

    def constrain_to_the_tools(self, model: Pretrained, request: Request) -> None:
        """Give a request the constraint that keeps its tool calls to their schemas, if it can call any.

        One grammar takes the place of the request's own schema, and allows either a call or an answer that fits it.
        """
        if not (self._callable() and model.layout.calls):
            return
        settings = request.settings
        is_named = isinstance(self.tool_choice, _Tool)
        if settings.regex or settings.must_include:
            raise Refusal("regex and must_include cannot hold beside tools. Drop them, or the tools.", "tools")
        with blaming("tools"):
            tools = Tools(
                model.layout.calls,
                {tool.function.name: tool.function.parameters or {} for tool in self._callable()},
                is_required=self.tool_choice != "auto",
                is_parallel=self.parallel_tool_calls and not is_named,
                thought=_thought_marks(model, request.prompt),
                answer=settings.json_schema,
            )
            request.settings = dataclasses.replace(settings, json_schema=None)
            request.constraint = Constraint(model.tokenizer, request.settings, request.prompt, request.is_healed, tools)
