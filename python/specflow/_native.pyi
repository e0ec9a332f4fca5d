from pathlib import Path

class Error(Exception): ...

class Call:
    def wait(self, seconds: float) -> tuple[str, list[tuple[int, int, bytes]]] | None: ...

class Engine:
    places: int
    def __init__(self, flags: list[str]) -> None: ...
    def solve(
        self,
        source: str | bytes | Path,
        prompt: str | None,
        settings: str,
        forced: tuple[list[str], dict[int, bytes | Path]],
    ) -> Call: ...
    def chat(
        self, prompt: str, pictures: list[bytes | Path], sampling: str, seed: int | None, stop: list[str]
    ) -> Call: ...
    def edit(
        self,
        prompt: str,
        pictures: list[bytes | Path],
        settings: str,
        size: tuple[int | None, int | None],
        latents: tuple[list[int], list[float]] | None,
    ) -> Call: ...

def film_strip(frames: list[tuple[bytes | Path, str]]) -> tuple[int, int, bytes]: ...
def main(words: list[str]) -> int: ...
