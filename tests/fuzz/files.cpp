#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>

#include "fuzz/targets.hpp"
#include "shardwire/base/encoding/wire.hpp"
#include "shardwire/tensor/local_tensors.hpp"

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

void check_pieces(const checkpoint_tensor& tensor) {
  int64_t held = 0;
  for (const auto& piece : tensor.pieces) {
    require(piece.region.fits(tensor.shape) && piece.within.shape == piece.region.shape,
            "a piece is a box of its tensor");
    const auto& stored = piece.file->tensors();
    auto hull = piece.within.hull();
    require(hull && hull->begin >= 0 &&
                std::any_of(stored.begin(), stored.end(),
                            [&](const auto& one) {
                              return one.position.begin == piece.position &&
                                     hull->end <= one.position.size();
                            }),
            "a piece lies within one tensor of its file");
    require(std::all_of(tensor.pieces.data(), &piece,
                        [&](const auto& other) { return !overlap(other.region, piece.region); }),
            "pieces do not overlap");
    held += piece.region.elements();
  }
  require(held == element_count(tensor.shape), "pieces cover their tensor");
}

void check_file(const std::string& bytes) {
  auto path = file_with(bytes);
  if (auto model = checkpoint::open_headers(path))
    for (const auto& one : model->tensors)
      check_pieces(one);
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
                                           {"model.layers.0.self_attn.o_proj.weight", {4, 4}},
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

void rank_files(std::string_view input) {
  auto header = *parse_json(R"({"a": {"dtype": "U16", "shape": [4, 3], "data_offsets": [0, 24]},
                                "b": {"dtype": "U16", "shape": [], "data_offsets": [24, 26]}})");
  header["__metadata__"] = {{"shardwire", input}, {"shardwire.file.config.json", "e30="}};
  auto text = dump(header);
  auto bytes = encode(uint64_t{text.size()}).append(text).append(26, '\1');
  auto model = checkpoint::open(file_with(bytes));
  if (!model)
    return;
  for (const auto& one : model->tensors) {
    check_pieces(one);
    auto target = view::allocate(one.type, one.shape);
    require(target && one.read(box::whole(one.shape), *target), "a model that opens can be read");
  }
  for (const auto& [name, size] : model->embedded_files)
    require((std::filesystem::path{"/out"} / name).lexically_normal().string() == "/out/" + name,
            "an embedded file stays in its folder");
  static_cast<void>(model->read_config());
}

void layouts(std::string_view input) {
  static const auto model = sample_model();
  bool is_shorthand = input.find_first_of("/.{") == std::string_view::npos;
  if (auto where = layout::resolve(is_shorthand ? std::string{input} : file_with(input), model,
                                   head_counts{2, 1}))
    check_layout(model, *where);
}

} // namespace shardwire::fuzz
