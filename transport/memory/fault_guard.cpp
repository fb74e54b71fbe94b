#include "shardwire/transport/memory/fault_guard.hpp"

#include <sys/mman.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <csignal>
#include <mutex>
#include <utility>

#include "shardwire/base/system/forks.hpp"

namespace shardwire {

/// A signal handler can take no lock, so entries are reused and never freed.
struct fault_guard::entry {
  std::atomic<std::byte*> begin = nullptr; ///< Null while the entry is unused.
  std::atomic<std::byte*> end = nullptr;
  std::atomic<bool> has_faulted = false;
  entry* next = nullptr;
};

namespace {

/// Each installation has a handler of its own, which knows the one that it displaced. With a single
/// handler, a chain that leads from it through the application's and back would never end.
constexpr size_t most_installations = 16;

std::atomic<fault_guard::entry*> guarded_ranges = nullptr;
std::array<struct sigaction, most_installations> displaced_actions;
size_t installations = 0;

struct guard_registry {
  std::mutex mutex;
  std::vector<fault_guard::entry*> unused;
};

bool absorb_fault(const std::byte* address) {
  for (auto* one = guarded_ranges.load(); one != nullptr; one = one->next) {
    auto* begin = one->begin.load();
    auto* end = one->end.load();
    if (begin == nullptr || address < begin || address >= end || begin != one->begin.load())
      continue;
    one->has_faulted = true; // First, so that no thread takes the zeros for the file's.
    int kept = errno;
    bool is_replaced = ::mmap(begin, end - begin, PROT_READ,
                              MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) != MAP_FAILED;
    errno = kept;
    return is_replaced;
  }
  return false;
}

template <size_t Installation>
void on_bus_error(int signal, siginfo_t* about, void* context) {
  bool is_fault = about->si_code > 0; // Otherwise a process has sent it, and it has no address.
  if (is_fault && absorb_fault(static_cast<const std::byte*>(about->si_addr)))
    return;
  const auto& next = displaced_actions[Installation];
  if (next.sa_handler == SIG_IGN && !is_fault)
    return;
  if (next.sa_handler == SIG_DFL || next.sa_handler == SIG_IGN) {
    static_cast<void>(std::signal(signal, SIG_DFL));
    static_cast<void>(std::raise(signal));
  } else if ((next.sa_flags & SA_SIGINFO) != 0) {
    next.sa_sigaction(signal, about, context);
  } else {
    if ((next.sa_flags & SA_RESETHAND) != 0)
      static_cast<void>(std::signal(signal, SIG_DFL));
    next.sa_handler(signal);
  }
}

constexpr auto bus_error_handlers = []<size_t... Numbers>(std::index_sequence<Numbers...>) {
  return std::array{&on_bus_error<Numbers>...};
}
(std::make_index_sequence<most_installations>{});

} // namespace

fault_guard::fault_guard(address_range mapping) {
  renew_handler();
  auto& registry = of_this_process<guard_registry>();
  std::lock_guard lock{registry.mutex};
  if (registry.unused.empty()) {
    guarded_ranges = new entry{.next = guarded_ranges};
    registry.unused.push_back(guarded_ranges);
  }
  entry_ = registry.unused.back();
  registry.unused.pop_back();
  entry_->has_faulted = false;
  entry_->end = mapping.end;
  entry_->begin = mapping.begin;
}

fault_guard::~fault_guard() {
  entry_->begin = nullptr;
  auto& registry = of_this_process<guard_registry>();
  std::lock_guard lock{registry.mutex};
  registry.unused.push_back(entry_);
}

bool fault_guard::has_faulted() const {
  return entry_->has_faulted;
}

void fault_guard::renew_handler() {
  std::lock_guard lock{of_this_process<guard_registry>().mutex};
  struct sigaction current {};
  ::sigaction(SIGBUS, nullptr, &current);
  if (const auto* own = std::ranges::find(bus_error_handlers, current.sa_sigaction);
      own != bus_error_handlers.end()) {
    installations = own - bus_error_handlers.begin() + 1;
    return;
  }
  if (current.sa_handler == SIG_DFL)
    installations = 0;
  // A program that installs its handler again and again takes the last place each time.
  auto place = std::min(installations, most_installations - 1);
  installations = place + 1;
  displaced_actions[place] = current;
  struct sigaction own {};
  own.sa_sigaction = bus_error_handlers[place];
  own.sa_flags = SA_SIGINFO | SA_ONSTACK | SA_NODEFER | SA_RESTART;
  ::sigaction(SIGBUS, &own, nullptr);
}

} // namespace shardwire
