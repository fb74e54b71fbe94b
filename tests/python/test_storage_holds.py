"""Memory that PyTorch or NumPy would free in place, or that a forked child would write to."""

import ctypes
import os
import signal
import weakref

import numpy as np
import pytest
import torch
from harness import wait_until
from scripts import run_script

import shardwire as sw

# Above the C library's largest threshold, so that freeing usually unmaps it and an access faults.
SIZE = 9 << 20

FREES = {
    "resize_": lambda t: t.resize_(2 * SIZE),
    "storage": lambda t: t.untyped_storage().resize_(0),
    "share_memory_": lambda t: t.share_memory_(),
    "set_": lambda t: t.set_(t.untyped_storage(), 0, (2 * SIZE,), (1,)),
    "out": lambda t: torch.zeros(2 * SIZE, out=t.resize_(0)),
}
each_free = pytest.mark.parametrize("free", FREES.values(), ids=FREES)


def holds(address, value):
    """Whether a tensor of this value, which is not 0, is still allocated there.

    That the address is mapped says nothing: the C library keeps freed parts of its heap, and maps
    other things in the place of the rest. After a trim, freed pages are unmapped or hold zeros.
    """
    ctypes.CDLL(None).malloc_trim(0)
    with open("/proc/self/mem", "rb", buffering=0) as memory:
        try:
            found = os.pread(memory.fileno(), 4096, address + 2 * SIZE)
        except OSError:
            return False
    return found == np.full(1024, value, np.float32).tobytes()


class Peer(sw.Actor):
    @sw.endpoint
    def values(self, handle):
        out = np.zeros(handle.shape, handle.dtype)
        handle.read_into(out).get()
        return {float(out.min()), float(out.max())}

    @sw.endpoint
    def open(self, value):
        self.tensor = np.full(SIZE, value, np.float32)
        self.buffer = sw.Buffer(self.tensor, writable=True)
        return self.buffer.handle, os.getpid()


@pytest.fixture(scope="module")
def peer(environment):
    with sw.spawn_procs({"r": 1}) as procs:
        yield procs.spawn("peer", Peer)


@each_free
def test_a_buffer_keeps_what_pytorch_frees_until_the_drop(peer, free):
    tensor = torch.ones(SIZE)
    address = tensor.data_ptr()
    buffer = sw.Buffer(tensor)
    free(tensor)
    assert tensor.data_ptr() != address and holds(address, 1)
    assert peer.values.call_one(buffer.handle).get() == {1}
    buffer.drop()
    wait_until(lambda: not holds(address, 1))


def test_the_last_of_several_buffers_frees_it(peer):
    tensor = torch.ones(SIZE)
    first, second = sw.Buffer(tensor), sw.Buffer(tensor[5:])
    first.drop()
    tensor.untyped_storage().resize_(0)
    assert peer.values.call_one(second.handle).get() == {1}


def test_after_a_drop_storage_is_as_it_was():
    tensor = torch.ones(SIZE)
    address = tensor.data_ptr()
    sw.Buffer(tensor).drop()
    tensor.untyped_storage().resize_(0)
    wait_until(lambda: not holds(address, 1))
    array = np.ones(10, np.float32)
    watched = weakref.ref(array)
    sw.Buffer(torch.from_numpy(array)).drop()
    del array
    wait_until(lambda: watched() is None)


def test_shared_storage_stays_shared_and_is_not_resized_until_the_drop(peer):
    tensor = torch.ones(1000).share_memory_()
    address = tensor.data_ptr()
    buffers = [sw.Buffer(tensor), sw.Buffer(tensor)]
    for buffer in buffers:
        assert tensor.is_shared() and tensor.share_memory_().data_ptr() == address
        with pytest.raises(RuntimeError, match="not resizable"):
            tensor.untyped_storage().resize_(0)
        assert peer.values.call_one(buffer.handle).get() == {1}
        buffer.drop()
    assert tensor.untyped_storage().resize_(0).nbytes() == 0


@pytest.mark.parametrize("part", [lambda a: a, lambda a: a[3:], memoryview])
def test_numpy_does_not_resize_an_array_until_the_drop(part):
    array = np.ones(1000, np.float32)
    with sw.Buffer(part(array)), pytest.raises(ValueError, match="cannot resize"):
        array.resize(SIZE, refcheck=False)
    array.resize(SIZE, refcheck=False)
    assert array[:1000].min() == 1


@each_free
def test_a_write_whose_future_was_dropped_keeps_its_source(peer, free):
    handle, pid = peer.open.call_one(0).get()
    tensor = torch.ones(SIZE)
    address = tensor.data_ptr()
    os.kill(pid, signal.SIGSTOP)  # A first write waits for its owner.
    try:
        handle.write_from(tensor)
        free(tensor)
    finally:
        os.kill(pid, signal.SIGCONT)
    wait_until(lambda: peer.values.call_one(handle).get() == {1})
    wait_until(lambda: not holds(address, 1))


def test_a_read_keeps_its_destination(environment):
    with sw.spawn_procs({"r": 1}) as procs:
        handle, pid = procs.spawn("peer", Peer).open.call_one(3).get()
        tensor = torch.zeros(SIZE)
        address = tensor.data_ptr()
        os.kill(pid, signal.SIGSTOP)  # So does a first read from a process.
        try:
            pending = handle.read_into(tensor)
            tensor.untyped_storage().resize_(0)
            bystander = torch.ones(SIZE)
        finally:
            os.kill(pid, signal.SIGCONT)
        pending.get()
        assert bystander.max() == 1 and not holds(address, 3)


@pytest.mark.parametrize("size", [4, SIZE])
def test_a_read_raises_the_version_as_copy_does(peer, size):
    handle = peer.open.call_one(2).get()[0][:size]
    weight = torch.nn.Parameter(torch.ones(size))
    for _ in range(2):  # A small one is then done at once.
        loss = (weight * weight).sum()
        handle.read_into(weight).get()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
    before = weight._version
    handle.write_from(weight).get()
    assert weight._version == before
    with torch.inference_mode():
        unversioned = torch.zeros(size)
    handle.read_into(unversioned).get()
    assert unversioned.min() == 2


def test_a_forked_child_reads_shareable_memory_and_keeps_its_writes_to_itself():
    run_script("""
        tensors = [sw.empty(size, "uint8") for size in (1000, 20 << 20)]
        for one in tensors:
            one[:] = 9
        for depth in (1, 2):
            if os.fork() != 0:
                assert os.wait()[1] == 0
                assert all(one.min() == one.max() == 8 + depth for one in tensors)
                sys.exit(0)
            assert all(one.min() == one.max() == 8 + depth for one in tensors)
            for one in tensors:
                one += 1
            out = np.zeros(1000, "uint8")
            with sw.Buffer(tensors[0]) as buffer:
                buffer.handle.read_into(out).get()
            assert out.min() == 9 + depth
    """)


def test_data_loader_workers_read_shareable_tensors():
    rows = sw.empty((8, 4), torch.float32)
    rows.copy_(torch.arange(32).reshape(8, 4))
    data = torch.utils.data.TensorDataset(rows)
    with sw.Buffer(rows):
        loader = torch.utils.data.DataLoader(data, batch_size=4, num_workers=1)
        assert torch.equal(torch.cat([batch for (batch,) in loader]), rows)
