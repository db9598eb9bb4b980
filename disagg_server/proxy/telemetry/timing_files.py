"""`perf_metrics_output_dir`: a line of JSON for each request."""

from collections.abc import Sequence

from disagg_server.proxy.telemetry.line_writer import LineWriter, check_folder, process_name


def timing_file(folder: str) -> LineWriter:
    name = f"perf_metrics-disagg-{process_name()}.jsonl"
    path = check_folder("perf_metrics_output_dir", folder) / name

    def append(lines: Sequence[bytes]) -> None:
        with path.open("ab") as file:
            file.write(b"".join(lines))

    return LineWriter("Timings", path, append)
