#pragma once

#include "shardwire/tensor/io/checkpoint.hpp"
#include "shardwire/tensor/kernels/quant_format.hpp"

namespace shardwire {

/// The model as a checkpoint of that format has it, with a `config.json` that says so. The linear
/// layers of the language model's attention and MLPs are quantised, and nothing else. It reads no
/// tensor yet: a box of codes or scales is made from whole blocks of the files when it is read.
expected<checkpoint> quantised_checkpoint(const checkpoint& model, quant_format format);

} // namespace shardwire
