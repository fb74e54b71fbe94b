#pragma once

#include "shardwire/cli/main_help.hpp"

namespace shardwire {

inline constexpr command_help bench_help{
    .summary = bench_summary,
    .usage = "COMMAND [FLAGS]",
    .about = R"help(
Each benchmark runs on this host alone. Where it has a baseline, the two take
turns, so that a change in the host's load affects both alike.
`shardwire bench COMMAND --help` explains one benchmark.
)help",
    .details = R"help(
Example:
  shardwire bench reshard

Exit status:
  0  The figures were printed.
  1  A failure at run time.
  2  Bad input, or this host lacks something that the benchmark needs.
)help",
};

inline constexpr command_help bench_reshard_help{
    .summary = "Time a reshard of a model against gloo and memcpy",
    .usage = "[FLAGS]",
    .about = R"help(
Generates bf16 matrices of the shapes of Qwen3-0.6B in a temporary folder, moves
them from two FSDP ranks to two tensor-parallel ranks, and verifies them. The
baselines are the same move with PyTorch's gloo, and a memcpy on two threads.
With --device cuda, the baseline is cudaMemcpy within one GPU. One round warms
up, and is not counted.
)help",
    .details = R"help(
Example:
  shardwire bench reshard --layers 4 --repeat 3

JSON keys:
  shardwire, gloo, memcpy, cuda_memcpy
                   For each that ran: its `seconds` in every round,
                   `median_seconds` and `gb_per_second`. gloo also has PyTorch's
                   version as `torch`.
  speedup          gloo's median time divided by Shardwire's.
  ratio_to_memcpy  The plain copy's median time divided by Shardwire's.
  peak_memory_above_shard_bytes
                   The most memory that any rank held beyond its shard.

  The object also has the keys of `shardwire reshard --help`.

Exit status:
  0  The figures were printed.
  1  A failure at run time, or wrong bytes arrived.
  2  A flag or a setting is wrong, the Python cannot run gloo, or --device cuda
     finds no GPU.
)help",
};

inline constexpr command_help bench_tables_help{
    .summary = "Time reshards of embedding tables against a gloo all-to-all",
    .usage = "[FLAGS]",
    .about = R"help(
Draws random sharding plans, moves the tables and their optimizer state to
another plan in each step, and verifies them. The baseline offloads the tables,
and exchanges them in one padded all-to-all with PyTorch's gloo. One step warms
up, and is not counted.
)help",
    .details = R"help(
Example:
  shardwire bench tables --ranks 2 --rows 10000

JSON keys:
  shardwire, baseline  For each: its `steps`, `median_seconds`, the totals
                       `moved_bytes` and `offloaded_bytes`, and any one rank's
                       `peak_device_bytes` and `peak_host_bytes`. `baseline`
                       also has PyTorch's version as `torch`.
  speedup              The baseline's median time divided by Shardwire's.
  job                  The sizes and the seed that the flags gave.
  table_bytes          The size of all tables and their state.
  budget_bytes         For each rank, the most bytes that it may hold on its
                       device.
  verified             Always true, since a mismatch is a failure.

Exit status:
  0  The figures were printed.
  1  A failure at run time, or wrong bytes arrived.
  2  A flag or a setting is wrong, or the Python cannot run gloo.
)help",
};

inline constexpr command_help bench_registration_help{
    .summary = "Measure what it costs to expose a tensor",
    .usage = "[FLAGS]",
    .about = R"help(
Exposes 10,000 small tensors that lie in 8 segments of an allocator, and counts
the memory registrations, the scans of the allocator and the system calls. It
then times exposing and dropping one more tensor while 1,000, 10,000 and 100,000
buffers are live.
)help",
    .details = R"help(
Example:
  shardwire bench registration

JSON keys:
  tensors, segments  How many there were.
  with_release_count, addresses_only
                     The `registrations`, `first_scans` and `further_scans`, for
                     an allocator that counts the segments that it releases, and
                     for one that does not.
  system_calls       The counts for each phase, or the `problem` if this kernel
                     cannot count them.
  lookup             For each number of live `buffers`, the `nanoseconds` and
                     their `ratio` to the first.

Exit status:
  0  The figures were printed.
  1  A failure at run time.
  2  A flag or a setting is wrong.
)help",
};

inline constexpr command_help bench_plan_help{
    .summary = "Time the planner on a large model",
    .usage = "[FLAGS]",
    .about = R"help(
Times how long one rank of eight takes to plan its reads from 256 sources, for
4,000 to 400,000 tensors. No bytes move.
)help",
    .details = R"help(
Example:
  shardwire bench plan

JSON keys:
  sources  The number of sources.
  plans    For each case: what the `sources_hold`, the numbers of `tensors` and
           `reads`, the median `seconds`, and their `growth` over the case with
           a tenth of the tensors.

Exit status:
  0  The figures were printed.
  1  A failure at run time.
  2  A flag or a setting is wrong.
)help",
};

inline constexpr command_help bench_digest_help{
    .summary = "Time digests of weights against memcpy",
    .usage = "[FLAGS]",
    .about = R"help(
Times the digests with which weights are verified, on 512 MiB in several dtypes
and memory layouts, against a memcpy on the same threads. It also times sampled
digests from cold caches.
)help",
    .details = R"help(
Example:
  shardwire bench digest --set copy_threads=1

JSON keys:
  threads, bytes  How many were used.
  full            For each `case`: `gb_per_second`, `memcpy_gb_per_second`,
                  their `ratio`, and `ratio_by_cpu_time`.
  sampled         For each case: `parts`, `samples_each`, `seconds` and
                  `cpu_seconds`.

Exit status:
  0  The figures were printed.
  1  A failure at run time.
  2  A flag or a setting is wrong.
)help",
};

inline constexpr command_help bench_transforms_help{
    .summary = "Time quantising and deltas against a cast and memcpy",
    .usage = "[FLAGS]",
    .about = R"help(
Quantises a matrix of 32,768 by 4,096 to each format, against a cast from F32 to
BF16. It then finds the 1% of its elements that have changed, against a memcpy.
)help",
    .details = R"help(
Example:
  shardwire bench transforms

JSON keys:
  threads     How many were used.
  quantising  For each `format` and source dtype (`from`): `seconds` and
              `cast_seconds`.
  deltas      For each kind of `change`: `seconds`, `memcpy_seconds`, the
              matrix's `bytes`, and `delta_bytes`.

Exit status:
  0  The figures were printed.
  1  A failure at run time.
  2  A flag or a setting is wrong.
)help",
};

inline constexpr command_help bench_mesh_help{
    .summary = "Time launching a mesh and calling its ranks",
    .usage = "[FLAGS]",
    .about = R"help(
Launches 48 ranks, watches 64 idle ranks for 10 s, and times calls to 1, 13 and
128 ranks against the same requests with CAF alone.
)help",
    .details = R"help(
Example:
  shardwire bench mesh

JSON keys:
  launch_48_seconds       The time until all 48 ranks have answered.
  rest_64_core_share      The share of one core that the idle mesh uses.
  rest_64_resident_bytes  The memory of its largest process.
  call_one_seconds, bare_caf_seconds
                          A call to one rank, and the same with CAF alone.
  in_runs, in_turns       `call_N_seconds` and `bare_caf_N_seconds` for 13 and
                          128 ranks, when each kind runs 25 times in a row, and
                          when the kinds take turns.

Exit status:
  0  The figures were printed.
  1  A failure at run time.
  2  A flag or a setting is wrong.
)help",
};

inline constexpr command_help bench_pull_help{
    .summary = "Time the fixed cost of a pull",
    .usage = "[FLAGS]",
    .about = R"help(
Times a pull that finds no new version at 4 sources, against one request with
CAF alone. It also times pulls of a small new version from 128 and from 1,024
publishers.
)help",
    .details = R"help(
Example:
  shardwire bench pull

JSON keys:
  pull_seconds      A pull that finds nothing new.
  bare_caf_seconds  One request with CAF alone.
  from_128_seconds, from_1024_seconds
                    A pull from that many publishers.

Exit status:
  0  The figures were printed.
  1  A failure at run time.
  2  A flag or a setting is wrong.
)help",
};

inline constexpr command_help bench_gpu_help{
    .summary = "Time reads of GPU memory against cudaMemcpy",
    .usage = "[FLAGS]",
    .about = R"help(
Reads up to 2 GiB from another process on GPU 0, from GPU to GPU, from GPU to
host and from host to GPU, and verifies the bytes.
)help",
    .details = R"help(
Example:
  shardwire bench gpu

JSON keys:
  gpu, bytes  The GPU's name, and the size of each read.
  gpu_to_gpu, gpu_to_host, host_to_gpu
              For each: the `route`, `gb_per_second`, cudaMemcpy's
              `plain_gb_per_second`, and their `ratio`.

Exit status:
  0  The figures were printed.
  1  A failure at run time, or wrong bytes arrived.
  2  A flag or a setting is wrong, or there is no GPU.
)help",
};

} // namespace shardwire
