"""The table and the HTML report of `nndvs profile`."""

from pathlib import Path

from nndvs.profiling.phones import STAGES
from nndvs.profiling.profile import FRAME_RATES, Profile, Profiles
from nndvs.reporting.page import Plot, write_page
from nndvs.reporting.table import MISSING, Table, format_number


def build_profile_table(profiles: Profiles) -> Table:
    """Return a table with one row for each of `profiles.results`."""
    stages = [*_list_stages(profiles), "frame"]
    columns = [
        "Bundle",
        "",
        *(f"{stage.capitalize()}\nms" for stage in stages),
        *(f"{fps} fps\nbudget" for fps in FRAME_RATES),
        *("Load\nms", "First\nms", "Peak\nMB", "Size\nkB", "MACs\nM"),
    ]
    rows = [_format_row(result, stages) for result in profiles.results]
    return Table(f"Latency on {profiles.hardware}", columns, rows, 2, _build_notes(profiles))


def _build_notes(profiles: Profiles) -> list[str]:
    providers = "; ".join(f"{format}: {', '.join(names) or 'none'}" for format, names in profiles.providers.items())
    notes = [
        f"Threads: {profiles.threads}. {profiles.frames} YUV frames for each row, interleaved, after "
        f"{profiles.warm_up_frames} warm-up frames. A budget is the frame's p95 over the frame interval.",
        "Load time, first frame and peak memory are measured in a new Python process.",
        f"Providers on this machine, for --provider: {providers}. `nndvs backends` lists the names for --backend.",
    ]
    if any(result.emulated for result in profiles.results):
        notes.append("An emulator's run time is not a latency. Profile an emulated backend on its real hardware.")
    if any(result.backend and result.latency and result.peak_memory_bytes is None for result in profiles.results):
        notes.append(
            "A backend with no peak memory runs in worker processes. Its times include starting them and copying "
            "tensors through a pipe."
        )
    if "regressor" in _list_stages(profiles):
        notes.append("The RGB regressor's times are those of one pass, and its MACs those of a 640x360 frame.")
    if any(result.macs is None for result in profiles.results):
        notes.append("Counting a format's MACs needs its extra: onnx, litert or coreml.")
    return notes


def _list_stages(profiles: Profiles) -> list[str]:
    stages = dict.fromkeys(stage for result in profiles.results for stage in result.latency if stage != "frame")
    return list(stages or STAGES)


def _format_row(result: Profile, stages: list[str]) -> list[str]:
    frame_size = ", {}x{}".format(*result.frame_size) if result.frame_size else ""
    label_lines = [result.bundle, f"{result.format} {result.precision}{frame_size}", result.ran_on]
    if result.phone:
        label_lines += [f"on {result.phone}", f"golden vectors {'passed' if result.golden_passed else 'FAILED'}"]
    latency_cells = [
        "\n".join(map(format_number, (latency.p50_ms, latency.p95_ms, latency.p99_ms))) if latency else MISSING
        for latency in map(result.latency.get, stages)
    ]
    budget_cells = [f"{result.budget_share[fps]:.0%}" if result.latency else MISSING for fps in FRAME_RATES]
    return [
        "\n".join(label_lines),
        "p50\np95\np99" if result.latency else "",
        *latency_cells,
        *budget_cells,
        format_number(result.load_ms, 0),
        format_number(result.first_frame_ms, 1),
        format_number(result.peak_memory_bytes and result.peak_memory_bytes / 1e6, 0),
        format_number(result.size_bytes / 1e3, 0),
        format_number(result.macs and result.macs / 1e6, 1),
    ]


def build_latency_sections(profiles: Profiles) -> list[Table | Plot]:
    """Return the table and, if anything was timed, a plot of the median latency by stage."""
    from nndvs.reporting.plots import plot_stacked_bars

    stages = _list_stages(profiles)
    bars: dict[str, dict[str, float]] = {
        f"{result.bundle}\n{result.phone or result.ran_on}": {
            stage: result.latency[stage].p50_ms if stage in result.latency else 0 for stage in stages
        }
        for result in profiles.results
        if result.latency
    }
    sections: list[Table | Plot] = [build_profile_table(profiles)]
    if bars:
        sections.append(plot_stacked_bars("Latency by stage", "Median, ms", bars))
    return sections


def write_profile_report(path: Path, profiles: Profiles) -> None:
    """Write `profiles` to `path` as one self-contained HTML file."""
    write_page(path, "nndvs profile", [], build_latency_sections(profiles))
