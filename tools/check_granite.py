"""Granite 4 on its published weights: greedy text, LoRA under two codes, and then a call of a tool through two clients.

It takes the flags of benchmark_control.py, with --model ibm-granite/granite-4.0-350m. It also needs langchain-openai.
"""

import json
from pathlib import Path

import control_sets as sets
import numpy as np
from benchmark_control import Benchmark, main, share
from control_sets import SENTIMENTS, sentiments_of
from measuring import serving

from ctrl_ft import api

QUESTIONS = ["How was the film?", "What did you think of the movie?", "Did you enjoy it?", "Tell me about the film."]
ASKED = "What is the weather in Lisbon?"


def get_weather(city: str) -> str:
    """Get the current weather in a city."""
    return f"It is 17 degrees and foggy in {city}."


class Granite(Benchmark):
    parts = "greedy", "steering", "tools"

    def greedy(self) -> None:
        chats = [[{"role": "user", "content": text}] for text in (ASKED, "Write a haiku.", "¿Qué es un átomo?")]
        ours = api.load(self.model, precision="float32").generate(chats, chat=True, temperature=0, max_tokens=32)
        tokenizer, model = sets.pretrained("ForCausalLM", self.model)
        for chat, sample in zip(chats, ours, strict=True):
            given = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
            ids = model.float().generate(**given, do_sample=False, max_new_tokens=32)[0, given.input_ids.shape[1] :]
            print(sample.text == tokenizer.decode(ids, skip_special_tokens=True), repr(sample.text), flush=True)

    def _run(self) -> Path:
        def chat(at: int, answer: str) -> list[dict[str, str]]:
            return [{"role": "user", "content": QUESTIONS[at % 4]}, {"role": "assistant", "content": answer}]

        rows = [
            {"messages": chat(at, row["text"]), "code": row["sentiment"]} for at, row in enumerate(self.films[:200])
        ]
        return self.train("chats", rows, "--method=lora")

    def steering(self) -> None:
        codes = np.repeat(SENTIMENTS, 32).tolist()
        samples = api.load(self._run()).generate(QUESTIONS * 16, codes, chat=True, max_tokens=32, seed=self.seed)
        texts = [sample.text for sample in samples]
        print(share(sentiments_of(texts) == codes), *texts[::8], sep="\n", flush=True)

    def tools(self) -> None:
        import openai
        from langchain_core.utils.function_calling import convert_to_openai_tool
        from langchain_openai import ChatOpenAI

        with serving(str(self._run())) as (url, _):
            where, messages = {"base_url": f"{url}/v1", "api_key": "unused"}, [{"role": "user", "content": ASKED}]
            body = {"model": self._run().name, "tools": [convert_to_openai_tool(get_weather)], "temperature": 0}
            create = openai.OpenAI(**where).chat.completions.create
            (call,) = (said := create(messages=messages, **body).choices[0].message).tool_calls
            result = {
                "role": "tool",
                "tool_call_id": call.id,
                "content": get_weather(**json.loads(call.function.arguments)),
            }
            print(
                "OpenAI:", call.function, create(messages=[*messages, said, result], **body).choices[0].message.content
            )

            chat = ChatOpenAI(**where, model=body["model"], temperature=0, streaming=True).bind_tools([get_weather])
            (call,) = (said := chat.invoke(messages)).tool_calls
            result = {"role": "tool", "tool_call_id": call["id"], "content": get_weather(**call["args"])}
            print("LangChain, streamed:", call, chat.invoke([*messages, said, result]).content)


if __name__ == "__main__":
    main(Granite, __doc__)
