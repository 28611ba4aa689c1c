"""Moves the embedded Ray's own processes off the first CPU while a version loads.

Only then: tied down, they cost a saturated server a twelfth of its calls.
"""

import os
from contextlib import suppress

import psutil

from deployments import ray_private
from deployments.environment import server_cpus
from serving import priority


class Housekeeping:
    def __init__(self) -> None:
        self._aside: bool | None = None  # A forerunner may have left them either way.

    def step_aside(self, aside: bool) -> None:
        """Blocks. Workers that the raylet starts meanwhile inherit its CPUs."""
        cpus = server_cpus()
        if not cpus or aside == self._aside:
            return
        raylet = psutil.Process(os.getppid())
        siblings = psutil.Process(raylet.ppid()).children()
        core = [each.pid for each in siblings if each.name() in ("raylet", "gcs_server")]
        for pid in os.getpid(), ray_private.controller_pid(), *core:
            with suppress(psutil.NoSuchProcess):
                priority.move_process(pid, priority.all_but_one(cpus) if aside else cpus)
        self._aside = aside
