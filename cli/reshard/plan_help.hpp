#pragma once

#include "shardwire/cli/help.hpp"

namespace shardwire {

inline constexpr command_help plan_help{
    .summary = "Estimate the bytes and the time that a reshard would take",
    .usage = "MODEL --to LAYOUT [FLAGS]",
    .about = R"help(
Plans the transfer for every destination rank as a real weight sync would, and
starts no process. It reads only the headers of the model's files, so the files
may end after them. Models and layouts are as in `shardwire reshard --help`.
)help",
    .details = R"help(
Examples:
  # From 8 FSDP ranks to two replicas of 4 tensor-parallel ranks.
  shardwire plan Qwen3-8B --from fsdp=8 --to dp=2,tp=4
  # On slower links, sending only the 1% of the elements that have changed.
  shardwire plan Qwen3-8B --from fsdp=8 --to tp=4 --link-gbps 25 --changed 0.01

What the estimate assumes:
  The time is a lower bound, not a measurement. It assumes that each rank has a
  link of its own, that the network never blocks, that headers and requests cost
  nothing, that packing keeps up with the link, and that plans and memory
  registrations are left from an earlier pull. Deltas of GPU memory go through
  the host, so do not give a GPU's speed as --memory-gbs for them.

  The plan is for verbs (RDMA) unless --transport or the settings name another
  back end. Where several sources hold the same bytes, a real run may choose
  other sources. In a large model, layers that are alike are planned once, and
  counted as often as they occur. The tables sum neighbouring ranks so that they
  fit a terminal.

JSON keys:
  tensors, from, to       The number of tensors, and the two meshes.
  transport, link_gbps, changed
                          What was assumed. `changed` is there only with
                          --changed.
  bytes_matrix, requests_matrix
                          By source and then by destination, without relays or
                          deltas.
  useful_bytes, requests  The sums of those. Bytes are exact. Requests are an
                          estimate, which leaves out the splitting of long rows.
  methods                 What is read directly, and what a source first packs
                          into a contiguous buffer. Each entry has `method`,
                          `why`, `bytes`, `requests` and an `example`.
  staging_bytes           The memory for packing, at each of the `sources` and
                          `destinations`.
  source_bytes            What the sources send if replicas relay to each other,
                          and with any deltas.
  transform_seconds       The time for quantising and for finding changes.
  estimated_seconds       That time, plus the time that the busiest link needs.
                          With relays, each doubling of the replicas adds the
                          time for 16 stripes, the pieces in which they relay.
  estimated_seconds_without_relays
                          The same if every destination reads from the sources.
  replicated, unmatched_rules, missing_tensors
                          Possible mistakes, as in `shardwire reshard --help`.

Exit status:
  0  The plan was printed.
  1  A failure at run time, such as too little memory.
  2  Bad input.
)help",
};

} // namespace shardwire
