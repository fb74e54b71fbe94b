// Switches a protection off, so that a test can see the checker notice. The linker sends two of the
// library's calls here. A drop then leaves its generation standing, and no later buffer replaces
// it.

#include <set>

#include "shardwire/transport/buffers/generation_table.hpp"

using shardwire::generation_table;

std::atomic_ref<uint64_t> real_word(const generation_table*, uint32_t) asm("__real_" WORD);
std::atomic_ref<uint64_t> wrapped_word(const generation_table*, uint32_t) asm("__wrap_" WORD);
std::shared_ptr<void> wrapped_give_back(generation_table*, uint32_t) asm("__wrap_" GIVE_BACK);

std::atomic_ref<uint64_t> wrapped_word(const generation_table* table, uint32_t id) {
  static uint64_t decoy = 0;
  static std::set<uint32_t> written;
  return written.insert(id).second ? real_word(table, id) : std::atomic_ref{decoy};
}

std::shared_ptr<void> wrapped_give_back(generation_table* /*table*/, uint32_t /*id*/) {
  return nullptr;
}
