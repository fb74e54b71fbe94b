#pragma once

#include <filesystem>

#include "shardwire/base/error.hpp"

namespace shardwire {

struct llama_shape {
  int64_t vocabulary = 0;
  int64_t hidden = 0;
  int64_t intermediate = 0;
  int64_t layers = 0;
  int64_t heads = 0;
  int64_t key_value_heads = 0;
  int64_t head_size = 0;
  bool with_norms = true;
};

/// Makes a Hugging Face model folder with random bf16 weights under Llama's names.
expected<void> write_sample_model(const std::filesystem::path& folder, const llama_shape& shape);

} // namespace shardwire
