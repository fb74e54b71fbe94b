shardwire_find_sources(sources . core families io kernels layout plan quantised tables)
shardwire_add_layer(tensor ${sources})
# Highway compiles a kernel's file once for each instruction set, by including it again.
foreach(source IN LISTS sources)
  file(STRINGS ${source} is_kernel REGEX "hwy/foreach_target.h")
  if(is_kernel)
    set_source_files_properties(${source} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
  endif()
endforeach()
# OpenSSL is for Base64.
target_link_libraries(shardwire_tensor PUBLIC shardwire::base PRIVATE hwy::hwy OpenSSL::Crypto)
target_include_directories(shardwire_tensor SYSTEM PRIVATE ${XXHASH_INCLUDE_DIR}
                                                           ${RAPIDJSON_INCLUDE_DIR})

file(GLOB_RECURSE families CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/config/families/*.json)
shardwire_embed_text(shardwire_tensor families JSON_LIST FILES ${families})
