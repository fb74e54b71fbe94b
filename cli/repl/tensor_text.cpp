#include "shardwire/cli/repl/tensor_text.hpp"

#include "shardwire/base/fail.hpp"
#include "shardwire/runtime/member/numbers.hpp"

namespace shardwire::repl {
namespace {

constexpr int64_t shown_whole = 1000;
constexpr int64_t edge = 3;

/// Calls `visit` for each run of indices that is shown, and says whether a gap comes before it.
template <class Visit>
expected<void> for_each_run(int64_t size, bool is_cut, Visit visit) {
  if (!is_cut || size <= 2 * edge)
    return visit(0, size, false);
  SHARDWIRE_CHECK(visit(0, edge, false));
  return visit(size - edge, size, true);
}

/// Appends pieces of punctuation, each followed by one element.
class printer {
public:
  printer(const runtime_ref& wire, const handle& tensor)
      : wire_(wire), tensor_(tensor), is_cut_(tensor.geometry().elements() > shown_whole) {}

  expected<std::string> run() {
    auto all = tensor_.geometry();
    SHARDWIRE_CHECK(all.shape.empty() ? add_elements(all) : add_block(all, 0));
    size_t width = 0;
    for (const auto& [before, element] : pieces_)
      width = std::max(width, element.size());
    std::string text;
    for (const auto& [before, element] : pieces_)
      text += fmt::format("{}{:>{}}", before, element, width);
    return text + punctuation_;
  }

private:
  expected<void> add_block(const geometry& block, size_t dimension) {
    bool is_last = dimension + 1 == block.shape.size();
    auto separator = is_last ? ", "
                             : "," + std::string(block.shape.size() - dimension - 1, '\n') +
                                   std::string(dimension + 1, ' ');
    punctuation_ += '[';
    SHARDWIRE_CHECK(
        for_each_run(block.shape[dimension], is_cut_,
                     [&](int64_t start, int64_t stop, bool has_gap) -> expected<void> {
                       punctuation_ += has_gap ? separator + "..." + separator : "";
                       if (is_last)
                         return add_elements(block.slice(dimension, start, stop).value());
                       for (auto index = start; index < stop; ++index) {
                         punctuation_ += index > start ? separator : "";
                         SHARDWIRE_CHECK(add_block(block.slice(dimension, index, index + 1).value(),
                                                   dimension + 1));
                       }
                       return {};
                     }));
    punctuation_ += ']';
    return {};
  }

  expected<void> add_elements(const geometry& run) {
    SHARDWIRE_TRY(source, tensor_.with(run));
    SHARDWIRE_TRY(copy, view::allocate(run.type, run.shape));
    SHARDWIRE_CHECK(
        finish(wire_.read(source, copy)).and_then([](const auto&) { return check_interrupt(); }));
    for (int64_t i = 0; i < run.elements(); ++i)
      pieces_.emplace_back(i > 0 ? ", " : std::exchange(punctuation_, {}),
                           element_text(run.type, copy.data() + i * size_of(run.type)));
    return {};
  }

  const runtime_ref& wire_;
  const handle& tensor_;
  bool is_cut_;
  std::vector<std::pair<std::string, std::string>> pieces_;
  std::string punctuation_;
};

} // namespace

expected<std::string> tensor_text(const runtime_ref& wire, const handle& tensor) {
  return tensor.geometry().elements() == 0 ? "[]" : printer{wire, tensor}.run();
}

} // namespace shardwire::repl
