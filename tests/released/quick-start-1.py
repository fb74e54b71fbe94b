import torch

import shardwire as sw


class Trainer(sw.Actor):
    def __init__(self):
        self.rows = torch.zeros(512, 1024)  # Half of a matrix.
        shard = sw.LocalShard(self.rows, (1024, 1024), (512 * sw.current_rank(), 0))
        self.publisher = sw.Publisher({"weight": shard}, snapshot=True)

    @sw.endpoint
    def step(self, version):
        self.rows += 1
        self.publisher.publish(version)
        return self.publisher.handle


with sw.spawn_procs({"fsdp": 2}) as procs:
    handles = procs.spawn("trainer", Trainer).step.call(1).get()
    generator = torch.nn.Linear(1024, 1024, bias=False, dtype=torch.bfloat16)
    sw.Subscriber(handles, generator).pull().get()
    print(bool((generator.weight == 1).all()))
