"""`specflow serve` under the official `openai` client."""

import base64
import io
import json
import os
import subprocess
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Literal
from uuid import UUID

import openai
import pytest
from engine import BINARY, FIXTURES, GOLDEN
from PIL import Image
from pydantic import BaseModel, Field, create_model

LAKE = json.loads((GOLDEN / "lake4.json").read_text())
LEVEL = [{"role": "user", "content": (GOLDEN / "lake4.txt").read_text()}]
PLAN = " ".join(LAKE["plan"])


@contextmanager
def serve(*flags: str | Path) -> Iterator[openai.OpenAI]:
    command = [BINARY, "serve", "--device", "cpu", "--port", "0", "--api-key", "sesame", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = server.stdout.readline().split()[-1]
            direct = openai.DefaultHttpxClient(trust_env=False)
            with openai.OpenAI(base_url=f"{url}/v1", api_key="sesame", max_retries=0, http_client=direct) as client:
                yield client
        finally:
            server.terminate()
    assert server.returncode == 0


@pytest.fixture(scope="module")
def nano() -> Iterator[openai.OpenAI]:
    with serve() as client:
        yield client


def about(picture: Path, text: str) -> list[dict]:
    url = f"data:image/png;base64,{base64.b64encode(picture.read_bytes()).decode()}"
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": text}]
    return [{"role": "user", "content": parts}]


def test_models(nano: openai.OpenAI) -> None:
    assert [model.id for model in nano.models.list()] == [nano.models.retrieve("nano").id] == ["nano"]


@pytest.mark.parametrize("messages", [LEVEL, about(GOLDEN / "lake4.png", LAKE["query"])], ids=["text", "picture"])
def test_a_level_is_solved(nano: openai.OpenAI, messages: list[dict]) -> None:
    completion = nano.chat.completions.create(model="nano", messages=messages, max_tokens=32768)
    openai.types.chat.ChatCompletion.model_validate(completion.to_dict())
    assert completion.choices[0].message.content == PLAN
    assert completion.choices[0].message.reasoning_content == "\n\n".join(LAKE["thoughts"])
    assert completion.specflow["solved"]


def test_a_stream_adds_up(nano: openai.OpenAI) -> None:
    with nano.chat.completions.stream(model="nano", messages=LEVEL, stream_options={"include_usage": True}) as stream:
        completion = stream.get_final_completion()
    assert completion.choices[0].message.content == PLAN
    assert completion.choices[0].message.reasoning_content == "\n\n".join(LAKE["thoughts"])
    assert completion.usage.completion_tokens > 0


def test_errors_have_their_types(nano: openai.OpenAI) -> None:
    with pytest.raises(openai.BadRequestError) as refusal:
        nano.chat.completions.create(model="nano", messages=LEVEL, n=2)
    assert refusal.value.param == "n"
    with pytest.raises(openai.AuthenticationError):
        nano.with_options(api_key="wrong").models.list()


def test_a_language_model_gives_log_probabilities() -> None:
    case = json.loads((FIXTURES / "expected/qwen3-vl-one-picture.json").read_text())
    messages = about(FIXTURES / case["pictures"][0], case["prompt"])
    with serve("--model", FIXTURES / "qwen3-vl") as client:
        completion = client.chat.completions.create(
            model="any", messages=messages, max_completion_tokens=len(case["tokens"]), logprobs=True, top_logprobs=2
        )
    choice = openai.types.chat.ChatCompletion.model_validate(completion.to_dict()).choices[0]
    assert choice.message.content == case["text"]
    assert [len(entry.top_logprobs) for entry in choice.logprobs.content] == [2] * len(case["tokens"])


class Box(BaseModel):
    x: Annotated[int, Field(ge=0, le=1000)]
    y: Annotated[int, Field(ge=-50, lt=50)]


class Finding(BaseModel):
    sure: bool
    box: Box | None


# Each is bounded, since a small model can go on with a recursive or an open one until its tokens run out.
ANSWERS = {
    "choice": Literal["left", "right", 'é "q"', 3],
    "integer": Annotated[int, Field(ge=17, le=4321, multiple_of=7)],
    "text": Annotated[str, Field(min_length=2, max_length=12)],
    "pattern": Annotated[str, Field(pattern=r"^[A-Z]{2}-[0-9]{3}$")],
    "identifier": UUID,
    "list": Annotated[list[bool], Field(min_length=1, max_length=5)],
    "nested": Annotated[list[Box], Field(max_length=2)],
    "union": Box | bool | None,
    "tuple": tuple[Literal["a", "b"], Box],
    "references": Finding,
}


def test_a_thousand_sampled_replies_parse_under_ten_schemas() -> None:
    """SPECFLOW_CHAT_MODEL names another model than the random one."""
    schemas = [create_model(name, answer=(kind, ...)) for name, kind in ANSWERS.items()]
    with serve("--model", os.environ.get("SPECFLOW_CHAT_MODEL", FIXTURES / "qwen3"), "--max-num-seqs", "16") as client:

        def parse(seed: int) -> BaseModel:
            messages = [{"role": "user", "content": "Answer in JSON."}]
            reply = client.chat.completions.parse(
                model="any", messages=messages, response_format=schemas[seed % 10], temperature=1, seed=seed
            )
            return reply.choices[0].message.parsed

        with ThreadPoolExecutor(16) as threads:
            parsed = list(threads.map(parse, range(1000)))
        with pytest.raises(openai.LengthFinishReasonError):
            client.chat.completions.parse(model="any", messages=LEVEL, response_format=Box, max_tokens=2)
    assert [type(each) for each in parsed] == schemas * 100
    assert len(set(map(repr, parsed))) > 300


def test_edits() -> None:
    picture = FIXTURES / "pictures/tall.png"
    with serve("--model", FIXTURES / "edit", "--no-resize") as client:
        for image in [picture, [picture, picture]]:
            result = client.images.edit(
                image=image, prompt="Paint it red.", size="64x32", output_format="webp", extra_body={"steps": 2}
            )
            edited = Image.open(io.BytesIO(base64.b64decode(result.data[0].b64_json)))
            assert (edited.format, edited.size, result.specflow["settings"]["steps"]) == ("WEBP", (64, 32), 2)
        seeds = client.images.edit(image=picture, prompt="Paint it red.", n=2, extra_body={"steps": 1}).data
        assert len({each.b64_json for each in seeds}) == 2
        with pytest.raises(openai.BadRequestError, match="mask"):
            client.images.edit(image=picture, mask=picture, prompt="Paint it red.")
