#pragma once

#include "shardwire/cli/help.hpp"

namespace shardwire {

inline constexpr command_help reshard_help{
    .summary = "Convert a model from one sharding to another",
    .usage =
        "MODEL --to LAYOUT [--out DIR] [FLAGS]\n"
        "       shardwire reshard MODEL --format hf --out DIR [FLAGS]",
    .about = R"help(
Reads a model that is stored whole or in rank files, and writes one file for
each rank of another layout, or one Hugging Face folder. Every byte is verified.
Nothing is downloaded.
)help",
    .details = R"help(
Examples:
  # Cut a model for four tensor-parallel ranks, and join it again.
  shardwire reshard Qwen3-8B --to tp=4 --out tp4
  shardwire reshard tp4 --format hf --out whole
  # Quantise a model to FP8.
  shardwire reshard Qwen3-8B --format hf --quantize fp8_block --out fp8
  # Time a transfer from FSDP ranks to tensor-parallel ranks, and write nothing.
  shardwire reshard Qwen3-8B --from fsdp=4 --to tp=2 --repeat 5

Layouts:
  A LAYOUT says how ranks shard the model. It is a list of sizes, such as
  dp=2,tp=4, or the path of a JSON layout file. FILE.json:tp=8 changes a size of
  that file's mesh. The manual's page "File formats" describes layout files.

  dp    Data parallel: every rank has a copy.
  fsdp  Shards dimension 0 of every tensor, as FSDP2 does.
  tp    Tensor parallel: cuts attention by heads, MLPs by hidden units, and
        embeddings by vocabulary.
  ep    Expert parallel: gives each rank some whole experts.
  pp    Pipeline parallel: gives each stage some consecutive layers.

How it runs:
  The command starts one process on this host for each source and destination
  rank, up to 512 in all. Each source loads only its own shard, and each
  destination pulls only its own bytes. Every repeat moves all the bytes again,
  into memory that was first filled with junk. The processes use loopback and a
  token of their own, whatever the settings say.

  The command then cuts the model's files itself, with separate code, and
  compares 128-bit digests of every shard of every repeat, and of the files
  written.

  No process holds more than its shard and the setting `staging_budget`, apart
  from what it needs to run and about 6 kB for each tensor. With --device cuda,
  each rank also keeps a copy of its shard in host memory.

Output:
  --out gets its files only once all weights are verified. Until then they lie
  in a folder named .shardwire-partial-*, which remains only if the command gets
  SIGKILL while it writes or verifies them.

  ranks  rank-N.safetensors for each destination rank, and nothing else. These
         files embed the configuration and the tokenizer. Equal runs write equal
         bytes.
  hf     model.safetensors or model-0000N-of-0000M.safetensors, their index, the
         configuration and the tokenizer. from_pretrained loads the folder.

  --format hf starts no ranks, so it refuses --repeat and --device. It copies
  from file to file through at most 32 MiB, so the model need not fit in memory.
  It needs no --to, but takes a layout of one rank that casts or ignores
  tensors. --from is checked, and changes nothing.

Converting:
  --dtype converts the F16, BF16, F32 and F64 tensors to which the layout gives
  no dtype. It leaves all other tensors, and the scales of quantised weights, as
  they are. If a cast by --dtype or by a layout would make a finite value
  infinite, the command names the tensor and the value, and writes nothing.
  Infinities and NaNs that the model already has are kept.

Quantising:
  --quantize quantises the linear layers of the language model's attention and
  MLPs, leaves all other tensors as they are, and adds a quantization_config to
  config.json. With --to, each rank gets what it would get if the model were
  quantised first and cut afterwards.

  It refuses a model that is quantised already or has no config.json, weights
  that have a NaN or an infinity, and stacked or transposed weights. The length
  of a row must be a multiple of 32 for mxfp8 and mxfp4, and of 16 for nvfp4,
  because engines load no other rows.

Warnings:
  The output ends with up to three lists of possible mistakes. None of them
  stops the command. These are their keys with --json:

  replicated       The `name` and `bytes` of each large tensor that --to copies
                   whole along a mesh dimension that cuts other tensors. Large
                   means 1 MiB, or a matrix with a hundredth of the model's
                   bytes.
  unmatched_rules  The rules of layout files that matched no tensor, except
                   optional rules and rules for *. Each has its `match`, its
                   `layout` (from or to), and the model's `nearest_names`.
  missing_tensors  Up to 1,000 names that config.json implies and the files
                   lack: layers, experts, towers, an untied head, and for a
                   known family the projections, routers and main norms. A name
                   that ends in * is a whole module.

JSON keys:
  tensors             The number of tensors.
  from, to            The two meshes. `from` is empty without --from.
  useful_bytes        The bytes that the destinations hold, summed. Tied names
                      count once.
  wire_bytes          The tensor bytes that the back ends moved in the last
                      repeat, with retries but without headers.
  bytes_by_transport  The same for each back end.
  gpu_bytes_by_route  With --device cuda, the bytes that took each route to or
                      from a GPU.
  requests            The copies, RDMA work requests, TCP frames and requests to
                      pack in the last repeat.
  packed_bytes        The bytes that sources first copied into contiguous
                      buffers.
  relayed_bytes       The bytes that came from other destinations.
  seconds             For each repeat, the time until the last rank had
                      everything. The first includes registering memory,
                      connecting and planning.
  registrations       For each repeat, the memory registrations of all ranks.
  verified            Always true, since a mismatch is a failure.
  ranks               Each rank's `role`, `rank`, `shard_bytes` and
                      `peak_memory_bytes`, which leaves out the mapped memory of
                      peers. With --format hf it lists only the command's own
                      process, whose `shard_bytes` is 0.
  launcher_peak_memory_bytes
                      The peak memory of the command's own process.
  files               With --format hf, the names of the files written.

Exit status:
  0  The result is verified.
  1  A failure at run time. A rank that dies ends the command at once, and one
     that hangs ends it after the setting `connect_timeout`. The message names
     the rank.
  2  Bad input, which includes a cast that overflows and a --transport that is
     unavailable.
)help",
};

} // namespace shardwire
