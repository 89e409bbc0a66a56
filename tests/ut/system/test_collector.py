"""Each case has a process of its own, since the collector's settings are the whole process's."""

import subprocess
import sys
import textwrap

PRELUDE = """
import gc, multiprocessing, weakref
from backend_plugin.system.collector import collecting_only_new_objects
from backend_plugin.system.collector import postpone_first_full_collection as postpone

multiprocessing.current_process().name = "EngineCore"

class Cycle:
    def __init__(self):
        self.itself = self
"""


def run(program):
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(program)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.split()


def test_a_process_of_the_users_is_left_alone():
    answers = run("""
        multiprocessing.current_process().name = "SpawnPoolWorker-1"
        usual = gc.get_threshold()
        postpone()
        print(gc.get_threshold() == usual, gc.callbacks)
    """)
    assert answers == ["True", "[]"]


def test_only_the_next_full_collection_is_postponed():
    answers = run("""
        usual = gc.get_threshold()
        postpone()
        postpone()
        gc.collect(1)
        print(gc.get_threshold()[:2] == usual[:2], gc.get_threshold()[2] > usual[2])
        gc.collect()
        print(gc.get_threshold() == usual)
    """)
    assert answers == ["True"] * 3


def test_a_programs_own_pace_and_callbacks_are_kept():
    answers = run("""
        postpone()
        gc.set_threshold(50_000, 20, 30)
        gc.callbacks.append(lambda phase, _, write=print: write(phase))
        gc.collect()
        gc.callbacks.pop()
        print(*gc.get_threshold())
    """)
    assert answers == ["start", "stop", "50000", "20", "30"]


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
