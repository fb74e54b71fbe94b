#pragma once

// The small files that belong to a model beside its weights: its configuration, its tokenizer and
// the like. They lie in its folder, or are embedded in the metadata of its rank files.

#include "shardwire/tensor/io/checkpoint.hpp"

namespace shardwire {

/// Where PEFT looks for an adapter's tensors.
inline constexpr std::string_view adapter_weights_name = "adapter_model.safetensors";

/// Each file's bytes, or why they cannot be had, by its path within the model's folder.
using model_files = std::map<std::string, expected<std::string>>;

/// Only files that transformers reads are taken, since the folder may hold anything else. One that
/// lies beside rank files goes before the one that is embedded in them.
model_files read_model_files(const checkpoint& model);

/// For a name among the model's `embedded_files`.
expected<std::string> read_embedded_file(const checkpoint& model, const std::string& name);

/// Whether a file of this name stays within a model's folder, and cannot pass for its weights.
bool is_safe_file_name(std::string_view name);

/// Changes the floating dtypes that `config.json` states, and no other byte.
void set_config_dtype(model_files& files, dtype type);

/// What one rank file embeds, as entries of its metadata. Every rank has the small files whole, and
/// an equal part of each large one, so that no header grows much.
std::map<std::string, std::string> embed_files(const model_files& files, int64_t rank,
                                               int64_t ranks);

/// The sizes that rank files record. A file that could not be read has one but no bytes, so that
/// its loss is noticed.
std::map<std::string, int64_t> embedded_sizes(const model_files& files);

} // namespace shardwire
