// Reads from another process in C++, or a plain copy of as many bytes, for bench/compare.py.
//
// Arguments: read, libfabric or memcpy; shareable or ordinary; the bytes of a read; the reads in a
// batch. Each line of input is a number of repeats, and is answered with the seconds of one.

#include <sched.h>
#include <sys/socket.h>

#include <barrier>
#include <cstring>
#include <iostream>
#include <numeric>
#include <random>
#include <thread>

#include "bare_libfabric.hpp"
#include "shardwire/base/fail.hpp"
#include "shardwire/transport/engine/engine.hpp"
#include "shardwire/transport/shm/shareable.hpp"

namespace shardwire {
namespace {

struct job {
  bool is_shareable = false;
  int64_t words = 0; ///< Of one read.
  int64_t count = 0;

  /// A batch reads every other row, so that no two reads can be joined.
  int64_t source_rows() const { return count > 1 ? 2 * count : 1; }

  /// Which of the source's rows each row of the target gets.
  dims choose_rows() const {
    dims rows;
    for (int64_t row = 0; row < source_rows(); row += 2)
      rows.push_back(row);
    std::shuffle(rows.begin(), rows.end(), std::mt19937_64{std::random_device{}()});
    return rows;
  }

  expected<view> allocate(int64_t rows) const {
    SHARDWIRE_TRY(made, is_shareable ? allocate_shareable(dtype::i64, {rows, words})
                                     : view::allocate(dtype::i64, {rows, words}));
    std::iota(made.data<int64_t>(), made.data<int64_t>() + rows * words, 0);
    return made;
  }
};

/// `rows` says which of the source's each row of the target must get.
template <class Move>
expected<void> take_turns(const view& target, const dims& rows, const Move& move) {
  auto words = target.geometry.shape[1];
  for (int64_t repeat = 0; std::cin >> repeat;) {
    std::memset(target.data(), 0xFF, target.geometry.bytes());
    auto start = std::chrono::steady_clock::now();
    for (int64_t i = 0; i < repeat; ++i)
      SHARDWIRE_CHECK(move());
    std::chrono::duration<double> took = std::chrono::steady_clock::now() - start;
    const auto* word = target.data<int64_t>();
    for (auto row : rows)
      for (int64_t i = 0; i < words; ++i)
        if (*word++ != row * words + i)
          return fail(errc::io, "wrong bytes arrived for row {}", row);
    std::cout << took.count() / static_cast<double>(repeat) << '\n' << std::flush;
  }
  return {};
}

/// One `memcpy` for each row, or for each share of a single row, on as many threads as an engine
/// copies with.
expected<void> copy_plainly(const job& work) {
  SHARDWIRE_TRY(source, work.allocate(work.source_rows()));
  SHARDWIRE_TRY(target, work.allocate(work.count));
  auto rows = work.choose_rows();
  cpu_set_t cores;
  ::sched_getaffinity(0, sizeof cores, &cores);
  auto bytes = target.geometry.bytes();
  SHARDWIRE_TRY(options, settings::from_environment());
  auto most = options.copy_threads > 0 ? options.copy_threads : std::min(CPU_COUNT(&cores), 8);
  auto threads = std::clamp<int64_t>(bytes >> 20, 1, most);
  auto copy_share = [=, from = source.data(), to = target.data()](int64_t index) {
    auto row_bytes = bytes / work.count;
    if (auto begin = bytes * index / threads; work.count == 1)
      std::memcpy(to + begin, from + begin, bytes * (index + 1) / threads - begin);
    else
      for (auto i = work.count * index / threads; i < work.count * (index + 1) / threads; ++i)
        std::memcpy(to + i * row_bytes, from + rows[i] * row_bytes, row_bytes);
  };
  auto gate = std::make_shared<std::barrier<>>(threads);
  for (int64_t index = 1; index < threads; ++index)
    std::thread{[=] {
      for (;; gate->arrive_and_wait()) {
        gate->arrive_and_wait();
        copy_share(index);
      }
    }}.detach();
  return take_turns(target, rows, [&] {
    if (threads > 1)
      gate->arrive_and_wait();
    copy_share(0);
    if (threads > 1)
      gate->arrive_and_wait();
    return expected<void>{};
  });
}

expected<void> own(engine& transfers, const job& work, int socket) {
  SHARDWIRE_TRY(source, work.allocate(work.source_rows()));
  SHARDWIRE_TRY(exposed, transfers.expose(source));
  auto bytes = exposed.handle().to_bytes();
  ::send(socket, bytes.data(), bytes.size(), MSG_NOSIGNAL);
  ::recv(socket, bytes.data(), 1, 0); // Until the reader ends.
  return {};
}

expected<void> read(engine& transfers, const job& work, int socket) {
  std::string bytes(1 << 16, '\0');
  bytes.resize(std::max<ssize_t>(::recv(socket, bytes.data(), bytes.size(), 0), 0));
  SHARDWIRE_TRY(source, handle::from_bytes(bytes));
  SHARDWIRE_TRY(target, work.allocate(work.count));
  auto rows = work.choose_rows();
  std::vector<transfer_item> items;
  for (auto row : rows) {
    SHARDWIRE_TRY(there, source.slice(0, row, row + 1));
    SHARDWIRE_TRY(here, target.block({std::ssize(items), 0}, {1, work.words}));
    items.push_back({there, here});
  }
  SHARDWIRE_TRY(prepared, batch::prepare(direction::read, items));
  return take_turns(target, rows, [&, &all = prepared] { return transfers.post(all).get(); });
}

expected<void> use_bare_libfabric([[maybe_unused]] const job& work, [[maybe_unused]] bool is_owner,
                                  [[maybe_unused]] int socket) {
#ifdef SHARDWIRE_WITH_LIBFABRIC
  SHARDWIRE_TRY(memory, work.allocate(1));
  if (is_owner)
    return serve_bare_libfabric(memory, socket);
  SHARDWIRE_TRY(read_once, connect_bare_libfabric(memory, socket));
  return take_turns(memory, {0}, read_once);
#else
  return fail(errc::unavailable, "it was built without libfabric");
#endif
}

expected<void> run(const std::vector<std::string>& arguments) {
  if (arguments.size() != 4)
    return fail(errc::invalid_argument,
                "usage: read|libfabric|memcpy shareable|ordinary BYTES COUNT");
  job work{arguments[1] == "shareable", std::stoll(arguments[2]) / 8, std::stoll(arguments[3])};
  if (arguments[0] == "memcpy")
    return copy_plainly(work);
  int ends[2];
  pid_t child = ::socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends) == 0 ? ::fork() : -1;
  if (child < 0)
    return fail(errc::limit, "cannot start the owner: {}", errno_text(errno));
  ::close(ends[child == 0 ? 0 : 1]);
  if (arguments[0] == "libfabric")
    return use_bare_libfabric(work, child == 0, ends[child == 0 ? 1 : 0]);
  SHARDWIRE_TRY(options, settings::from_environment());
  SHARDWIRE_TRY(transfers, engine::start(options));
  return child == 0 ? own(*transfers, work, ends[1]) : read(*transfers, work, ends[0]);
}

} // namespace
} // namespace shardwire

int main(int argc, char** argv) try {
  auto outcome = shardwire::run({argv + 1, argv + argc});
  if (!outcome)
    std::cerr << "timed_reads: " << to_string(outcome.error()) << '\n';
  return outcome ? 0 : 1;
} catch (const std::exception& problem) {
  std::cerr << "timed_reads: " << problem.what() << '\n';
  return 2;
}
