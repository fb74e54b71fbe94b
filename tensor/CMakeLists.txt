shardwire_add_layer(tensor
  box.cpp
  checkpoint.cpp
  copy.cpp
  copy_pattern.cpp
  dtype.cpp
  error.cpp
  geometry.cpp
  json.cpp
  layout.cpp
  layout_file.cpp
  layout_shorthand.cpp
  mesh_shape.cpp
  model_family.cpp
  placement.cpp
  planner.cpp
  safetensors_read.cpp
  safetensors_write.cpp
  text.cpp
  view.cpp)
target_link_libraries(shardwire_tensor
  PUBLIC fmt::fmt nlohmann_json::nlohmann_json tl::expected
  PRIVATE hwy::hwy)

file(GLOB families CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/config/families/*.json)
shardwire_embed_text(shardwire_tensor families JSON_LIST FILES ${families})
