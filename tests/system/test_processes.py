"""Whole processes: exit, fork, and a moment of the soak."""

from support import run_python, run_script

import cudamem as cm


def test_exit_with_everything_alive_and_running_is_silent():
    at_once = 2 if cm.testing.is_simulated() else 4
    script = f"from support.faults import processes; processes.exit_many_times(50, {at_once})"
    # With the suite's number of hardware queues, the contexts would wait for each other's.
    output = run_script(script, timeout=240, CUDA_DEVICE_MAX_CONNECTIONS=None)
    assert output.count("leaving") == 50


def test_a_forked_child_can_use_the_gpu_only_if_the_parent_has_not():
    assert (
        run_script("from support.faults import processes; processes.fork_with_everything()") == ""
    )


def test_a_moment_of_the_soak():
    done = run_python("-m", "support.soak", "--seconds", 1, "--largest", "20MiB")
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.endswith("passed\n")


def test_what_outlives_cudamems_own_modules_at_exit_goes_quietly():
    run_script("""
        import sys
        from support.kernels import empty_kernel
        stream, buf = cm.Stream(), cm.DeviceBuffer.unpooled(8)
        with cm.Graph.capture(stream) as graph:
            buf.zero(stream)
        pin = cm.PinnedHostBuffer(8, write_combined=True)
        sys.kept = [empty_kernel(), graph, cm.ManagedBuffer(8), pin, list(sys.modules.values())]
    """)
