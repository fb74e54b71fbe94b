"""PyTorch's transport interface with the back end "shardwire", between two processes."""

import asyncio
import contextlib
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import pytest
import torch
from harness import wait_until
from manual import block
from processes import Processes
from torch.distributed import _transport as api
from transport_peer import connected_through

import shardwire as sw
from shardwire.integrations.torch_transport import RemoteBuffer

VALUES = [1.0, 2.0, 3.0, 4.0]


@pytest.fixture(params=["shm", "tcp"])
def peer(request):
    with Processes("transport_peer", "Peer", [(request.param,)]) as started:
        yield started


@pytest.fixture
def transport(peer):
    with api.new_transport("shardwire", "cpu") as made:
        assert not made.connected()
        assert made.connect(peer.open()[0]) == 0
        assert made.connected()
        yield made


def remote_of(peer, values=VALUES):
    return RemoteBuffer.deserialize(peer.register(values)[0])


@pytest.fixture
def remote(peer, transport):
    return remote_of(peer)


@pytest.fixture
def local():
    return torch.zeros(4)


@pytest.fixture
def memory(transport, local):
    return transport.register_memory(local)


# On shared memory a frozen owner holds up no transfer.
over_tcp = pytest.mark.parametrize("peer", ["tcp"], indirect=True)


@contextlib.contextmanager
def frozen(peer):
    (pid,) = peer.pid()
    os.kill(pid, signal.SIGSTOP)
    threads = list(Path(f"/proc/{pid}/task").glob("*/stat"))
    wait_until(lambda: all(one.read_text().rpartition(") ")[2][0] == "T" for one in threads))
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


def test_the_manuals_example():
    exec(block("python/shardwire/integrations/torch_transport.py", "new_transport"), names := {})
    assert names["out"].tolist() == [0, 1, 2, 3]


def test_a_read_that_was_done_at_once_can_be_waited_for(transport, local, memory, remote):
    for _ in range(50):  # Only reads on a channel that is in use end within the call.
        work = transport.read(memory.to_mutable_view(), remote, async_op=True)
        assert work.wait(timedelta(seconds=30))
    assert local.tolist() == VALUES


def test_the_objects_follow_pytorchs_protocols(memory, remote):
    assert "shardwire" in api.available_transports()
    assert isinstance(memory, api.Memory)
    assert isinstance(remote, api.RemoteBuffer)
    assert isinstance(memory.to_mutable_view()[1:], api.MutableMemoryView)
    assert isinstance(memory.to_view(), api.MemoryView)
    assert not isinstance(memory.to_view(), api.MutableMemoryView)


def test_byte_ranges_are_read_and_written(peer, transport, local, memory, remote):
    assert transport.read(memory.to_mutable_view(4, 8), remote) == 0
    assert local.tolist() == [0, 1, 2, 0]
    assert transport.read(memory.to_mutable_view()[4:][-4:], remote.slice(4)[4:99]) == 0
    assert local.tolist() == [0, 1, 2, 3]
    assert (
        transport.write(memory.to_view(length=8), RemoteBuffer.deserialize(remote[8:].serialize()))
        == 0
    )
    assert transport.write(memory.to_view(16), remote[16:]) == 0
    assert peer.values() == [[1, 2, 0, 1]]


@pytest.mark.parametrize(
    "tensor",
    [
        torch.zeros(2, 4, dtype=torch.bfloat16),
        torch.nn.Parameter(torch.zeros(())),
        torch.zeros(9, dtype=torch.int16)[3:7],
        torch.zeros(4)[1::4],
        torch.zeros(0, 3),
    ],
)
def test_any_contiguous_tensor_is_just_bytes(transport, remote, tensor):
    transport.read(transport.register_memory(tensor).to_mutable_view(), remote)
    expected = torch.tensor(VALUES).view(tensor.dtype)[: tensor.numel()]
    assert torch.equal(tensor.flatten(), expected)


def test_works_and_coroutines(peer, transport, local, memory, remote):
    async def run():
        halves = [
            transport.read(memory.to_mutable_view(at, 8), remote[at:], async_op=True)
            for at in (0, 8)
        ]
        await api.wait_all(halves)
        assert local.tolist() == VALUES
        for work in halves:
            assert isinstance(work, api.Work)
            assert work.wait() and work.is_completed() and work.is_success()
            assert work.get_future().wait() == []
        await transport.write_async(memory.to_view(12), remote)
        await transport.read_async(memory.to_mutable_view(), remote)
        await transport.close_async()

    asyncio.run(run())
    assert [local.tolist()] == peer.values() == [[4, 2, 3, 4]]
    assert not transport.connected()


def test_ranks_meet_through_a_store(peer, local, tmp_path):
    with ThreadPoolExecutor() as pool:
        met = pool.submit(peer.meet, tmp_path / "store")
        with connected_through(tmp_path / "store", rank=0) as transport:
            met.result()
            transport.read(transport.register_memory(local).to_mutable_view(), remote_of(peer))
    assert local.tolist() == VALUES


def test_each_of_several_peers_must_be_connected(transport, local, memory, remote):
    with Processes("transport_peer", "Peer", [()]) as other:
        (url,) = other.open()
        second = remote_of(other, [7, 8])
        with pytest.raises(ValueError, match="connect to it first"):
            transport.read(memory.to_mutable_view(8), second)
        assert transport.connect(url) == transport.connect(url) == 0
        transport.read(memory.to_mutable_view(), remote)
        transport.read(memory.to_mutable_view(8), second)
    assert local.tolist() == [1, 2, 7, 8]


@pytest.mark.parametrize("end", ["unregister", "close"])
def test_a_stale_descriptor_fails(peer, transport, local, memory, remote, end):
    transport.read(memory.to_mutable_view(), remote)
    getattr(peer, end)()
    if end == "close":
        transport.connect(peer.open()[0])
    fresh = remote_of(peer, values=None)  # The same tensor, at the same address.
    local.fill_(9)
    with pytest.raises(sw.StaleHandleError):
        transport.write(memory.to_view(), remote)
    work = transport.read(memory.to_mutable_view(), remote, async_op=True)
    with pytest.raises(sw.StaleHandleError):
        asyncio.run(api.wait_all([work]))
    assert work.is_completed() and not work.is_success()
    assert isinstance(work.exception(), sw.StaleHandleError)
    transport.read(memory.to_mutable_view(), fresh)
    assert local.tolist() == VALUES


def test_a_closed_endpoint_cannot_be_connected_to(peer, transport):
    (url,) = peer.open()
    peer.close()
    with pytest.raises(sw.StaleHandleError):
        transport.connect(url)


def test_a_dead_peer_fails_the_transfer(peer, transport, memory, remote):
    peer.__exit__()
    with pytest.raises((sw.PeerLostError, sw.StaleHandleError)):
        transport.read(memory.to_mutable_view(), remote)


def _close_early(transport, view, remote):
    work = transport.read(view, remote, async_op=True)
    try:
        transport.close(timeout=0.1)
    finally:
        assert work.is_completed()


TIMEOUTS = {
    "call": lambda transport, *buffers: transport.read(*buffers, timeout=0.1),
    "work": lambda transport, *buffers: transport.read(*buffers, async_op=True, timeout=0.1).wait(),
    "coroutine": lambda transport, *buffers: asyncio.run(
        transport.read_async(*buffers, timeout=0.1)
    ),
    "cancellation": lambda transport, *buffers: asyncio.run(
        asyncio.wait_for(transport.read_async(*buffers), 0.1)
    ),
    "close": _close_early,
}


@over_tcp
@pytest.mark.parametrize("kind", TIMEOUTS)
def test_no_byte_lands_after_a_timeout(peer, local, kind):
    with api.new_transport("shardwire") as transport, api.new_transport("shardwire") as later:
        (url,) = peer.open()
        remote = remote_of(peer)
        transport.connect(url)
        later.connect(url)
        view = transport.register_memory(local).to_mutable_view()
        with frozen(peer), pytest.raises(TimeoutError):
            TIMEOUTS[kind](transport, view, remote)
        # A transfer that had gone on would end before this one, which is queued behind it.
        later.read(later.register_memory(other := torch.zeros(4)).to_mutable_view(), remote)
    assert other.tolist() == VALUES
    assert local.tolist() == [0] * 4


@over_tcp
def test_a_work_can_be_waited_for_again(peer, transport, local, memory, remote):
    with frozen(peer):
        work = transport.read(memory.to_mutable_view(), remote, async_op=True)
        future = work.get_future()
        with pytest.raises(TimeoutError, match="still under way"):
            work.wait(timedelta(seconds=0.05))
        assert not work.is_completed() and work.exception() is None and not future.done()
        with pytest.raises(RuntimeError, match="wait for it first"):
            transport.unregister_memory(memory)
    transport.close()
    assert work.is_success() and future.wait() == []
    assert local.tolist() == VALUES


def test_registrations_of_one_tensor_end_together(transport, local, memory, remote):
    view = memory.to_mutable_view()
    transport.unregister_memory(transport.register_memory(local.view(2, 2)))
    again = transport.register_memory(local)
    transport.unregister_memory(memory)
    with pytest.raises(RuntimeError, match="no longer registered"):
        transport.read(view, remote)
    transport.read(again.to_mutable_view(), remote)
    assert local.tolist() == VALUES


def test_mistakes_are_refused(transport, local, memory, remote):
    view = memory.to_mutable_view()
    with api.new_transport("shardwire") as other:
        foreign = other.register_memory(torch.zeros(4))
    for kind, words, mistake in [
        (ValueError, "not within", lambda: transport.read(view, remote[4:])),
        (ValueError, "not within", lambda: memory.to_view(8, 9)),
        (ValueError, "not within", lambda: remote.slice(-1)),
        (ValueError, "step", lambda: view[::2]),
        (TypeError, "use a slice", lambda: remote[0]),
        (TypeError, "to_mutable_view", lambda: transport.read(memory.to_view(), remote)),
        (TypeError, "to_view", lambda: transport.write(local, remote)),
        (TypeError, "to_remote_buffer", lambda: transport.read(view, remote.serialize())),
        (TypeError, "not registered with this", lambda: transport.unregister_memory(foreign)),
        (ValueError, "contiguous", lambda: transport.register_memory(local[::2])),
        (ValueError, "on meta", lambda: transport.register_memory(local.to("meta"))),
        (ValueError, "timeout", lambda: transport.read(view, remote, timeout=-1)),
        (
            ValueError,
            "not a Shardwire descriptor",
            lambda: RemoteBuffer.deserialize(remote.serialize()[:-3]),
        ),
        (
            ValueError,
            "not a Shardwire descriptor",
            lambda: RemoteBuffer.deserialize(transport.bind()),
        ),
        (ValueError, "not the URL of a Shardwire", lambda: transport.connect(remote.serialize())),
        (
            NotImplementedError,
            "notifications",
            lambda: transport.read(view, remote, notification=b"x"),
        ),
        (NotImplementedError, "CUDA stream", lambda: transport.write_stream(view, remote)),
        (RuntimeError, "closed", other.bind),
        (RuntimeError, "no longer registered", foreign.to_remote_buffer),
    ]:
        with pytest.raises(kind, match=words):
            mistake()
    assert local.tolist() == [0] * 4
    local.resize_(1000)
    with pytest.raises(RuntimeError, match="resized"):
        transport.read(view, remote)
