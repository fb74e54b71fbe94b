#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>

#include "fuzz/targets.hpp"
#include "shardwire/tensor/local_tensors.hpp"
#include "shardwire/transport/wire.hpp"

namespace shardwire::fuzz {
namespace {

/// Lasts until the next call.
std::string file_with(std::string_view bytes) {
  static const unique_fd file{::memfd_create("input", MFD_CLOEXEC)};
  require(::ftruncate(file.get(), 0) == 0 &&
              ::pwrite(file.get(), bytes.data(), bytes.size(), 0) == std::ssize(bytes),
          "the input can be written");
  return "/proc/self/fd/" + std::to_string(file.get());
}

void check_file(const std::string& bytes) {
  auto path = file_with(bytes);
  if (auto model = checkpoint::open_headers(path))
    for (const auto& one : model->tensors)
      require(byte_count(one.type, one.shape) == one.position.size(), "a tensor fills its place");
  if (auto file = safetensors_file::open(path))
    for (const auto& one : file->tensors()) {
      auto target = view::allocate(one.type, one.shape);
      require(target && file->read(one.position.begin, target->geometry, *target),
              "a file that opens can be read");
    }
}

checkpoint sample_model() {
  const std::map<std::string, dims> shapes{{"model.embed_tokens.weight", {7, 4}},
                                           {"model.layers.0.mlp.experts.0.up_proj.weight", {6, 4}},
                                           {"model.layers.0.mlp.experts.1.up_proj.weight", {6, 4}},
                                           {"model.layers.0.self_attn.k_proj.weight", {2, 4}},
                                           {"model.layers.0.self_attn.q_proj.weight", {4, 4}},
                                           {"scalar", {}},
                                           {"void", {0, 3}}};
  checkpoint model;
  for (const auto& [name, shape] : shapes)
    model.tensors.push_back({{name, dtype::f32, shape}});
  return model;
}

void check_layout(const checkpoint& model, const layout& where) {
  constexpr int64_t most_ranks = 32;
  auto groups = group_tensors(model, where);
  require(groups.has_value(), "a layout that resolves has groups");
  std::vector<int64_t> held(model.tensors.size());
  for (int64_t rank = 0; rank < std::min(where.mesh.ranks(), most_ranks); ++rank) {
    auto tensors = local_tensors(model, where, *groups, rank);
    if (!tensors)
      return;
    for (const auto& one : *tensors)
      for (const auto& member : one.members) {
        auto hull = member.within.hull();
        require(hull && hull->begin >= 0 && hull->end <= one.memory.bytes(),
                "a shard lies within its rank's tensor");
        held[member.tensor] += element_count(member.part.shape);
      }
  }
  for (size_t i = 0; i < held.size() && where.mesh.ranks() <= most_ranks; ++i)
    require(where.mapping_of(i).ignored || held[i] >= element_count(model.tensors[i].shape),
            "every element is on some rank");
}

} // namespace

void safetensors(std::string_view input) {
  check_file(std::string{input});
  // And as a header of the right length, with 16 bytes of data.
  check_file(encode(uint64_t{input.size()}).append(input).append(16, '\1'));
}

void layouts(std::string_view input) {
  static const auto model = sample_model();
  bool is_shorthand = input.find_first_of("/.{") == std::string_view::npos;
  if (auto where = layout::resolve(is_shorthand ? std::string{input} : file_with(input), model))
    check_layout(model, *where);
}

} // namespace shardwire::fuzz
