foreach(example meshes pass_a_handle weight_sync)
  add_executable(${example} ${example}.cpp)
  target_link_libraries(${example} PRIVATE shardwire::shardwire)
  shardwire_compile_options(${example})
endforeach()

add_executable(make_sample_model make_sample_model.cpp)
target_link_libraries(make_sample_model PRIVATE shardwire_cli)
shardwire_compile_options(make_sample_model)

# This target exists only for the linter, because own_backend is a separate project.
add_library(messages_backend OBJECT EXCLUDE_FROM_ALL own_backend/messages_backend.cpp)
target_link_libraries(messages_backend PRIVATE shardwire::transport)
shardwire_compile_options(messages_backend)
