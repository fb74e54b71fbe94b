// Writes the small Llama-shaped model that `./dev demo` reshards.

#include <iostream>

#include "shardwire/cli/sample_model.hpp"

int main(int argc, char** argv) {
  if (argc != 2) {
    std::cerr << "usage: make_sample_model FOLDER\n";
    return 2;
  }
  auto written = shardwire::write_sample_model(argv[1], {.vocabulary = 8000,
                                                         .hidden = 384,
                                                         .intermediate = 1024,
                                                         .layers = 6,
                                                         .heads = 12,
                                                         .key_value_heads = 3,
                                                         .head_size = 32});
  if (!written)
    std::cerr << to_string(written.error()) << '\n';
  return written ? 0 : 1;
}
