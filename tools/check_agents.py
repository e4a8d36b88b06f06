"""The OpenAI Agents SDK and Pydantic AI each finish a task that needs a tool: check_agents.py PYTHON [--model MODEL]

PYTHON is an interpreter that has openai-agents and pydantic-ai-slim[openai], best in an environment of its own. The
SDKs are told only the server's address on loopback and the model's name, and their tracing is off.
"""

import argparse
import asyncio
import os
import subprocess

TASK = "When is high tide in Cromer?"
HIGH_TIDE = "16:40"
asked_towns: list[str] = []


def get_tide(town: str) -> str:
    """Get the time of high tide in a town."""
    asked_towns.append(town)
    return f"High tide is at {HIGH_TIDE}."


def report(client: str, answer: str) -> None:
    """Print what a client did, and fail unless it asked for the right town and passed the result on."""
    print(f"{client}: called get_tide with {asked_towns}, and answered {answer!r}", flush=True)
    assert asked_towns == ["Cromer"]
    assert HIGH_TIDE in answer or "4:40" in answer
    asked_towns.clear()


async def check_openai_agents(model: str) -> None:
    import agents

    agent = agents.Agent(name="Tides", model=model, tools=[agents.function_tool(get_tide)])
    result = await agents.Runner.run(agent, TASK)
    report(f"OpenAI Agents SDK {agents.__version__}", result.final_output)

    streamed = agents.Runner.run_streamed(agent, TASK)
    async for _ in streamed.stream_events():
        pass
    report("The same, streamed", streamed.final_output)


async def check_pydantic_ai(model: str) -> None:
    import pydantic_ai

    agent = pydantic_ai.Agent(f"openai:{model}", tools=[get_tide])
    assert type(agent.model).__name__ == "OpenAIResponsesModel"
    result = await agent.run(TASK)
    report(f"Pydantic AI {pydantic_ai.__version__}", result.output)

    async with agent.run_stream(TASK) as streamed:
        report("The same, streamed", await streamed.get_output())


def run_the_clients(python: str, model: str, url: str) -> None:
    """Run this file's checks in the interpreter `python`, against the server at `url`."""
    environment = os.environ | {
        "OPENAI_BASE_URL": f"{url}/v1",
        "OPENAI_API_KEY": "unused",
        "OPENAI_AGENTS_DISABLE_TRACING": "1",
        "OTEL_SDK_DISABLED": "true",
        "LOGFIRE_SEND_TO_LOGFIRE": "false",
    }
    subprocess.run([python, __file__, python, "--model", model, "--as_the_client"], env=environment, check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("python")
    parser.add_argument("--model", default="ibm-granite/granite-4.0-350m")
    parser.add_argument("--as_the_client", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.as_the_client:
        name = os.path.basename(os.path.normpath(arguments.model))
        asyncio.run(check_openai_agents(name))
        asyncio.run(check_pydantic_ai(name))
        return

    from measuring import serving  # It needs ctrl_ft, which the clients' interpreter may lack.

    with serving(arguments.model) as (url, _):
        run_the_clients(arguments.python, arguments.model, url)


if __name__ == "__main__":
    main()
