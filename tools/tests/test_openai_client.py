"""`specflow serve` under the official `openai` client."""

import base64
import io
import json
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import openai
import pytest
from engine import BINARY, FIXTURES, GOLDEN
from PIL import Image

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


def test_edits() -> None:
    picture = FIXTURES / "pictures/tall.png"
    with serve("--model", FIXTURES / "edit", "--no-resize") as client:
        for image in [picture, [picture, picture]]:
            result = client.images.edit(
                image=image, prompt="Paint it red.", size="64x32", output_format="webp", extra_body={"steps": 2}
            )
            edited = Image.open(io.BytesIO(base64.b64decode(result.data[0].b64_json)))
            assert (edited.format, edited.size, result.specflow["settings"]["steps"]) == ("WEBP", (64, 32), 2)
        with pytest.raises(openai.BadRequestError, match="mask"):
            client.images.edit(image=picture, mask=picture, prompt="Paint it red.")
