"""Simulated processes whose threads stop at checkpoints, so that a test chooses the schedule."""

import threading

from atmem_sdk import RetryableItemError


class ProcessKilled(BaseException):
    """Raised at every checkpoint of a killed process, which can therefore write nothing more."""


class SteppedThread(threading.Thread):
    """Runs only during `advance`, from one checkpoint to the next."""

    def __init__(self, process, function):
        super().__init__(daemon=True)
        self.process, self._function, self.is_done, self._error = process, function, False, None
        self._resumed, self._paused = threading.Semaphore(0), threading.Semaphore(0)
        self.start()

    def run(self):
        self._resumed.acquire()
        try:
            self._function()
        except (ProcessKilled, TimeoutError, RetryableItemError):
            pass
        except BaseException as error:
            self._error = error
        self.is_done = True
        self._paused.release()

    def pause(self):
        if not self.process.is_killed:
            self._paused.release()
            self._resumed.acquire()
        if self.process.is_killed:
            raise ProcessKilled

    def advance(self, checkpoint_count):
        for _ in range(checkpoint_count):
            if not self.is_done:
                self._resumed.release()
                assert self._paused.acquire(timeout=60)
        if error := self._error:
            self._error = None
            raise error


def reach_checkpoint():
    if isinstance(thread := threading.current_thread(), SteppedThread):
        thread.pause()


def add_checkpoints(function):
    def call(*args, **kwargs):
        reach_checkpoint()
        result = function(*args, **kwargs)
        reach_checkpoint()
        return result

    return call


class SimulatedProcess:
    """A new run on a task, with a checkpoint before and after each of its writes."""

    def __init__(self, task):
        self.task, self.is_killed, self.threads = task.new_run(), False, []
        self.task.update = add_checkpoints(self.task.update)
        self.task.transact = add_checkpoints(self.task.transact)

    def start_thread(self, function):
        self.threads.append(SteppedThread(self, function))
        return self.threads[-1]

    def kill(self):
        self.is_killed = True
        for thread in self.threads:
            thread.advance(1)
