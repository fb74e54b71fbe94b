shardwire_add_layer(tensor
  aliasing.cpp
  box.cpp
  cast.cpp
  catalog.cpp
  checkpoint.cpp
  convert.cpp
  copy.cpp
  copy_pattern.cpp
  coverage.cpp
  dtype.cpp
  error.cpp
  geometry.cpp
  json.cpp
  layout.cpp
  layout_file.cpp
  layout_from_file.cpp
  layout_shorthand.cpp
  limits.cpp
  local_tensors.cpp
  mesh_shape.cpp
  model_config.cpp
  model_family.cpp
  name_matching.cpp
  name_table.cpp
  offer_index.cpp
  placement.cpp
  planner.cpp
  read_plan.cpp
  safetensors_read.cpp
  safetensors_write.cpp
  table_json.cpp
  table_moves.cpp
  table_plan.cpp
  text.cpp
  view.cpp
  weight_catalog.cpp)
target_link_libraries(shardwire_tensor
  PUBLIC fmt::fmt nlohmann_json::nlohmann_json tl::expected
  PRIVATE hwy::hwy)
find_path(XXHASH_INCLUDE_DIR xxhash.h REQUIRED) # It is inlined.
target_include_directories(shardwire_tensor SYSTEM PRIVATE ${XXHASH_INCLUDE_DIR})

file(GLOB families CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/config/families/*.json)
shardwire_embed_text(shardwire_tensor families JSON_LIST FILES ${families})
