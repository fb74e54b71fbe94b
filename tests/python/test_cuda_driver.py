"""What only a real CUDA driver can show: its sleep mode, and where it waits for a busy GPU."""

import contextlib

import pytest
import torch
from test_cuda import Peer, numbers, pytestmark  # noqa: F401

import shardwire as sw

SIZE = 1 << 30


def call_driver(name, *arguments):
    from cuda.bindings import driver

    status, *results = getattr(driver, name)(*arguments)
    assert status == driver.CUresult.CUDA_SUCCESS, name
    return results[0] if results else None


class Sleeper:
    """Memory whose pages come and go under a live tensor, as in an engine's sleep mode."""

    def __init__(self):
        torch.zeros(1, device="cuda")
        self.address = int(call_driver("cuMemAddressReserve", SIZE, 0, 0, 0))
        self.__cuda_array_interface__ = {
            "shape": (SIZE // 4,),
            "typestr": "<i4",
            "data": (self.address, False),
            "version": 2,
        }
        self.wake()
        self.tensor = torch.as_tensor(self, device="cuda")

    def wake(self):
        from cuda.bindings import driver

        wish, access = driver.CUmemAllocationProp(), driver.CUmemAccessDesc()
        wish.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        wish.requestedHandleTypes = 1  # A POSIX descriptor.
        for place in wish.location, access.location:
            place.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        pages = call_driver("cuMemCreate", SIZE, wish, 0)
        call_driver("cuMemMap", self.address, SIZE, 0, pages, 0)
        call_driver("cuMemRelease", pages)
        call_driver("cuMemSetAccess", self.address, SIZE, [access], 1)

    def sleep(self):
        torch.cuda.synchronize()
        call_driver("cuMemUnmap", self.address, SIZE)

    def block_id(self):
        from cuda.bindings import driver

        name = driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_MEMORY_BLOCK_ID
        return int(call_driver("cuPointerGetAttribute", name, self.address))


@contextlib.contextmanager
def new_peer():
    with sw.spawn_procs({"n": 1}) as procs:
        mesh = procs.spawn("peer", Peer)
        yield lambda *call: mesh.run.call_one(*call).get()


def test_new_pages_at_an_old_address_have_a_new_block_id():
    memory = Sleeper()
    seen = {memory.block_id()}
    for _ in range(5):
        memory.sleep()
        memory.wake()
        seen.add(memory.block_id())
    memory.sleep()
    assert len(seen) == 6


def test_both_sides_sleep_and_wake_between_versions():
    def start(peer):
        peer.memory = Sleeper()
        peer.publisher = sw.Publisher({"w": peer.memory.tensor}, snapshot=False)
        return peer.publisher.handle

    def publish(peer, version):
        peer.publisher.retract()
        before = torch.cuda.mem_get_info()[0]
        peer.memory.sleep()
        freed = torch.cuda.mem_get_info()[0] - before
        peer.memory.wake()
        peer.memory.tensor.fill_(version)
        peer.publisher.publish(version)
        return freed

    own = Sleeper()
    with new_peer() as there, sw.Subscriber([there(start)], {"w": own.tensor}) as subscriber:
        for version in range(1, 5):
            assert there(publish, version) >= SIZE
            assert subscriber.pull().get() == version
            assert own.tensor.unique().tolist() == [version]
            own.sleep()
            own.wake()
            own.tensor.zero_()
            assert subscriber.pull().get() == version
            assert own.tensor.unique().tolist() == [version]
    own.sleep()


def first_cast(_):
    source, live = torch.ones(1000, device="cuda"), numbers(1000).bfloat16()
    publisher = sw.Publisher({"w": source}, snapshot=False)
    subscriber = sw.Subscriber([publisher.handle], {"w": live})
    return lambda: (publisher.publish(1), subscriber.pull().get())


def first_strided_read(handle):
    out = numbers(500)
    sw.Buffer(out).drop()
    return lambda: handle[::2].read_into(out).get()


def first_read_to_the_host(handle):
    return lambda: handle.read_into(numbers(1000, device="cpu")).get()


def first_staged_read(_):
    buffer, out = sw.Buffer(numbers(1000, device="cpu")), numbers(1000)
    sw.Buffer(out).drop()
    return lambda: buffer.handle.read_into(out).get()


def messages(_):
    procs = sw.spawn_procs({"n": 1})
    mesh, tensor = procs.spawn("peer", Peer), numbers(1000)

    def send():
        return [mesh.run.call_one(lambda _, one: one + 1, tensor).get() for _ in range(3)], procs

    send()
    return send


@pytest.mark.parametrize(
    "prepare", [first_cast, first_strided_read, first_read_to_the_host, first_staged_read, messages]
)
def test_no_operation_waits_for_a_kernel_on_another_stream(prepare):
    def ends_first(peer, prepare, handle):
        operation = prepare(handle)
        sw.warm_up_gpu().get()
        torch.cuda._sleep(1)
        torch.cuda.synchronize()
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            torch.cuda._sleep(10**10)  # About 5 s.
        operation()
        return not stream.query()

    with sw.Buffer(numbers(1000)) as buffer, new_peer() as there:
        assert there(ends_first, prepare, buffer.handle)
