"""Each case has a process of its own, since the collector's settings are the whole process's."""

import subprocess
import sys
import textwrap

PRELUDE = """
import gc, weakref
from backend_plugin.system.collector import collecting_only_new_objects

class Cycle:
    def __init__(self):
        self.itself = self
"""


def run(program):
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(program)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.split()


def test_old_garbage_waits_for_the_end_of_loading_even_if_that_fails():
    answers = run("""
        gc.disable()
        old = weakref.ref(Cycle())
        try:
            with collecting_only_new_objects():
                new = weakref.ref(Cycle())
                gc.collect()
                print(old() is None, new() is None)
                raise OSError
        except OSError:
            gc.collect()
            print(old() is None)
    """)
    assert answers == ["False", "True", "True"]


def test_what_the_program_froze_stays_frozen():
    answers = run("""
        gc.disable()
        old = weakref.ref(Cycle())
        gc.freeze()
        with collecting_only_new_objects():
            pass
        gc.collect()
        print(old() is None)
    """)
    assert answers == ["False"]
