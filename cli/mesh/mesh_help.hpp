#pragma once

#include "shardwire/cli/help.hpp"

namespace shardwire {

inline constexpr command_help launch_help{
    .summary = "Run a program once for each rank of a mesh",
    .usage = "--mesh MESH [FLAGS] [-- PROGRAM [ARGUMENTS...]]",
    .about = R"help(
Starts PROGRAM on this host, over ssh or through Slurm, and shows the ranks'
output. Any program will do. One that joins the mesh, such as
`python -m shardwire.rank`, can also be sent messages. With no program, the
ranks hold tensors for `shardwire repl`.
)help",
    .details = R"help(
Examples:
  # Eight ranks on this host.
  shardwire launch --mesh gpus=8 -- ./trainer --lr 0.1
  # The same in the background, under a name.
  shardwire launch --mesh gpus=8 --name job --detach -- ./trainer
  # Eight ranks on each of two hosts.
  shardwire launch --mesh hosts=2,gpus=8 --on ssh --hosts a,b -- ./trainer

Hosts:
  Each host gets an equal number of consecutive ranks, at most 1,024. Other
  hosts need shardwire and PROGRAM at the same paths as here, unless
  SHARDWIRE_PROGRAM names another path for shardwire. The arguments reach
  PROGRAM unchanged, since no shell sees them. The ranks get this command's
  settings. The manual's page "Launchers" lists the ranks' variables and what
  Slurm is asked for.

Output:
  Each line begins with the ranks that wrote it. On a terminal, control
  characters other than tabs and colours are escaped, and a line that redraws
  itself is shown as it was last drawn. Pipes and files get the bytes as they
  are. With --json, the ranks' output goes to standard error.

Stopping:
  Unless the mesh is detached, its ranks end when this command does. They get
  SIGTERM, and then SIGKILL after a time that depends on the cause:

  A rank has failed  --grace, by default 30 s.
  SIGTERM            --grace, by default 30 s under Slurm and Kubernetes, and
                     otherwise 2 s.
  Ctrl-C, SIGHUP     2 s. These also cut a longer wait short.

  SIGUSR1 and SIGUSR2 are passed on to every rank, and the mesh runs on.

JSON keys:
  name, mesh  The mesh's name and its dimensions.
  ranks       Each rank's state, exit status and last lines, as in
              `shardwire ps --help`. If a rank has failed, the object has only
              `error` and `kind`.

Exit status:
  0  Every rank finished or was stopped. With --detach, the ranks have started.
  1  A rank failed, or a host could not be reached.
  2  Bad input, which includes a program that cannot be run.
)help",
};

inline constexpr command_help ps_help{
    .summary = "List the named meshes, or the ranks of one",
    .usage = "[NAME] [FLAGS]",
    .about = R"help(
A mesh gets its name from `shardwire launch --name`. The names are files in
~/.local/state/shardwire/meshes, which follows XDG_STATE_HOME. A mesh shows as
out of reach if this host cannot connect to it, and as ended if its name is all
that is left. `shardwire stop` removes such a name.
)help",
    .details = R"help(
Examples:
  shardwire ps
  shardwire ps job

States of a rank:
  running     The process lives.
  frozen      It has answered no ping for the setting `frozen_after`. It may
              come back.
  restarting  It has failed, and will be started again after a pause.
  finished    It exited with status 0.
  failed      It ended in any other way.
  stopped     It was told to end.
  lost        Its host cannot be reached, or nobody knows how it ended.

JSON keys:
  meshes      Without NAME, a list of objects with the keys below.
  name, mesh  The mesh's name and its dimensions.
  state       A summary, such as "7 running, 1 failed".
  ranks       Each rank's `rank`, `state`, `host`, `pid`, `address` and
              `generation`, which counts its restarts. Once it has ended, see
              `exit_status`, `signal`, `exception` and `last_lines`.

Exit status:
  0  The list was printed.
  1  The mesh NAME has ended, or cannot be reached.
  2  No mesh has that name, or a flag is wrong.
)help",
};

inline constexpr command_help top_help{
    .summary = "Watch a mesh's traffic, memory and weight versions",
    .usage = "NAME [FLAGS]",
    .about = R"help(
Shows live counters for each rank of a named mesh. q quits, and j, k, space and
b scroll.
)help",
    .details = R"help(
Examples:
  shardwire top job
  # Write a file for the textfile collector of Prometheus's node exporter.
  shardwire top job --prometheus > shardwire.prom

Ranks:
  state          As in `shardwire ps --help`. A rank is `silent` if it has not
                 answered in time, and `unjoined` if its program has not joined
                 the mesh.
  BACKEND, rate  The bytes moved through each back end, and the current rate.
                 They count at the rank that started the transfer.
  regs, pinned   Memory registrations, and the bytes that they cover.
  leases         The readers' current holds on versions that this rank serves.
  offers, holds  The versions that its publishers offer and its subscribers
                 hold.
  errors         Failed transfers, pulls and calls.

  Ranks that have fallen back from RDMA to TCP are listed below, with the cause.

Publishers and subscribers:
  version       The last version that a publisher has published, or the one that
                a subscriber holds.
  lag           How many versions a publisher's slowest reader is behind, or a
                subscriber is behind its sources, which may be in another mesh.
                It is - if no source answers within 0.3 s.
  versions/min  The pace, going by the last two versions. It falls while the
                next one is overdue.
  last pull     The bytes of a subscriber's last pull, divided by its whole
                time.

  The last table has each lease, with its version, its holder's rank or address,
  and its age.

JSON keys:
  name   The mesh's name.
  ranks  As in `shardwire ps --help`. Each rank also has `metrics`, which is
         null if it has not answered. Otherwise it has `transfers`, `leases`,
         `revoked_leases`, `failed_pulls`, `offered_versions`, `held_versions`,
         `calls`, `failed_calls`, and `parties`, which lists the publishers and
         subscribers.

Exit status:
  0  You quit, or the counters were printed once.
  1  The mesh has ended, or cannot be reached.
  2  No mesh has that name, or a flag is wrong.
)help",
};

inline constexpr command_help logs_help{
    .summary = "Show the output of a named mesh",
    .usage = "NAME [FLAGS]",
    .about = R"help(
Prints the output rank by rank, while the mesh runs or after it has ended.
Standard output and standard error are merged. A mesh that another launcher
started, such as torchrun, has no logs here.
)help",
    .details = R"help(
Examples:
  # The last 20 lines of every rank.
  shardwire logs job --tail 20
  # Follow rank 0 and ranks 4 to 7.
  shardwire logs job --rank 0,4-7 --follow

Where logs are kept:
  Each host appends to ~/.local/state/shardwire/logs/NAME/rank-N.log, which also
  says how a rank failed. That folder is private, and follows XDG_STATE_HOME. A
  rank's log there is two files of up to 16 MiB each, and older lines are
  dropped. A launch removes all but the latest 32 folders of ended meshes. With
  `shardwire launch --log-dir`, logs go to that folder instead, and have no size
  limit.

  While the mesh runs, its hosts send their logs, so they need no shared file
  system. After it has ended, this command reads the files that this host can
  see, and names the host and the folder of a log that it cannot.

JSON keys:
  name   The mesh's name.
  lines  Each line's `rank` and `text`. --json cannot be combined with --follow.

Exit status:
  0  The logs were printed.
  1  A rank's log cannot be read from this host. Without --json, the other
     ranks' logs are still printed.
  2  No mesh has that name, another launcher started it, or a flag is wrong.
)help",
};

inline constexpr command_help stop_help{
    .summary = "End a named mesh",
    .usage = "NAME [FLAGS]",
    .about = R"help(
Sends the ranks SIGTERM, waits for them to end, and frees the name. Ranks that
still run after --grace get SIGKILL. If another launcher started the mesh, such
as torchrun, its ranks get no signals and are only asked to exit.
)help",
    .details = R"help(
Examples:
  shardwire stop job
  # Give the ranks five minutes to save a checkpoint.
  shardwire stop job --grace 300

JSON keys:
  stopped  The mesh's name.

Exit status:
  0  The mesh has ended, now or earlier, and its name is free.
  1  The mesh cannot be reached.
  2  No mesh has that name, or a flag is wrong.
)help",
};

} // namespace shardwire
