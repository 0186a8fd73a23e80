import subprocess
import sys

SIGNAL_FOR_ANOTHER_THREAD = """
import signal, sys, threading, time
from gpufrac.daemon import stop_on_signals

def take_the_signal():
    while sys._current_frames()[threading.main_thread().ident].f_code.co_name != "wait":
        time.sleep(0.01)
    time.sleep(0.1)
    signal.pthread_kill(threading.get_ident(), signal.SIGTERM)

stop = stop_on_signals()
threading.Thread(target=take_the_signal).start()
stop.wait()
"""


def test_a_signal_that_the_kernel_gives_to_another_thread_stops_the_process():
    assert subprocess.run([sys.executable, "-c", SIGNAL_FOR_ANOTHER_THREAD], timeout=60).returncode == 0
