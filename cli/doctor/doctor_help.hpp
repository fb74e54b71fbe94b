#pragma once

#include "shardwire/cli/help.hpp"

namespace shardwire {

inline constexpr command_help doctor_help{
    .summary = "Check what works on this host, or between two hosts",
    .usage = "[--serve | --peer HOST:PORT] [FLAGS]",
    .about = R"help(
Tries a real transfer on each back end, and says what to change. It also lists
the NICs, the GPUs, the limits, the settings that differ from their defaults,
and the SHARDWIRE_ variables that are ignored. Run it under the launcher that
you use, since Slurm, ssh and containers each set their own limits.
)help",
    .details = R"help(
Examples:
  # Check this host.
  shardwire doctor
  # Test the path between two hosts, which need the same token. Run the first
  # command on one host. It prints the second, to run on the other.
  shardwire doctor --serve
  shardwire doctor --peer 10.0.0.7:41234

The steps of --peer:
  It prints a row for each step, and names the first that is broken or slow.

  connect              Connects to each address. One that fails while another
                       works is marked `unused`.
  token                Proves the token, and sets up TLS.
  round trip           Times a small message. Above 5 ms is slow.
  BACKEND              Opens each back end that this host would use.
  BACKEND read, write  Measures the rates, and checks what is read and the end
                       of each write. Below half the link's rate is slow, but
                       for TCP only if it is also below 500 MB/s. The rate of
                       libfabric is only shown. These steps need --serve at the
                       other end.

JSON keys:
  backends            Each back end's `name`, whether it is `available`, and the
                      `reason`.
  nics                Each RDMA port's `name` and `link_layer`, and whether it
                      is `usable` and `chosen`.
  gpus                The `devices`, each with the route that its memory takes
                      `on_this_host` and `across_hosts`.
  limits              `locked_memory_bytes`, `registration_budget_bytes`,
                      `open_files` and `yama_ptrace_scope`. null means no limit.
  settings            Every setting but the token.
  ignored_variables   The SHARDWIRE_ variables that mean nothing to Shardwire.
  tcp_fallback_cause  Why this host cannot use its RDMA device. It is empty if
                      it can, or has none.
  advice              What to change, as a list of texts.

JSON keys with --peer:
  steps         Each `step`, its `state` (ok, slow, broken or unused) and a
                `detail`.
  broken, slow  The first such step, or null.

Exit status:
  0  The report was printed, whatever it advises. With --peer, no step is
     broken, or --json was given.
  1  A failure at run time.
  2  A flag or a setting is wrong, --serve cannot listen, or a step of --peer is
     broken.
)help",
};

} // namespace shardwire
