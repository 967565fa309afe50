"""Whole processes: exit, fork, and a moment of the soak."""

from support import run_python, run_script

import cudamem as cm


def test_exit_with_everything_alive_and_running_is_silent():
    at_once = 2 if cm.testing.is_simulated() else 13  # on a GPU, each takes a second to start
    script = f"from support.faults import processes; processes.exit_many_times(50, {at_once})"
    assert run_script(script, timeout=240).count("leaving") == 50


def test_a_forked_child_can_use_the_gpu_only_if_the_parent_has_not():
    assert (
        run_script("from support.faults import processes; processes.fork_with_everything()") == ""
    )


def test_a_moment_of_the_soak():
    done = run_python("-m", "support.soak", "--seconds", 1, "--largest", "20MiB")
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.endswith("passed\n")
