"""The published chat templates that TRL ships, in the server and in transformers."""

import shutil
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
import transformers
from engine import FIXTURES
from test_openai_client import serve

TEMPLATES = Path(find_spec("trl").origin).parent / "chat_templates"
NAMES = [
    "llama3",
    "llama3_1",
    "qwen2_5",
    "qwen2_5_vl",
    "qwen3",
    "qwen3_training",
    "qwen3_coder",
    "qwen3_vl",
    "deepseek_r1_distill",
]
CONVERSATIONS = [
    [("user", ' Is "a" < b & c? ')],
    [("system", "Be brief."), ("user", "Way?"), ("assistant", "<think>\nA wall.\n</think>\n\nUp."), ("user", "Then?")],
    [("system", "Be brief."), ("system", "Be kind."), ("user", "Way?")],
]


@pytest.fixture(scope="module")
def model() -> torch.nn.Module:
    return transformers.AutoModelForCausalLM.from_pretrained(FIXTURES / "qwen3", dtype=torch.float32)


@pytest.mark.parametrize("name", NAMES)
def test_a_prompt_has_the_tokens_that_transformers_gives_it(name: str, model: torch.nn.Module, tmp_path: Path) -> None:
    """Any other token in the prompt would move a random model's probabilities."""
    shutil.copytree(FIXTURES / "qwen3", tmp_path, dirs_exist_ok=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path, bos_token="<|endoftext|>")
    tokenizer.chat_template = (TEMPLATES / f"{name}.jinja").read_text()
    tokenizer.save_pretrained(tmp_path)
    with serve("--model", tmp_path, "--max-model-len", "4096") as client, torch.no_grad():
        for conversation in CONVERSATIONS:
            messages = [{"role": role, "content": text} for role, text in conversation]
            ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True)["input_ids"]
            expected = model(torch.tensor([ids])).logits[0, -1].log_softmax(0).topk(5).values.tolist()
            reply = client.chat.completions.create(
                model="m", messages=messages, max_tokens=1, logprobs=True, top_logprobs=5
            )
            assert reply.usage.prompt_tokens == len(ids)
            found = [token.logprob for token in reply.choices[0].logprobs.content[0].top_logprobs]
            assert found == pytest.approx(expected, abs=1e-4)
