"""PyTorch's CUDA tensors, streams and allocator. These need a real GPU, and skip without one."""

import contextlib
import os

import pytest
import torch
from harness import wait_until
from test_tables import FIRST, SECOND, TABLES, contents
from torch import nn

import shardwire as sw

IS_REQUIRED = "gpu" in os.environ.get("SHARDWIRE_TEST_REQUIRE", "")
pytestmark = pytest.mark.skipif(
    not IS_REQUIRED and not torch.cuda.is_available(), reason="PyTorch sees no GPU"
)

ALLOCATORS = {
    "caching": ("backend:native", "ipc"),
    "expandable": ("expandable_segments:True", "ipc"),
    "pooled": ("backend:cudaMallocAsync", "staging"),
}


def numbers(count, seed=0, device="cuda"):
    return torch.arange(seed, seed + count, dtype=torch.int32, device=device)


def model(seed, dtype=torch.float32):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(300, 2000), nn.LayerNorm(2000), nn.Linear(2000, 7)).to(
        "cuda", dtype
    )


def assert_same(module, wanted):
    torch.testing.assert_close(module.state_dict(), wanted.state_dict(), rtol=0, atol=0)


def bytes_by(route):
    return sw.metrics()["transfers"]["gpu"]["bytes_by_route"].get(route, 0)


@contextlib.contextmanager
def filled_late(tensor, value):
    """Makes current a stream that fills the tensor in about a second."""
    tensor.clone().fill_(value)  # Loading a kernel may wait for the GPU.
    torch.cuda.synchronize()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        torch.cuda._sleep(2 * 10**9)
        tensor.fill_(value)
        assert not stream.query()
        yield
    stream.synchronize()


class Peer(sw.Actor):
    @sw.endpoint
    def run(self, work, *arguments):
        return work(self, *arguments)


def expose(peer, count, seed):
    peer.tensor = numbers(count, seed)
    peer.buffer = sw.Buffer(peer.tensor, writable=True)
    return peer.buffer.handle


@pytest.fixture(scope="module", params=ALLOCATORS)
def allocator(request):
    return ALLOCATORS[request.param]


@pytest.fixture(scope="module")
def peers(environment, allocator):
    with sw.spawn_procs({"n": 2}, env={"PYTORCH_CUDA_ALLOC_CONF": allocator[0]}) as procs:
        yield procs.spawn("peer", Peer)


@pytest.fixture
def there(peers):
    """Calls a function in another process."""
    return lambda *call: peers.slice(n=0).run.call_one(*call).get()


def test_slices_move_both_ways_by_the_allocators_route(there, allocator):
    count = 15 << 20  # Over three chunks of an expandable segment.
    handle, out, before = there(expose, count, 5), numbers(count), bytes_by(allocator[1])
    handle.read_into(out).get()
    assert torch.equal(out, numbers(count, 5))
    assert bytes_by(allocator[1]) - before >= out.nbytes
    handle[1::3].write_from(out[::3].neg()).get()
    out[1::3] = out[::3].neg()
    assert torch.equal(there(lambda peer: peer.tensor), out)
    for on_host in [numbers(count, device="cpu"), numbers(count, device="cpu").pin_memory()]:
        handle.read_into(on_host).get()
        assert torch.equal(on_host, out.cpu())


def test_an_emptied_cache_never_gives_old_bytes(there):
    def free(peer):
        peer.buffer.drop()
        del peer.tensor
        torch.cuda.empty_cache()

    for seed, count in enumerate([1 << 23, 1 << 23, 100, 3 << 23, 1 << 22, 100, 1 << 23] * 2):
        handle, out = there(expose, count, seed), numbers(count, 99)
        handle.read_into(out).get()
        assert torch.equal(out, numbers(count, seed))
        there(free)
        with pytest.raises(sw.StaleHandleError):
            handle.read_into(out).get()


def test_a_dropped_tensor_goes_back_to_the_allocator(there):
    def held(peer):
        return torch.cuda.memory_allocated()

    there(expose, 1 << 26, 0).read_into(numbers(1 << 26)).get()
    before = there(held)
    there(lambda peer: vars(peer).pop("buffer").drop() or delattr(peer, "tensor"))
    assert wait_until(lambda: there(held) <= before - (4 << 26))


def test_transfers_wait_for_the_current_stream(there):
    handle, local = there(expose, 1000, 0), numbers(1000)
    handle.write_from(local).get()
    with filled_late(local, 7):
        handle.write_from(local).get()
    assert there(lambda peer: peer.tensor.unique().tolist()) == [7]
    with filled_late(local, 8):
        handle.read_into(local).get()
    assert local.unique().tolist() == [7]


def test_a_message_has_what_the_stream_wrote_before_it(peers):
    def check(peer, tensor):
        return tensor.is_cuda, tensor.unique().tolist()

    local = numbers(1000)
    with filled_late(local, 7):
        pending = peers.run.call(check, local)
        local.fill_(8)
    assert pending.get() == [(True, [7])] * 2


@pytest.mark.parametrize("snapshot", [False, True])
def test_versions_arrive_cast_as_pytorch_casts(there, snapshot):
    def publish(peer, version):
        if version == 1:
            peer.model = model(0)
            peer.publisher = sw.Publisher(peer.model, snapshot=snapshot)
        elif not snapshot:
            peer.publisher.retract()
        peer.model.load_state_dict(model(version).state_dict())
        peer.publisher.publish(version)
        return peer.publisher.handle

    engine = model(0, torch.bfloat16)
    with sw.Subscriber([there(publish, 1)], engine) as subscriber:
        assert subscriber.pull().get() == 1
        there(publish, 2)
        subscriber.stage(2).get()
        assert_same(engine, model(1, torch.bfloat16))
        subscriber.commit()
        assert_same(engine, model(2, torch.bfloat16))


@pytest.mark.parametrize("snapshot", [False, True])
def test_weight_sync_waits_for_the_current_stream(snapshot):
    source, live = numbers(1000), numbers(1000)
    with (
        sw.Publisher({"w": source}, snapshot=snapshot) as publisher,
        sw.Subscriber([publisher.handle], {"w": live}) as subscriber,
    ):
        publisher.publish(1)
        subscriber.pull().get()
        publisher.retract()
        with filled_late(source, 7):
            publisher.publish(2)
            with torch.cuda.stream(torch.cuda.Stream()):
                subscriber.pull(2).get()
        assert live.unique().tolist() == [7]
        for version, take in [(3, subscriber.pull), (4, subscriber.stage)]:
            publisher.retract()
            source.fill_(version)
            publisher.publish(version)
            with filled_late(live, 8):
                take(version).get()
                if version == 4:
                    subscriber.commit()
            assert live.unique().tolist() == [version]


def test_a_traced_loader_fills_a_fused_model():
    from fused_llama import FusedLlama
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "vocab_size": 101}
    config = LlamaConfig(num_attention_heads=4, num_key_value_heads=2, **sizes)
    trainer = LlamaForCausalLM(config).cuda()
    wanted, traced = (FusedLlama(config, torch.bfloat16, 1, 2).cuda() for _ in range(2))
    wanted.load_weights(trainer.state_dict().items())
    with sw.Publisher(trainer, snapshot=False) as publisher:
        publisher.publish(1)
        sw.Subscriber([publisher.handle], traced, loader=traced.load_weights).pull().get()
    assert_same(traced, wanted)


def test_tensors_in_one_segment_share_a_registration():
    tensors = [numbers(100) for _ in range(50)]
    before = sw.metrics()["transfers"]
    buffers = [sw.Buffer(one) for one in tensors]
    after = sw.metrics()["transfers"]
    segments = [one for one in sw.torch_segments() if one.size == 2 << 20]
    assert after["scans"] == before["scans"] == 0
    assert after["registrations"] - before["registrations"] <= len(segments) < len(buffers)


def test_a_graph_capture_is_refused_and_not_disturbed():
    source, out, counter = numbers(1000, 5), numbers(1000), numbers(1)
    with sw.Buffer(source) as buffer:
        buffer.handle.read_into(out).get()
        counter += 1
        graph, beside = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        with torch.cuda.graph(graph):
            counter += 1
            with pytest.raises(sw.ArgumentError, match="capturing a graph"):
                buffer.handle.read_into(out).get()
            with torch.cuda.stream(beside):
                buffer.handle[:500].read_into(out[500:]).get()
            counter += 1
    graph.replay()
    assert counter.item() == 3 and torch.equal(out[500:], source[:500])


def test_tables_follow_a_new_plan(peers):
    def pairs(peer):
        return [pair for one in peer.tables.shards() for pair in contents(one, TABLES[one.table])]

    def make(peer):
        peer.tables = sw.Tables(TABLES, FIRST, rank=sw.current_rank(), device="cuda", budget=4440)
        for tensor, wanted in pairs(peer):
            tensor.copy_(wanted)
        return peer.tables.handle

    def reshard(peer, handles):
        peer.tables.connect(handles)
        peer.tables.reshard(SECOND)
        return [one.is_cuda and bool((one.cpu() == wanted).all()) for one, wanted in pairs(peer)]

    assert peers.run.call(reshard, peers.run.call(make).get()).get() == [[True] * 6] * 2


def test_the_store_takes_and_fills_cuda_tensors():
    with sw.spawn_procs({"hosts": 2}) as procs:
        store = sw.Store.create(procs, capacity="64 MiB")
        store.put_state_dict("policy", model(1), version=1).get()
        store.get_state_dict("policy", into=(engine := model(2, torch.bfloat16))).get()
        assert_same(engine, model(1, torch.bfloat16))
        with filled_late(local := numbers(1000), 7):
            store.put("late", local).get()
        assert store.get("late").get().unique().tolist() == [7]


def test_another_librarys_memory(there):
    array = pytest.importorskip("cupy").zeros(1000, "int32")
    there(expose, 1000, 5).read_into(array).get()
    assert array.tolist() == list(range(5, 1005))

    def read(peer, handle):
        handle.read_into(out := numbers(1000)).get()
        return out.tolist()

    with sw.Buffer(array) as buffer:
        assert there(read, buffer.handle) == list(range(5, 1005))
