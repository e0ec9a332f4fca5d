"""Writes the golden episodes of tests/golden again, with stock diffusers and transformers in f32."""

import argparse
from pathlib import Path

import torch
from safetensors.torch import save_file

from .episode import Model, plan_of
from .files import NANO, REPOSITORY, read_json, write_json
from .pictures import read_picture
from .stock import Runtime, set_up


@torch.inference_mode()
def record(model: Model, episode: Path) -> None:
    """The picture and the query stay as they are."""
    query = read_json(episode)["query"]
    hops = list(model.hops(read_picture(episode.with_suffix(".png")), query))
    tensors = {f"workspace.{number}": hop.workspace.contiguous() for number, hop in enumerate(hops)}
    tensors |= {f"logits.{number}": hop.thought.logits.contiguous() for number, hop in enumerate(hops)}
    save_file(tensors, episode.with_suffix(".safetensors"))
    thoughts = [hop.thought.text for hop in hops]
    write_json(episode, {"query": query, "thoughts": thoughts, "plan": plan_of(thoughts)})


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    set_up()
    model = Model.load(Runtime(), NANO)
    for episode in sorted((REPOSITORY / "tests" / "golden").glob("*.json")):
        record(model, episode)


if __name__ == "__main__":
    main()
