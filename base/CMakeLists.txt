find_package(spdlog REQUIRED)
find_path(XXHASH_INCLUDE_DIR xxhash.h REQUIRED) # It is inlined.
find_path(RAPIDJSON_INCLUDE_DIR rapidjson/encodedstream.h REQUIRED) # It has only headers.

shardwire_find_sources(sources . async encoding system)
shardwire_add_layer(base ${sources})
shardwire_embed_text(shardwire_base settings FILES ${PROJECT_SOURCE_DIR}/config/settings.json)
target_include_directories(shardwire_base SYSTEM PRIVATE ${XXHASH_INCLUDE_DIR}
                                                         ${RAPIDJSON_INCLUDE_DIR})
target_link_libraries(shardwire_base
  PUBLIC fmt::fmt nlohmann_json::nlohmann_json tl::expected Threads::Threads
  PRIVATE spdlog::spdlog)
