"""Objects in other processes, whose methods a test calls."""

import importlib
import multiprocessing
import pickle
import traceback
import warnings


def _serve(pipe, module, name, arguments):
    warnings.simplefilter("ignore")
    served = getattr(importlib.import_module(module), name)(*arguments)
    while True:
        method, arguments, options = pickle.loads(pipe.recv_bytes())
        try:
            answer = getattr(served, method)(*arguments, **options)
        except Exception as failure:
            traceback.print_exc(limit=-4)
            answer = failure
        pipe.send_bytes(pickle.dumps(answer))


class Processes:
    """One instance of a class for each tuple of arguments. A call goes to all, and gives a list."""

    def __init__(self, module, name, arguments):
        # They are forked from one process that has done the imports, which take seconds.
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload([module])
        self.pipes, self.processes = [], []
        for one in arguments:
            ours, theirs = context.Pipe()
            self.pipes.append(ours)
            self.processes.append(context.Process(target=_serve, args=(theirs, module, name, one)))
            self.processes[-1].start()
            theirs.close()

    def __getattr__(self, method):
        def call(*arguments, **options):
            for pipe in self.pipes:
                pipe.send_bytes(pickle.dumps((method, arguments, options)))
            answers = [
                pickle.loads(pipe.recv_bytes()) if pipe.poll(120) else self._give_up(method)
                for pipe in self.pipes
            ]
            for answer in answers:
                if isinstance(answer, Exception):
                    raise answer
            return answers

        return call

    def _give_up(self, method):
        """One has probably failed in a collective. The others end, so later calls fail at once."""
        self.__exit__()
        raise AssertionError(f"a process gave no answer to {method}; see the captured output")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes:
            process.kill()
            process.join()
