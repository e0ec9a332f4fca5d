"""A run's JSON as the Markdown of docs/performance.md."""

from collections.abc import Iterator

from ..files import Json


def row(*cells: object) -> str:
    return "| " + " | ".join(map(str, cells)) + " |"


def figures(report: Json) -> Iterator[str]:
    """A row for each figure, and a column for each quantization."""
    medians: dict[str, dict[str, float]] = {}
    for step in report["steps"]:
        work, _, quantization = step["name"].rpartition(" ")
        for figure in step.get("result", {}).get("figures", []):
            medians.setdefault(f"`{work}`: {figure['name']}", {})[quantization] = figure["median"]
    columns = sorted({quantization for cells in medians.values() for quantization in cells})
    yield row("ms", *columns)
    yield row(*["---"] * (1 + len(columns)))
    for name, cells in medians.items():
        yield row(name, *(f"{cells[column]:.4g}" if column in cells else "" for column in columns))


def speed_ups(report: Json) -> Iterator[str]:
    """A row for each step that was timed against another command, and for each shape that has a retiled kernel."""
    for step in report["steps"]:
        result = step.get("result", {})
        if interval := result.get("speed_up_interval"):
            yield row(f"`{step['name']}`", f"{result['speed_up']:.3f}", f"{interval[0]:.3f} to {interval[1]:.3f}")
        for shape in result.get("shapes", []):
            times = {time["variant"]: time["microseconds"] for time in shape["times"]}
            if "retiled" in times:
                yield row(f"`{shape['problem']}`, retiled", f"{times['plain'] / times['retiled']:.3f}", "")


def lines(report: Json) -> Iterator[str]:
    machine = report["steps"][0].get("result", {})
    yield ", ".join(f"{name} {machine.get(name)}" for name in ("device_name", "driver", "nvcc", "commit")) + "\n"
    yield row("Step", "Outcome", "Seconds")
    yield row("---", "---", "---")
    for step in report["steps"]:
        busy = f"the GPU was {step['busy_share']:.0%} busy" if "busy_share" in step else None
        yield row(step["name"], "; ".join(filter(None, [step["status"], step["reason"], busy])), step["seconds"])
    if report["is_toy"] or "Emulated" in machine.get("device_name", ""):
        yield "\nThis was a rehearsal, so it has no figures."
        return
    yield ""
    yield from figures(report)
    if variants := list(speed_ups(report)):
        yield from ("", row("Variant", "Speed against the default", "95% interval"), row(*["---"] * 3), *variants)
    yield from ("\n" + step["stdout"] for step in report["steps"] if "peers" in step["name"] and "stdout" in step)
