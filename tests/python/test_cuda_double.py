"""The package with GPU memory on the driver's double, which counts and checks its calls."""

import os
import textwrap

import pytest
from harness import BIN
from scripts import run_script

DOUBLE = BIN.parent / "tests" / "fake_cuda"
pytestmark = pytest.mark.skipif(not DOUBLE.exists(), reason="the build has no GPU support")

PRELUDE = """
import ctypes

def driver():
    return ctypes.CDLL("libcuda.so.1")

def count(what):
    return driver().fake_cuda_count(what.encode())

def current_gpu():
    "As the CUDA runtime has it, which takes GPU 0 on a thread with no context."
    context, gpu = ctypes.c_void_p(), ctypes.c_int()
    driver().cuCtxGetCurrent(ctypes.byref(context))
    if context:
        driver().cuCtxGetDevice(ctypes.byref(gpu))
    return gpu.value

def on_gpu(values, gpu=0):
    memory = sw._core.Tensor.allocate(str(values.dtype), list(values.shape), gpu).lend()
    with sw.Buffer(values) as source:
        source.handle.read_into(memory).get()
    return memory
"""


def run(text):
    path = os.pathsep.join([str(DOUBLE), *filter(None, [os.environ.get("LD_LIBRARY_PATH")])])
    run_script(PRELUDE + textwrap.dedent(text), LD_LIBRARY_PATH=path)


def test_no_call_of_the_driver_is_made_under_the_gil():
    run(
        """
        source, live = (on_gpu(np.arange(1000, dtype=np.int32)) for _ in range(2))
        with sw.Buffer(source, writable=True) as buffer:
            buffer.handle.read_into(live).get()
            buffer.handle.write_from(live).get()
        with sw.Publisher({"w": source}, snapshot=False) as publisher:
            publisher.publish(1)
            with sw.Subscriber([publisher.handle], {"w": live}) as subscriber:
                subscriber.stage().get()
                subscriber.commit()
                subscriber.pull().get()
                subscriber.verify().get()
                subscriber.invalidate()
        plan = {"t": sw.Sharding.table_wise(0)}
        with sw.Tables({"t": sw.Table(10, 4)}, plan, rank=0, device="cuda:1") as tables:
            tables.connect([tables.handle])
            tables.reshard(plan)
        assert count("cuEventRecord") > 0
        assert count("under_the_gil") == 0
        ctypes.PyDLL("libcuda.so.1").cuInit(0)
        assert count("under_the_gil") == 1
        """
    )


def test_a_hook_runs_on_the_gpu_of_its_weights():
    run(
        """
        values, seen = np.arange(1000, dtype=np.int32), []
        with sw.Publisher({"w": values}, snapshot=True) as publisher:
            publisher.publish(1)
            live = {"w": on_gpu(values, 1)}
            hook = lambda _: seen.append(current_gpu())
            sw.Subscriber([publisher.handle], live, hook=hook).pull().get()
        assert seen == [1] and current_gpu() == 0
        """
    )


def test_an_actor_runs_on_the_gpu_of_its_rank(tmp_path):
    """This machine has no GPU for the keeper to hand out, so the rank changes what it is told."""
    (tmp_path / "sitecustomize.py").write_text(
        textwrap.dedent(
            """
            from shardwire import _hosting

            class Order:
                def __init__(self, real):
                    self.real = real

                def __getattr__(self, name):
                    return getattr(self.real, name)

                def open(self):
                    order, pieces = self.real.open()
                    return order | {"device": 1}, pieces

            _hosting._Host = lambda order, real=_hosting._Host: real(Order(order))
            """
        )
    )
    run(
        f"""
        class Rank(sw.Actor):
            def __init__(self):
                self.at_first = current_gpu()

            @sw.endpoint
            def gpus(self):
                plan = {{"t": sw.Sharding.table_wise(0)}}
                with sw.Tables({{"t": sw.Table(10, 4)}}, plan, rank=0, device="cuda") as tables:
                    return self.at_first, current_gpu(), tables._gpu

        path = os.environ["PYTHONPATH"] + ":{tmp_path}"
        with sw.spawn_procs({{"n": 1}}, env={{"PYTHONPATH": path}}) as procs:
            assert procs.spawn("rank", Rank).gpus.call_one().get() == (1, 1, 1)
        """
    )


def test_pytorchs_allocator_is_not_scanned_unless_that_is_asked_for():
    """PyTorch cannot run on the double, so a tensor on the host claims to be on a GPU."""
    run(
        """
        import torch

        class OnGpu(torch.Tensor):
            is_cuda = True

        scans = []
        torch.cuda.memory._snapshot = lambda: scans.append(1) or {"segments": []}
        sw.Buffer(torch.ones(10).as_subclass(OnGpu)).drop()
        sw.Buffer(on_gpu(np.ones(10))).drop()
        assert not scans and sw.metrics()["transfers"]["scans"] == 0
        sw.set_scanner(sw.torch_segments)
        sw.Buffer(on_gpu(np.ones(10))).drop()
        assert scans
        """
    )


def test_warming_up_loads_the_kernels_once():
    run(
        """
        for _ in range(2):
            assert sw.warm_up_gpu(1).get() is None
            assert count("cuModuleLoadData") == 1
        try:
            sw.warm_up_gpu(5).get()
        except sw.ArgumentError as refusal:
            assert "no GPU 5" in str(refusal)
        else:
            raise AssertionError
        """
    )
