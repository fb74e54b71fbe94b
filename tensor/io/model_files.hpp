#pragma once

/// `shardwire reshard` carries these files from the model's folder to its output, so that
/// `from_pretrained` can load the result. Other files in the folder are left behind.
///
/// - **Model:** `config.json`, `generation_config.json`, `LICENSE*` and `NOTICE*`.
/// - **PEFT:** `adapter_config.json` and `adapter_model.safetensors`. If the adapter is itself the
///   model, its weights are written under that name.
/// - **Tokenizer:** `tokenizer*.json`, `tokenizer*.model*`, `special_tokens_map.json`,
///   `added_tokens.json`, `*vocab*.json`, `vocab*.txt`, `merges.txt`, `*.tokenizer`,
///   `*piece*.model`, `spm*.model`, `*.spm`, `*.tiktoken`, `tiktoken.model`, `tekken.json`,
///   `bpe.codes`, `dict.txt`, `normalizer.json`, `emoji.json`, `byte_maps.json`, `word_shape.json`
///   and `word_pronunciation.json`.
/// - **Chat templates:** `chat_template.jinja`, `chat_template.json` and the folder
///   `additional_chat_templates`.
/// - **Processors:** `*processor_config.json`, `audio_tokenizer_config.json` and `spk_dict.pt`.
/// - **Quantisation:** `quantize_config.json`, `quantization_config.json`, `quant_config.json` and
///   `hf_quant_config.json`.
/// - **Remote code:** the folder `custom_generate`, and `*.py` if a configuration has an
///   `auto_map`.
///
/// Each may have up to 256 MiB, and is copied byte for byte. Only `config.json` may change:
/// `--dtype` rewrites its floating `dtype` and `torch_dtype`, and `--quantize` adds a
/// `quantization_config`.
///
/// With `--format hf` the files lie beside the weights. Rank files embed them in their metadata
/// instead, because programs expect to find only rank files in that folder. A file that you put
/// beside the rank files takes precedence over an embedded one of the same name.
///
/// A safetensors header holds at most 100 MB. So if the files come to more than about 75 MB for
/// each rank, the largest are left out. A later `--format hf` then names the file that you must put
/// beside the rank files.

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
