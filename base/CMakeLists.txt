shardwire_find_sources(sources . async encoding system)
shardwire_add_layer(base ${sources})
shardwire_embed_text(shardwire_base settings FILES ${PROJECT_SOURCE_DIR}/config/settings.json)
target_include_directories(shardwire_base SYSTEM PRIVATE ${XXHASH_INCLUDE_DIR}
                                                         ${RAPIDJSON_INCLUDE_DIR})
target_link_libraries(shardwire_base
  PUBLIC nlohmann_json::nlohmann_json tl::expected Threads::Threads)
if(SHARDWIRE_SELF_CONTAINED)
  target_link_libraries(shardwire_base PUBLIC fmt::fmt-header-only)
  # spdlog's own target for this would link the shared fmt.
  target_compile_definitions(shardwire_base PRIVATE SPDLOG_FMT_EXTERNAL)
else()
  target_link_libraries(shardwire_base PUBLIC fmt::fmt PRIVATE spdlog::spdlog)
endif()
