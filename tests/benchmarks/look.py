"""The cost of grading, against the main job."""

import os

_GRADE = ("--gamma", 1.1, "--contrast", 3, "--saturation", 1.2, "--white-balance", "1.05,1,0.95")


def measure_cpu_seconds(bench, command):
    """Return the measurement and the CPU time, which other load on the machine affects less than the wall time."""
    before = os.times()
    (measurement,) = bench.measure_commands(command, repeats=1)
    after = os.times()
    return (
        after.children_user + after.children_system - before.children_user - before.children_system,
        measurement,
    )


def bench_look(bench):
    source = bench.create_mosaic()
    jobs = {
        "the main job": (),
        "the same with all five look flags": ("--exposure", 0.5, *_GRADE),
        "the same with `--exposure auto`": ("--exposure", "auto", *_GRADE),
    }
    rounds = [
        [measure_cpu_seconds(bench, bench.build_run_command(source, *options)) for options in jobs.values()]
        for _ in range(bench.repeats)
    ]
    best_runs = [min(runs) for runs in zip(*rounds, strict=True)]
    for job, (seconds, measurement) in zip(jobs, best_runs, strict=True):
        bench.print_row(
            job, measurement, f"{seconds / best_runs[0][0]:.2f} of its CPU time ({best_runs[0][0]:.1f} s)"
        )
