#include "shardwire/transport/shm/liveness_page.hpp"

#include <linux/futex.h>
#include <pthread.h>
#include <sys/syscall.h>

#include <atomic>

#include "shardwire/base/system/linux.hpp"

namespace shardwire {
namespace {

pthread_mutex_t* mutex_in(const shareable_segment& page) {
  return reinterpret_cast<pthread_mutex_t*>(page.base());
}

uint32_t holder_of(std::byte* page) {
  return std::atomic_ref{*reinterpret_cast<uint32_t*>(page)}.load() & FUTEX_TID_MASK;
}

/// Emulators of system calls may have none.
bool has_robust_list() {
  void* head = nullptr;
  size_t size = 0;
  return ::syscall(SYS_get_robust_list, 0, &head, &size) == 0 && head != nullptr;
}

} // namespace

liveness_page::liveness_page() {
  auto made = shareable_segment::create(sizeof(pthread_mutex_t));
  if (!made)
    return;
  auto* mutex = mutex_in(**made);
  pthread_mutexattr_t kind;
  pthread_mutexattr_init(&kind);
  bool is_held = pthread_mutexattr_setpshared(&kind, PTHREAD_PROCESS_SHARED) == 0 &&
                 pthread_mutexattr_setrobust(&kind, PTHREAD_MUTEX_ROBUST) == 0 &&
                 pthread_mutex_init(mutex, &kind) == 0 && pthread_mutex_trylock(mutex) == 0;
  pthread_mutexattr_destroy(&kind);
  // Only glibc is known to put the kernel's word first.
  if (is_held && holder_of((*made)->base()) == static_cast<uint32_t>(own_thread_id()) &&
      has_robust_list())
    page_ = *made;
  else if (is_held)
    pthread_mutex_unlock(mutex);
}

liveness_page::~liveness_page() {
  if (page_)
    pthread_mutex_unlock(mutex_in(*page_));
}

bool liveness_page::is_shown(std::byte* page) {
  return holder_of(page) != 0;
}

} // namespace shardwire
