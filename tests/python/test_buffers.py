import array
import asyncio
import gc
import pickle
import weakref

import numpy as np
import pytest
import torch
from harness import wait_until

import shardwire as sw

DTYPES = [
    "bool",
    "uint8",
    "int8",
    "uint16",
    "int16",
    "uint32",
    "int32",
    "uint64",
    "int64",
    "float16",
    "bfloat16",
    "float32",
    "float64",
    "complex64",
    "float8_e4m3fn",
    "float8_e5m2",
    "float8_e4m3fnuz",
    "float8_e5m2fnuz",
    "float8_e8m0fnu",
    "float4_e2m1fn_x2",
]


class Peer(sw.Actor):
    @sw.endpoint
    def read(self, handle):
        out = np.empty(handle.shape, handle.dtype)
        report = handle.read_into(out).get()
        return out, report

    @sw.endpoint
    def write(self, handle, value):
        handle.write_from(np.full(handle.shape, value, handle.dtype)).get()


@pytest.fixture
def peer(procs, spawn):
    return spawn(Peer, on=procs.slice(dp=0, tp=0))


@pytest.mark.parametrize("name", DTYPES)
def test_every_dtype_moves_bit_for_bit_in_any_strides(name):
    dtype = getattr(torch, name)
    raw = torch.randint(2 if name == "bool" else 256, (6, 8 * dtype.itemsize), dtype=torch.uint8)
    out = torch.zeros(4, 3 * dtype.itemsize, dtype=torch.uint8)
    with sw.Buffer(raw.view(dtype)[::2]) as buffer:
        assert buffer.handle.dtype == name
        buffer.handle[:, 1::2].read_into(out.view(dtype).t()).get()
    expected = raw.view(6, 8, -1)[::2, 1::2].transpose(0, 1)
    assert torch.equal(out.view(4, 3, -1), expected)


@pytest.mark.parametrize(
    "index",
    [np.s_[1], np.s_[-1, ::2], np.s_[..., 3], np.s_[::-1, None, 1:3], np.s_[2:2], np.s_[1, 2, 3]]
    + [np.s_[9:, ::-3], np.s_[np.int64(1), ..., -2::-2], np.s_[()]],
    ids=str,
)
def test_handles_are_sliced_as_arrays_are(peer, index):
    whole = np.arange(120, dtype=np.int32).reshape(4, 5, 6)[:, ::-1]
    with sw.Buffer(whole) as buffer:
        out, _ = peer.read.call_one(buffer.handle[index]).get()
        turned, _ = peer.read.call_one(buffer.handle[index].T).get()
    assert out.shape == whole[index].shape and np.array_equal(out, whole[index])
    assert np.array_equal(turned, whole[index].T)


@pytest.mark.parametrize(
    "index, error",
    [(4, IndexError), ((0, 0, 0), IndexError), ((..., ...), IndexError), ([0, 1], TypeError)]
    + [(True, TypeError), (np.array([1]), TypeError), (slice(None, None, 0), ValueError)],
)
def test_bad_indices(index, error):
    with sw.Buffer(np.zeros((4, 4))) as buffer, pytest.raises(error):
        buffer.handle[index]


def test_nothing_is_copied(peer):
    parameter = torch.nn.Parameter(torch.zeros(3, 4))
    with sw.Buffer(parameter, writable=True) as buffer:
        peer.write.call_one(buffer.handle[1], 7).get()
        assert parameter.sum(1).tolist() == [0, 28, 0]
        parameter.data[0] = 1
        assert peer.read.call_one(buffer.handle[0]).get()[0].tolist() == [1] * 4


def test_the_buffer_protocol_and_odd_shapes():
    out = bytearray(3)
    with sw.Buffer(b"hello") as buffer:
        buffer.handle[::2].read_into(out).get()
    assert out == b"hlo"
    numbers = array.array("d", [0, 0])
    with sw.Buffer(torch.tensor([1.5, 2.5], dtype=torch.float64)) as buffer:
        buffer.handle.read_into(numbers).get()
    assert list(numbers) == [1.5, 2.5]
    scalar = torch.tensor(0.0)
    with sw.Buffer(np.array(2, np.float32)) as buffer:
        buffer.handle.read_into(scalar).get()
    assert scalar == 2
    with sw.Buffer(torch.empty(0, 3)) as buffer:
        assert buffer.handle.read_into(np.empty((0, 3), np.float32)).get()["useful_bytes"] == 0


def frozen_array():
    made = np.zeros(4, np.uint8)
    made.flags.writeable = False
    return made


@pytest.mark.parametrize(
    "make, words",
    [
        (frozen_array, "read-only"),
        (lambda: bytes(4), "read-only"),
        (lambda: torch.zeros(1, dtype=torch.uint8).expand(4), "overlap|share"),
    ],
)
def test_memory_that_is_refused_as_a_destination(make, words):
    with sw.Buffer(make()) as source, pytest.raises(ValueError, match=words):
        source.handle.read_into(make()).get()
    with pytest.raises(ValueError, match=words):
        sw.Buffer(make(), writable=True)
    with sw.Publisher({}, snapshot=True) as publisher, pytest.raises(ValueError, match=words):
        sw.Subscriber([publisher.handle], {"w": make()})


def shrunk(size):
    tensor = torch.zeros(8)[2:]
    tensor.untyped_storage().resize_(size)
    return tensor


@pytest.mark.parametrize(
    "make, words",
    [
        (lambda: [1, 2], "list is not a tensor"),
        (lambda: np.zeros(2, ">f4"), "byte order"),
        (lambda: np.array([None]), "convert it"),
        (lambda: np.zeros(2, np.complex128), "dtype that Shardwire does not support"),
        (lambda: torch.empty(2, device="meta"), "on meta"),
        (lambda: torch.eye(2).to_sparse(), "sparse"),
        (lambda: torch.ones(2, dtype=torch.complex64).conj(), "resolve_conj"),
        (lambda: shrunk(0), "freed"),
        (lambda: shrunk(28), "shrunk"),
    ],
)
def test_what_is_no_plain_tensor(make, words):
    with pytest.raises((TypeError, ValueError), match=words):
        sw.Buffer(make())


def test_errors_have_their_types():
    buffer = sw.Buffer(np.zeros(4), name="w")
    handle = pickle.loads(pickle.dumps(buffer.handle))
    assert handle == buffer.handle
    with pytest.raises(sw.AccessError):
        handle.write_from(np.ones(4)).get()
    with pytest.raises(ValueError, match=r"\[5\]"):
        handle.read_into(np.ones(5)).get()
    with pytest.raises(ValueError, match="seconds"):
        handle.read_into(np.ones(4), timeout=-1)
    with pytest.raises(TypeError, match=r"\.handle"):
        pickle.dumps(buffer)
    buffer.drop()
    with pytest.raises(sw.StaleHandleError) as caught:
        handle.read_into(np.ones(4)).get()
    assert pickle.loads(pickle.dumps(caught.value)).tensor == "w"


def test_a_buffer_keeps_its_tensor_until_it_is_dropped_or_collected():
    for end in [sw.Buffer.drop, lambda _: None]:
        tensor = np.ones(100)
        weak, buffer = weakref.ref(tensor), sw.Buffer(tensor)
        handle = buffer.handle
        del tensor
        gc.collect()
        assert weak() is not None
        end(buffer)
        del buffer
        wait_until(lambda weak=weak: weak() is None)
        with pytest.raises(sw.StaleHandleError):
            handle.read_into(np.empty(100)).get()


def test_a_buffer_keeps_the_storage_that_a_parameter_had():
    parameter, out = torch.nn.Parameter(torch.ones(1 << 20)), torch.zeros(1 << 20)
    with sw.Buffer(parameter) as buffer:
        parameter.data = torch.zeros(1)
        buffer.handle.read_into(out).get()
    assert out.min() == 1


@pytest.mark.parametrize(
    "dtype, kind",
    [(torch.float32, torch.Tensor), (np.int16, np.ndarray), ("float32", np.ndarray)]
    + [("bf16", torch.Tensor), (np.dtype(bool), np.ndarray), (torch.float8_e5m2, torch.Tensor)],
)
@pytest.mark.parametrize("shape", [(3, 2), (), (0, 4)])
def test_empty_gives_the_kind_of_its_dtype(dtype, kind, shape):
    made = sw.empty(shape, dtype)
    assert isinstance(made, kind) and tuple(made.shape) == shape
    with sw.Buffer(made, writable=True) as buffer:
        assert buffer.handle.shape == shape


def test_empty_is_memory_that_a_peer_maps(procs, peer):
    made = sw.empty(1 << 20, "int32")
    made[:] = 5
    with sw.Buffer(made) as buffer:
        out, report = peer.read.call_one(buffer.handle).get()
        with open(f"/proc/{procs.states()[0]['pid']}/maps") as maps, open("/proc/self/maps") as own:
            address = made.ctypes.data
            (inode,) = [
                line.split()[4]
                for line in own
                if address in range(*(int(end, 16) for end in line.split()[0].split("-")))
            ]
            assert any(line.split()[4] == inode != "0" for line in maps)
    assert out.min() == 5 and list(report["bytes_by_transport"]) == ["shm"]


def test_transfers_can_be_awaited():
    async def read_both(handle, out):
        await asyncio.gather(handle[0].read_into(out[1]), handle[1].read_into(out[0]))

    out = np.zeros((2, 1 << 18))
    with sw.Buffer(np.arange(2.0)[:, None] + out) as buffer:
        asyncio.run(read_both(buffer.handle, out))
    assert out.mean(1).tolist() == [1, 0]


def test_awaiting_a_read_that_is_done_lets_other_tasks_run():
    async def count_turns(pending):
        turns = []
        asyncio.get_running_loop().call_soon(turns.append, 1)
        await pending
        return len(turns)

    with sw.Buffer(np.ones(1)) as buffer:
        pending = buffer.handle.read_into(np.zeros(1))
        pending.get()
        assert asyncio.run(count_turns(pending)) == 1
