"""Real FSDP, DDP, tensor parallelism and TorchRec, on gloo."""

import pytest
import torch
import torch.distributed as dist
from test_loading import Stateful, Transposed, Wrapped
from test_write_counters import OPTIMIZERS, Counts
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard

import shardwire as sw


def model(seed, hidden):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(6, hidden), nn.ReLU(), nn.Linear(hidden, 5), nn.Linear(5, 1))


def sharded(module, style):
    if style == "fsdp":
        return fully_shard(module, mesh=init_device_mesh("cpu", (4,)))
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    if "tp" in style:
        parallelize_module(module, mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    if style == "hsdp":
        return fully_shard(module, mesh=mesh)
    return fully_shard(module, mesh=mesh["dp"]) if "fsdp" in style else module


class Rank(sw.Actor):
    def __init__(self):
        torch.set_num_threads(1)
        dist.init_process_group("gloo")

    @sw.endpoint
    def publish(self, style, hidden):
        self.publisher = sw.Publisher(
            sharded(model(1, hidden), style), snapshot=False, replicated=["3.*"]
        )
        self.publisher.publish(1)
        return self.publisher.handle

    @sw.endpoint
    def pull_and_run(self, handles, style, hidden):
        module = sharded(model(2, hidden), style)
        with torch.no_grad():
            module(torch.ones(6))
            pending = sw.Subscriber(handles, module).pull(2)
            module(torch.ones(6))  # FSDP2 keeps what this gathers.
            self.publisher.retract()
            dist.barrier()
            self.publisher.publish(2)
            pending.get()
            return module(torch.ones(6))

    @sw.endpoint
    def run(self, work, *arguments):
        return work(*arguments)

    @sw.endpoint
    def publish_partial(self):
        tensor = DTensor.from_local(torch.ones(2), init_device_mesh("cpu", (4,)), [Partial()])
        sw.Publisher({"grad": tensor}, snapshot=True)


@pytest.fixture(scope="module")
def ranks(procs):
    return procs.spawn("ranks", Rank)


@pytest.mark.parametrize("hidden", [8, 10, 2])
@pytest.mark.parametrize("style", ["fsdp", "hsdp", "tp", "fsdp+tp"])
def test_a_sharded_trainer_fills_a_whole_model(ranks, style, hidden):
    whole = model(2, hidden)
    sw.Subscriber(ranks.publish.call(style, hidden).get(), whole).pull().get()
    for name, expected in model(1, hidden).state_dict().items():
        assert torch.equal(whole.state_dict()[name], expected), name


@pytest.mark.parametrize("source, target", [("fsdp", "fsdp+tp"), ("fsdp+tp", "tp"), ("tp", "fsdp")])
def test_a_sharded_generator_computes_with_what_it_pulled(ranks, source, target):
    handles = ranks.publish.call(source, 10).get()
    for output in ranks.pull_and_run.call(handles, target, 10).get():
        torch.testing.assert_close(output, model(1, 10)(torch.ones(6)))


def test_partial_is_refused(ranks):
    with pytest.raises(sw.ActorError, match="'grad'.*Partial") as caught:
        ranks.publish_partial.call().get()
    assert isinstance(caught.value.exception, sw.PlanError)


def sync_on_all_ranks(trainer, generator, snapshot=False, **options):
    with sw.Publisher(trainer, snapshot=snapshot, **options) as publisher:
        publisher.publish(1)
        dist.all_gather_object(handles := [None] * 4, publisher.handle)
        sw.Subscriber(handles, generator).pull(1, 60).get()
        dist.barrier()
    return generator


def assert_equal(first, second):
    assert first.keys() == second.keys()
    for name, one in first.items():
        assert torch.equal(one, second[name]), name


def fsdp1(kind, has_mesh):
    from torch.distributed.fsdp import FullyShardedDataParallel, StateDictType

    def wrap(module):
        mesh = init_device_mesh("cpu", (4,)) if has_mesh else None
        made = FullyShardedDataParallel(
            module, device_id=torch.device("cpu"), device_mesh=mesh, use_orig_params=True
        )
        FullyShardedDataParallel.set_state_dict_type(made, StateDictType[kind])
        return made

    expected = model(1, 10)
    whole = sync_on_all_ranks(wrap(model(1, 10)), model(2, 10), replicated=["*"])
    assert_equal(whole.state_dict(), expected.state_dict())
    generator = sync_on_all_ranks(expected, wrap(model(2, 10)), replicated=["*"])
    assert torch.equal(generator(torch.ones(6)), expected(torch.ones(6)))


def gate_and_up(rows):
    """Each TP rank has its rows of both halves, and FSDP2 cuts that in two."""
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    whole = torch.arange(rows * 3.0).view(rows, 3)

    def make(values):
        local = torch.cat([half.chunk(2)[dist.get_rank() % 2] for half in values.chunk(2)])
        layer, placements = nn.Module(), [_StridedShard(0, split_factor=2)]
        layer.weight = nn.Parameter(
            DTensor.from_local(local, mesh["tp"], placements, shape=whole.shape, stride=(3, 1))
        )
        return fully_shard(layer, mesh=mesh["dp"])

    trainer = make(whole)
    for weights in trainer, trainer.state_dict():
        assert torch.equal(sync_on_all_ranks(weights, {"weight": whole * 0})["weight"], whole)
    generator = sync_on_all_ranks({"weight": whole}, make(whole * 0), replicated=["*"])
    assert torch.equal(generator.weight.to_local(), trainer.weight.to_local())


def hooks_under_fsdp2():
    class Doubling(nn.Linear):
        def _load_from_state_dict(self, state, prefix, *rest):
            state[prefix + "weight"] = state[prefix + "weight"] * 2
            super()._load_from_state_dict(state, prefix, *rest)

    torch.manual_seed(1)
    mesh, trainer = init_device_mesh("cpu", (4,)), nn.Sequential(nn.Linear(3, 5), Stateful("new"))
    expected = trainer[0].weight.detach() * 2
    generator = fully_shard(nn.Sequential(Doubling(3, 5), Stateful()), mesh=mesh)
    sync_on_all_ranks(fully_shard(trainer, mesh=mesh), generator)
    assert torch.equal(generator[0].weight.full_tensor(), expected) and generator[1].state == "new"


def subclass_in_a_dtensor():
    mesh, whole = init_device_mesh("cpu", (4,)), torch.arange(8.0)
    source, target = (
        DTensor.from_local(Wrapped(one.chunk(4)[dist.get_rank()]), mesh, [Shard(0)])
        for one in (whole, whole * 0)
    )
    assert torch.equal(sync_on_all_ranks({"w": source}, {"w": whole * 0})["w"], whole)
    sync_on_all_ranks({"w": source}, {"w": target})
    assert torch.equal(target._local_tensor.held, source._local_tensor.held)


def ddp_at_any_depth():
    def make(seed, wrap):
        # A child that is only called "module" keeps its name.
        return nn.ModuleDict({"actor": wrap(model(seed, 4)), "module": wrap(Transposed())})

    ddp, expected = nn.parallel.DistributedDataParallel, make(1, lambda one: one)
    whole = sync_on_all_ranks(make(1, ddp), make(2, lambda one: one), replicated=["*"])
    assert_equal(whole.state_dict(), expected.state_dict())
    generator = sync_on_all_ranks(expected, make(2, ddp), replicated=["*"])
    assert all(map(torch.equal, generator.parameters(), expected.parameters()))


def torchrec_tables(output_dtensor):
    import torchrec
    from torchrec.distributed import DistributedModelParallel, sharding_plan
    from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
    from torchrec.distributed.types import ShardingEnv, ShardingPlan

    def make(device):
        tables = [
            torchrec.EmbeddingBagConfig(11, 8, name, feature_names=[name]) for name in ("a", "b")
        ]
        torch.manual_seed(1)
        bags = torchrec.EmbeddingBagCollection(tables, device=torch.device(device))
        return nn.ModuleDict({"bags": bags, "top": nn.Linear(2, 2)})

    def sharded_model(**kinds):
        made = make("meta")
        plan = sharding_plan.construct_module_sharding_plan(
            made["bags"], kinds, local_size=4, world_size=4, device_type="cpu"
        )
        env = ShardingEnv(4, dist.get_rank(), dist.group.WORLD, output_dtensor=output_dtensor)
        return DistributedModelParallel(
            made,
            env,
            torch.device("cpu"),
            ShardingPlan({"bags": plan}),
            [EmbeddingBagCollectionSharder()],
        )

    expected, served = make("cpu"), make("cpu")
    for one in served.parameters():
        one.data.zero_()
    middle = sharded_model(
        a=sharding_plan.table_wise(rank=1), b=sharding_plan.column_wise(ranks=[3, 3])
    )
    sync_on_all_ranks(expected, middle, replicated=["*"])
    sync_on_all_ranks(middle, served, replicated=["top.*"])
    assert_equal(served.state_dict(), expected.state_dict())


def counters(style, options):
    module = nn.Sequential(nn.Linear(6, 5), nn.BatchNorm1d(5).eval())
    if style == "ddp":
        trained = nn.parallel.DistributedDataParallel(module)
    else:
        trained = fully_shard(module, mesh=init_device_mesh("cpu", (4,)))
    all_counts = [Counts(trained), Counts(module), Counts(module.state_dict())]
    optimizer = torch.optim.Adam(trained.parameters(), **options)
    for _ in range(2):
        trained(torch.ones(2, 6)).sum().backward()
    assert not any(any(one.risen()) for one in all_counts)
    optimizer.step()
    assert [one.risen() for one in all_counts] == [[True] * 4 + [False] * 3] * 3


@pytest.mark.parametrize(
    "work, arguments",
    [
        (fsdp1, ("SHARDED_STATE_DICT", False)),
        (fsdp1, ("SHARDED_STATE_DICT", True)),
        (fsdp1, ("FULL_STATE_DICT", False)),
        (gate_and_up, (16,)),
        (gate_and_up, (12,)),
        (hooks_under_fsdp2, ()),
        (subclass_in_a_dtensor, ()),
        (ddp_at_any_depth, ()),
        pytest.param(torchrec_tables, (False,), marks=pytest.mark.old_torch),
        pytest.param(torchrec_tables, (True,), marks=pytest.mark.old_torch),
        *((counters, (style, one)) for style in ("ddp", "fsdp") for one in OPTIMIZERS),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_on_four_ranks(ranks, work, arguments):
    ranks.run.call(work, *arguments).get(300)
