#pragma once

#include "shardwire/cli/help.hpp"

namespace shardwire {

inline constexpr command_help repl_help{
    .summary = "Start meshes and send them messages from a prompt",
    .usage = "[NAME] [FLAGS]",
    .about = R"help(
Opens a prompt with line editing, history and Tab completion. `help` lists its
commands, and `help COMMAND` explains one. If it is not on a terminal, it runs
standard input as a script, stops at the first error, and names that line.
)help",
    .details = R"help(
Examples:
  # Look into a running mesh.
  shardwire repl job
  # Run a script.
  printf 'spawn gpus=2\ntensor w f32 3x4\nprint $w[1]\n' | shardwire repl

At the prompt:
  Ctrl-C stops waiting for an answer. Ctrl-D or `quit` leaves. Leaving ends the
  meshes that were spawned here unless they are detached, so Ctrl-D asks first
  if there are any. The history is kept in ~/.local/state/shardwire/history,
  which follows XDG_STATE_HOME. In the ranks' output, control characters other
  than tabs and colours are escaped.

Exit status:
  0  You left the prompt, or the script ran to its end.
  1  A line of the script failed at run time, or the mesh NAME cannot be
     reached.
  2  A line of the script is wrong, no mesh has that name, or a flag is wrong.
)help",
};

namespace repl {

/// What `help` prints after its list of commands.
inline constexpr std::string_view syntax_help = R"help(
A SLICE selects ranks by their coordinates, such as [dp=0] or [dp=0,tp=1:3].
Without one, a command applies to all ranks of the current mesh.

`NAME = COMMAND` or `NAME = JSON` keeps a result, and $NAME uses it, also inside
JSON. $NAME[...] takes an element of a list, or a slice of a tensor. A line that
begins with # is a comment.

`help COMMAND` explains a command, with an example.
)help";

/// What `help COMMAND` prints after the command's summary and usage.
inline constexpr std::pair<std::string_view, std::string_view> command_details[]{
    {"spawn", R"help(
Starts one process for each rank of MESH, waits until they have joined, and
makes it the current mesh. With no PROGRAM, the ranks have only the built-in
actor types. The mesh ends when you leave, unless you give --name and --detach.

FLAGS are those of `shardwire launch --help`, except --on-failure and the common
flags. Quotes and backslashes work as in a shell.

Examples:
  spawn gpus=2
  spawn dp=2,tp=2 --restarts 3 -- ./trainer
)help"},
    {"attach", R"help(
Makes a named mesh the current one, and shows its ranks' output from then on. It
also takes a variable that holds a mesh, such as the result of `spawn`. A mesh
that was not spawned here keeps running when you leave.

Example:
  attach job
)help"},
    {"meshes", R"help(
Lists this user's named meshes with their states, as `shardwire ps` does.

Example:
  meshes
)help"},
    {"ps", R"help(
Shows each rank's coordinates, host, pid, number of restarts and state.
`shardwire ps --help` explains the states.

Example:
  ps [dp=0]
)help"},
    {"log", R"help(
Shows the last 20 lines that each rank has written. For the whole output of a
named mesh, use `shardwire logs`.

Example:
  log [dp=0,tp=1]
)help"},
    {"top", R"help(
Shows live counters until you press q. In a script it prints them once.
`shardwire top --help` explains the columns.

Example:
  top [dp=0]
)help"},
    {"locate", R"help(
Shows by which back end the first rank of the slice reaches each other rank, and
why. It also says whether all are within direct access, that is, with no network
in between. The result is true if so.

Example:
  locate [tp=0]
)help"},
    {"respawn", R"help(
Kills these ranks with SIGKILL if they still run, starts them again, and makes
their actors anew. What those actors held in memory is lost. `respawn []` takes
every rank.

Example:
  respawn [dp=1]
)help"},
    {"stop", R"help(
With ACTOR, ends that actor on the ranks of the slice. With only a slice, ends
those ranks. With neither, ends the current mesh. Ranks get SIGTERM, and SIGKILL
after 30 s.

Examples:
  stop learner[dp=1]
  stop [dp=1]
)help"},
    {"types", R"help(
Lists the actor types that `new` can make, with their endpoints and parameters.
Besides the program's own types, every rank has `tensors` and `tables`; see
`help tensor` and `help tables`.

Example:
  types
)help"},
    {"new", R"help(
Makes an actor of TYPE on each rank of the slice, under the name ACTOR. JSON is
passed to its constructor. `types` lists the types.

Example:
  new critic[dp=0] trainer
)help"},
    {"actors", R"help(
Lists the actors that have been made, with their types, ranks, endpoints and
parameters.

Example:
  actors [dp=0]
)help"},
    {"call", R"help(
Calls the endpoint on every rank of the slice, waits for all, and shows the
answers. Equal answers share a line. The result is a list, or for one rank its
answer. Ctrl-C stops waiting, but the call may still run.

JSON is an object of arguments by name, a list of arguments in order, or a
single argument.

Example:
  call learner[dp=0].step {"lr": 0.1}
)help"},
    {"call_one", R"help(
Like `call`, but the slice must have exactly one rank. The result is its answer.

Example:
  loss = call_one learner[dp=0,tp=1].step {"lr": 0.1}
)help"},
    {"choose", R"help(
Like `call`, but calls only the rank of the slice that has the fewest open
calls. The result is its answer.

Example:
  choose learner.step {"lr": 0.1}
)help"},
    {"broadcast", R"help(
Like `call`, but returns once the message is queued, and shows no answers. If it
fails on a rank, that actor's next answer is replaced by the error.

Example:
  broadcast learner.step {"lr": 0.1}
)help"},
    {"stream", R"help(
Like `call`, but shows each rank's answer as soon as it arrives. The result is
the list of answers, in the order of the ranks.

Example:
  stream learner.step {"lr": 0.1}
)help"},
    {"tensor", R"help(
Makes a tensor on each rank of the slice. SHAPE is such as 4x8. Every element is
FILL, or else the elements count up from 0. $NAME becomes the tensor's handle,
or for several ranks a list of handles.

The tensors belong to actors named `tensors`, which the first `tensor` command
makes. You can call their endpoints too:
  create(name, shape, dtype, fill)
                    Makes a tensor.
  copy(name, from)  Reads the handle `from` into a new tensor.
  sum(from)         Reads the handle `from`, and sums its elements.
  handle(name)      Gives a tensor's handle.
  drop(name)        Frees a tensor.

Examples:
  tensor v[dp=0,tp=0] f32 3x4
  row = call_one tensors[dp=1,tp=1].copy {"name": "row", "from": $v[1]}
)help"},
    {"buffers", R"help(
Lists the buffers that the ranks have exposed to other processes, with their
numbers, dtypes, shapes, sizes and rights. `print` and `put` take them as
RANK:NAME or RANK:#NUMBER. The result is a list of handles.

Example:
  buffers [dp=0]
)help"},
    {"print", R"help(
Reads a buffer from its rank, and shows it. BUFFER is a variable that holds a
handle, or RANK:NAME as `buffers` lists it. INDEX is as in NumPy, such as [0:2,
-1] or [::2]. Of more than 1,000 elements, only the edges are shown.

Examples:
  print $w[0][0:2, 1]
  print 1:w[::2]
)help"},
    {"segments", R"help(
Lists the ranges of memory that each rank has registered for transfers: the
address, the size, whether the memory is shareable, the number of its users, and
the keys for each back end.

Example:
  segments [dp=0]
)help"},
    {"reshard", R"help(
Runs in processes of its own, and does not use the current mesh. FLAGS are those
of `shardwire reshard --help`, except the common flags.

Example:
  reshard Qwen3-8B --to tp=2 --out tp2
)help"},
    {"tables", R"help(
Makes embedding tables on the ranks of the slice, whose elements count up from
0. Each shard is a buffer named TABLE@ROW,COLUMN, which `print` can show. JSON
is an object with these keys:
  tables  For each table's name, its `rows` and `columns`. It may also have a
          `dtype`, and lists of the names of its optimizer `states` and
          `row_states`. States are F32, unless they are given as an object from
          name to dtype.
  plan    Where each table lies; see `help replan`.
  budget  The most bytes of shards that a rank may hold on its device during a
          reshard. Optional.

Example:
  tables u {"tables":{"a":{"rows":8,"columns":4}},"plan":{"a":{"table_wise":0}}}
)help"},
    {"replan", R"help(
Moves the tables to a new plan, and shows how many bytes each rank moved,
copied, kept and offloaded. PLAN is a JSON object that gives each table one of
these shardings. It may leave out tables that stay as they are.
  {"table_wise": 0}
  {"row_wise": [0, 1], "row_sizes": [600, 400]}
  {"column_wise": [0, 1], "column_sizes": [16, 48]}
  {"grid": [[0, 1], [2, 3]]}
  {"replicated": [0, 1]}
  {"shards": [{"rank": 0, "offset": [0, 0], "shape": [1000, 64]}]}
The first value names ranks. Without sizes, the parts are cut as torch.chunk
cuts them.

Example:
  replan t {"a": {"column_wise": [0, 1]}}
)help"},
    {"shards", R"help(
Lists each shard of the tables with its rank, and marks the shards that were
lost when a rank ended.

Example:
  shards t
)help"},
    {"store", R"help(
With CAPACITY, makes a key-value store for tensors, with one volume of that size
on each rank of the slice. With only NAME, uses a store that exists. `put`,
`get`, `keys` and `delete` then work on that store. It always shows how full the
volumes are.

Examples:
  store cache[dp=0] 1GiB
  store
)help"},
    {"put", R"help(
Stores a copy of a buffer under KEY in the current store. BUFFER and INDEX are
as in `help print`.

Example:
  put rollout/2 $w[0]
)help"},
    {"get", R"help(
Shows the tensor that is stored under KEY, or the part that INDEX selects. If
KEY holds a state dict, it shows the tensors whose names match GLOB, by default
all.

Example:
  get rollout/1[0:2]
)help"},
    {"keys", R"help(
Lists the keys of the current store that begin with PREFIX, by default all.

Example:
  keys rollout/
)help"},
    {"delete", R"help(
Deletes keys from the current store, and says how many of them existed.

Example:
  delete rollout/1 rollout/2
)help"},
    {"help", R"help(
Without COMMAND, lists all commands.

Example:
  help call
)help"},
    {"quit", R"help(
Meshes that were spawned here end too, unless they are detached. `exit` and
Ctrl-D do the same, but Ctrl-D asks first if ranks would end.

Example:
  quit
)help"},
};

} // namespace repl

} // namespace shardwire
