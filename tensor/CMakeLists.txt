shardwire_add_layer(tensor
  copy.cpp
  copy_pattern.cpp
  dtype.cpp
  error.cpp
  geometry.cpp
  view.cpp)
target_link_libraries(shardwire_tensor
  PUBLIC Boost::headers tl::expected fmt::fmt
  PRIVATE hwy::hwy nlohmann_json::nlohmann_json)
