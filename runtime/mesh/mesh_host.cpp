#include "shardwire/runtime/mesh/mesh_host.hpp"

#include "shardwire/base/fail.hpp"

namespace shardwire {

std::shared_ptr<mesh_directory> mesh_host::directory_of(const mesh_record& record) {
  std::lock_guard lock{mutex_};
  std::erase_if(directories_, [](const auto& entry) { return entry.second.expired(); });
  auto found = directories_[record.id].lock();
  if (!found)
    directories_[record.id] = found =
        std::make_shared<mesh_directory>(calls, log, record, options.frozen_after);
  return found;
}

expected<void> mesh_host::keep(std::shared_ptr<component> one) {
  std::lock_guard lock{mutex_};
  if (is_closed_)
    return fail(errc::cancelled, "the runtime has ended");
  std::erase_if(components_, [](const auto& old) { return old->is_over(); });
  components_.push_back(std::move(one));
  return {};
}

void mesh_host::deliver_broadcasts() {
  std::unique_lock lock{mutex_};
  auto directories = directories_;
  lock.unlock();
  std::vector<future<call_results>> pending;
  calls->loop().run_and_wait([&] {
    for (const auto& [id, weak] : directories)
      if (auto one = weak.lock())
        pending.push_back(one->confirm_broadcasts());
  });
  auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds{3};
  for (const auto& one : pending)
    if (!one.wait_for(deadline - std::chrono::steady_clock::now()))
      log->warn(
          "the runtime is ending before every rank has confirmed its broadcasts, so some may be "
          "lost; use call instead of broadcast, and wait for it");
}

void mesh_host::close() {
  std::unique_lock lock{mutex_};
  is_closed_ = true;
  auto components = std::exchange(components_, {});
  lock.unlock();
  deliver_broadcasts();
  for (const auto& one : components)
    one->begin_closing();
  for (const auto& one : components)
    one->finish_closing();
  calls->close();
  lock.lock();
  auto directories = std::exchange(directories_, {});
  lock.unlock();
  calls->loop().run_and_wait([&] {
    for (const auto& [id, weak] : directories)
      if (auto one = weak.lock())
        one->close();
  });
}

} // namespace shardwire
