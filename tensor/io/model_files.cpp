#include "shardwire/tensor/io/model_files.hpp"

#include <algorithm>
#include <fstream>

#include <openssl/evp.h>

#include "shardwire/base/encoding/text.hpp"
#include "shardwire/base/fail.hpp"
#include "shardwire/tensor/kernels/cast.hpp"

namespace shardwire {
namespace {

constexpr std::string_view embedded_key_prefix = "shardwire.file.";
constexpr size_t largest_undivided_file = 64 << 10;
constexpr uintmax_t largest_model_file = 256 << 20;

/// The folders within a model's own that transformers reads.
const std::vector<std::string>& model_subfolders() {
  static const std::vector<std::string> names{"additional_chat_templates", "custom_generate"};
  return names;
}

bool is_read_by_transformers(const std::string& name) {
  // clang-format off
  static const std::vector<std::string> globs{
      "config.json", "generation_config.json", "adapter_config.json", "LICENSE*", "NOTICE*",
      // Tokenizers.
      "tokenizer*.json", "tokenizer*.model*", "*.tokenizer", "special_tokens_map.json",
      "added_tokens.json", "*vocab*.json", "vocab*.txt", "merges.txt", "*piece*.model",
      "spm*.model", "*.spm", "*.tiktoken", "tiktoken.model", "tekken.json", "bpe.codes", "dict.txt",
      "normalizer.json", "emoji.json", "byte_maps.json", "word_shape.json",
      "word_pronunciation.json", "chat_template.json", "chat_template.jinja",
      // Processors, and the voices of Qwen-Omni.
      "*processor_config.json", "audio_tokenizer_config.json", "spk_dict.pt",
      // GPTQ, AWQ and ModelOpt.
      "quantize_config.json", "quant_config.json", "hf_quant_config.json",
      "quantization_config.json"};
  // clang-format on
  return matches_any(globs, name);
}

expected<std::string> read_model_file(const std::filesystem::path& path) {
  std::error_code problem;
  auto size = std::filesystem::file_size(path, problem);
  if (!problem && size > largest_model_file)
    problem = std::make_error_code(std::errc::file_too_large);
  std::string bytes(problem ? 0 : size, '\0');
  if (!problem && !std::ifstream{path, std::ios::binary}.read(bytes.data(), std::ssize(bytes)))
    problem = {errno, std::generic_category()};
  if (problem)
    return fail(errc::invalid_argument, "cannot read {}: {}; download it again, or remove it",
                path.string(), problem.message());
  return bytes;
}

/// Adds the wanted files of `folder / within` that are not there yet.
void add_model_files(const std::filesystem::path& folder, const std::string& within,
                     const std::function<bool(const std::string&)>& is_wanted, model_files& files) {
  std::error_code problem;
  for (std::filesystem::directory_iterator entry{folder / within, problem}, end;
       !problem && entry != end; entry.increment(problem)) {
    auto name = (within / entry->path().filename()).string();
    if (std::error_code ignored; is_safe_file_name(name) && is_wanted(name) &&
                                 !entry->is_directory(ignored) && !files.contains(name))
      files.emplace(name, read_model_file(entry->path()));
  }
}

bool is_read_from(const checkpoint& model, std::string_view file_name) {
  return std::any_of(model.tensors.begin(), model.tensors.end(), [&](const auto& tensor) {
    return !tensor.pieces.empty() && tensor.pieces.front().file->path().filename() == file_name;
  });
}

std::string to_base64(std::string_view bytes) {
  std::string text((bytes.size() + 2) / 3 * 4 + 1, '\0');
  text.resize(EVP_EncodeBlock(reinterpret_cast<unsigned char*>(text.data()),
                              reinterpret_cast<const unsigned char*>(bytes.data()),
                              static_cast<int>(bytes.size())));
  return text;
}

/// Empty if the text is damaged.
std::string from_base64(std::string_view text) {
  std::string bytes(text.size() / 4 * 3 + 3, '\0');
  auto size = EVP_DecodeBlock(reinterpret_cast<unsigned char*>(bytes.data()),
                              reinterpret_cast<const unsigned char*>(text.data()),
                              static_cast<int>(text.size()));
  auto padding = text.ends_with("==") ? 2 : static_cast<int>(text.ends_with('='));
  bytes.resize(std::max(size - padding, 0));
  return bytes;
}

} // namespace

model_files read_model_files(const checkpoint& model) {
  model_files files;
  if (model.config_text)
    files["config.json"] = *model.config_text;
  for (const auto& folder : model.folders) {
    add_model_files(folder, "", is_read_by_transformers, files);
    for (const auto& subfolder : model_subfolders())
      add_model_files(
          folder, subfolder, [](const auto&) { return true; }, files);
    // A file that the rank files could not hold is mended by putting it beside them.
    add_model_files(
        folder, "", [&](const auto& name) { return model.embedded_files.contains(name); }, files);
  }
  for (const auto& [name, size] : model.embedded_files)
    if (!files.contains(name))
      files.emplace(name, read_embedded_file(model, name));
  // Beside a model, from_pretrained loads an adapter too. By itself, the adapter is the model.
  if (files.contains("config.json") && !is_read_from(model, adapter_weights_name))
    for (const auto& folder : model.folders)
      add_model_files(
          folder, "", [](const auto& name) { return name == adapter_weights_name; }, files);
  bool has_remote_code = std::any_of(files.begin(), files.end(), [](const auto& file) {
    return file.first.ends_with("config.json") && file.second &&
           file.second->find(R"("auto_map")") != std::string::npos;
  });
  if (has_remote_code)
    for (const auto& folder : model.folders)
      add_model_files(
          folder, "", [](const auto& name) { return name.ends_with(".py"); }, files);
  return files;
}

expected<std::string> read_embedded_file(const checkpoint& model, const std::string& name) {
  auto size = model.embedded_files.at(name);
  auto key = std::string{embedded_key_prefix} + name;
  std::string bytes;
  for (const auto& file : model.rank_files)
    if (auto part = file->metadata().find(key);
        part != file->metadata().end() && std::ssize(bytes) < size)
      bytes += from_base64(part->second);
  if (std::ssize(bytes) != size)
    return fail(errc::invalid_argument,
                "the rank files do not hold all of {}; name the folder with all of them, or copy "
                "that file from the original model into {}",
                name, model.folders.front().string());
  return bytes;
}

bool is_safe_file_name(std::string_view name) {
  for (const auto& subfolder : model_subfolders())
    if (name == subfolder) {
      return false;
    } else if (name.starts_with(subfolder + "/")) {
      name.remove_prefix(subfolder.size() + 1);
      break;
    }
  constexpr size_t longest_name = 255;
  return !name.empty() && name.size() <= longest_name && !name.starts_with('.') &&
         (name == adapter_weights_name || !name.ends_with(".safetensors")) &&
         !name.ends_with(".index.json") &&
         std::none_of(name.begin(), name.end(),
                      [](unsigned char letter) { return letter == '/' || letter < ' '; });
}

void set_config_dtype(model_files& files, dtype type) {
  auto config = files.find("config.json");
  if (config == files.end() || !config->second)
    return;
  // Edited as text, since JSON that is parsed and written again loses its order and its NaNs.
  auto& text = *config->second;
  for (std::string_view key : {R"("dtype")", R"("torch_dtype")"})
    for (auto at = text.find(key); at != std::string::npos; at = text.find(key, at + 1)) {
      auto quote = text.find('"', at + key.size());
      auto end = quote == std::string::npos ? quote : text.find('"', quote + 1);
      if (end == std::string::npos ||
          trim(std::string_view{text}.substr(at + key.size(), quote - at - key.size())) != ":")
        continue;
      if (auto stated = parse_dtype(text.substr(quote + 1, end - quote - 1));
          stated && is_castable(*stated))
        text.replace(quote + 1, end - quote - 1, traits_of(type).torch_name);
    }
}

std::map<std::string, std::string> embed_files(const model_files& files, int64_t rank,
                                               int64_t ranks) {
  std::map<std::string, std::string> entries;
  for (const auto& [name, bytes] : files) {
    if (!bytes)
      continue;
    std::string_view part = *bytes;
    if (auto size = std::ssize(part); part.size() > largest_undivided_file)
      part = part.substr(size * rank / ranks, size * (rank + 1) / ranks - size * rank / ranks);
    entries[std::string{embedded_key_prefix} + name] = to_base64(part);
  }
  return entries;
}

std::map<std::string, int64_t> embedded_sizes(const model_files& files) {
  std::map<std::string, int64_t> sizes;
  for (const auto& [name, bytes] : files)
    sizes[name] = bytes ? std::ssize(*bytes) : 1;
  return sizes;
}

} // namespace shardwire
